"""Running the command, and reading what it leaves."""

import contextlib
import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from tests.stand_in import build

ROOT = Path(__file__).parents[2]
TINY = [
    "model.width=16",
    "model.layers=2",
    "model.prompt=null",
    "data.seq_len=16",
    "data.batch_size=4",
    "data.val_samples=12",
    "trainer.accelerator=cpu",
]
SGD = ["model.optimizer=sgd", "model.lr=0.1", "model.warmup_steps=0"]


def environment(folder, **extra):
    """Without what earlier tests, or a launcher around pytest, may have left."""
    left = (
        "SLURM_",
        "TORCHELASTIC_",
        "MASTER_",
        "PL_",
        "LOCAL_",
        "NODE_RANK",
        "RANK",
        "WORLD_SIZE",
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(left)}
    env.setdefault("HF_HOME", str(Path(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")))
    return env | {
        "PYTHON": sys.executable,
        "PYTHONPATH": env["PYTHONPATH"] if build.LIBRARY in env else str(ROOT),
        "OMP_NUM_THREADS": "1",
        "THP_MEM_ALLOC_ENABLE": "1",  # or large tensors spend most of their time in page faults
        "CUDA_VISIBLE_DEVICES": "",
        "XDG_CACHE_HOME": str(folder / ".cache"),
        **extra,
    }


@contextlib.contextmanager
def started(command, folder, env=None):
    """A process, whose whole group is ended on leaving."""
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=env or environment(folder),
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finished(process, status=0):
    """Waits until every process that shares its output has ended, so a stray rank fails a test."""
    out, err = process.communicate(timeout=280)
    assert process.returncode == status, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, status, out, err)


def execute(command, folder, status=0, env=None):
    with started(command, folder, env) as process:
        return finished(process, status)


def train(folder, *args, status=0):
    return execute([sys.executable, ROOT / "train.py", *args], folder, status)


def column(run_dir, name):
    """A column of metrics.csv, as (step, value) pairs."""
    with (run_dir / "metrics.csv").open(newline="") as file:
        return [(int(r["step"]), float(r[name])) for r in csv.DictReader(file) if r.get(name)]


def checkpoint(run_dir):
    path = run_dir / "checkpoints" / "last.ckpt"
    if path.is_dir():
        from shardtrain import export

        export(path, path := run_dir / "exported.ckpt")
    return torch.load(path, "cpu", weights_only=True)


def weights(run_dir):
    return checkpoint(run_dir)["state_dict"]


def callback(kind, **settings):
    """Overrides that add one of the callbacks in jobs.py."""
    target = f"callbacks.test._target_=tests.cli.jobs.{kind}"
    return [target, *(f"callbacks.test.{key}={value}" for key, value in settings.items())]
