"""Starts a few real Gloo processes, and collects what they find."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, Popen, TimeoutExpired

import cloudpickle  # type: ignore[import-untyped]

from shardtrain.dryrun import places
from shardtrain.dryrun.job import AnyJob
from shardtrain.dryrun.numerics import free_memory
from shardtrain.dryrun.numerics.runs import Runner
from shardtrain.dryrun.numerics.stage import SHRINK, bytes_needed
from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.settings import Check
from shardtrain.plan.plan import Plan

_BYTES_PER_PROCESS = 2**29
# They would make the ranks take themselves for part of the allocation that the dry run is in.
_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "MASTER_", "PL_")
_RANKS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_TIMEOUTS_IN_ALL = 10
_LINES_SHOWN = 8


def compare_on_processes(
    runner: Callable[[AnyJob, Check], Runner[AnyJob]],
    job: AnyJob,
    plan: Plan,
    check: Check,
    stage: Stage,
) -> None:
    ranks = job.mesh.size()
    try:
        free_memory.require(ranks * (_BYTES_PER_PROCESS + bytes_needed(plan, job, check.steps)))
    except free_memory.TooLarge as reason:
        stage.give_up(f"{ranks} processes are too much for this machine: {reason}. {SHRINK}")
        return
    try:
        pickled = cloudpickle.dumps((partial(runner, job, check), check.timeout))
    except Exception as error:
        stage.give_up(f"The job cannot be sent to other processes. {places.described(error)}")
        return
    with tempfile.TemporaryDirectory(prefix="shardtrain-check-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickled)
        finished = _launch(folder, _TIMEOUTS_IN_ALL * max(check.timeout, 60))
        _collect(folder, finished, stage)


def _launch(folder: Path, seconds: float) -> bool:
    """Whether the ranks ended by themselves."""
    env = {k: v for k, v in os.environ.items() if k not in _RANKS and not k.startswith(_LAUNCHERS)}
    env |= {
        "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "TMPDIR": str(folder),  # ranks that are killed leave their files behind
    }
    command = [sys.executable, "-m", "shardtrain.dryrun.rank", str(folder)]
    with (folder / "log").open("wb") as log:
        first = Popen(
            command, env=env, stdin=DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    try:
        first.wait(seconds)
        return True
    except TimeoutExpired:
        return False
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(first.pid, signal.SIGKILL)
        first.wait()


def _collect(folder: Path, finished: bool, stage: Stage) -> None:
    """The first rank to fail has the cause; the others only saw it fail."""
    results = sorted(folder.glob("*.result"))
    if results:
        stage.add(pickle.loads(results[0].read_bytes()))
        return
    lines = (folder / "log").read_text(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
    output = " Their last output:\n" + "\n".join(lines) if lines else ""
    if not finished:
        stage.give_up(f"The ranks did not finish in time. Raise check.timeout.{output}")
    elif (folder / "started").exists():
        stage.problems.append(f"The ranks stopped before the end.{output}")
    else:
        stage.give_up(f"The ranks could not load the job.{output}")
