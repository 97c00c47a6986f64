"""Checks shardtrain on this machine's cards, offline and within ten minutes, and writes one file.

    make gpu-check [ARGS="--out FILE"]

To check one more thing, add a function to CHECKS. It returns rows, or raises Failed.
"""

import argparse
import csv
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import mean

import torch

ROOT = Path(__file__).parents[1]
_LINES_KEPT = 60


class Failed(Exception):
    """Its arguments are the reason, and the output that shows it."""


class Bench:
    """Runs one check's programs in processes of their own, so that a crash or hang ends no more."""

    def __init__(self, folder, seconds, small):
        self.folder, self.small = Path(folder), small
        self._deadline = time.monotonic() + seconds

    def python(self, *arguments):
        """Its standard output."""
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
        out, err = self.folder / "out", self.folder / "err"
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=env,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            status = process.wait(self._deadline - time.monotonic())
            reason = status and f"exit status {status}"
        except subprocess.TimeoutExpired:
            reason = "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output = out.read_text(errors="replace")
        if reason:
            raise Failed(reason, output + err.read_text(errors="replace"))
        return output


def tests(bench):
    only = ["-k", "every"] if bench.small else []
    output = bench.python("-m", "pytest", "-q", "--tb=short", "-m", "gpu", "tests/gpu", *only)
    summary = output.splitlines()[-1]
    if " passed" not in summary or "skipped" in summary:
        raise Failed("not all ran", output)
    return [("The GPU tests", summary)]


def demo(bench):
    job = ["strategy=sharded", "trainer.accelerator=cuda", "trainer.precision=bf16-mixed"]
    job += ["trainer.max_steps=20", "model.layers=1", "model.prompt=null"] * bench.small
    bench.python("train.py", *job, f"run_dir={bench.folder / 'run'}")
    with (bench.folder / "run" / "metrics.csv").open(newline="") as file:
        losses = [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]
    change = f"loss {losses[0]:.2f} to {mean(losses[-5:]):.2f} in {len(losses)} steps"
    if not mean(losses[-5:]) < 0.9 * losses[0]:
        raise Failed(change, "")
    return [("The demo on NCCL, in bf16-mixed", change)]


def one_of_eight(bench):
    def run(name):
        output = bench.python("-m", "benchmarks.one_of_eight", name, *["--small"] * bench.small)
        return json.loads(output.splitlines()[-1])

    def mebibytes(found):
        return f"{found['peak_bytes'] / 2**20:,.1f} MiB"

    ours = run("shardtrain")
    yield "One rank of 8", f"Llama, {ours['model']}, bf16-mixed, AdamW"
    yield "Step", f"{1e3 * ours['seconds']:.1f} ms"
    yield "Peak memory", mebibytes(ours)
    predicted = run("prediction")
    error = predicted["peak_bytes"] / ours["peak_bytes"] - 1
    yield "The dry run's peak", f"{mebibytes(predicted)}, off by {error:+.1%}"
    peer = run("FSDP2")
    speed, memory = peer["seconds"] / ours["seconds"], ours["peak_bytes"] / peer["peak_bytes"]
    yield "FSDP2's step", f"{1e3 * peer['seconds']:.1f} ms; ours is {speed:.2f} times as fast"
    yield "FSDP2's peak", f"{mebibytes(peer)}; ours is {memory:.2f} of it"


CHECKS = {tests: 270, demo: 90, one_of_eight: 210}  # with the seconds that each may take


def machine():
    cards = [torch.cuda.get_device_name(card) for card in range(torch.cuda.device_count())]
    packages = [f"{name} {version(name)}" for name in ("torch", "lightning")]
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    git = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True
    )
    return [
        ("Cards", ", ".join(f"{cards.count(name)} x {name}" for name in dict.fromkeys(cards))),
        ("Software", ", ".join([f"Python {platform.python_version()}", *packages, f"NCCL {nccl}"])),
        ("Commit", git.stdout.strip() or "unknown"),
    ]


def check(checks, rows, out, *, small=False):
    """Whether all passed. The file is written after each, so an interrupted run leaves one too."""
    failures = []
    for function, seconds in checks.items():
        print(f"Checking {function.__name__}, for up to {seconds} s", flush=True)
        try:
            with tempfile.TemporaryDirectory() as folder:
                for row in function(Bench(folder, seconds, small)):
                    rows.append(row)
        except Failed as failure:
            reason, output = failure.args
            rows.append((function.__name__, f"FAILED: {reason}"))
            failures += ["", f"## {function.__name__}", ""]
            failures += [f"    {line}" for line in output.splitlines()[-_LINES_KEPT:]]
        table = [f"| {name} | {result} |" for name, result in rows]
        lines = ["# shardtrain's GPU check", "", "| Check | Result |", "|---|---|", *table]
        out.write_text("\n".join([*lines, *failures, ""]), encoding="utf-8")
    return not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to test this program")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} sees no CUDA device. Run this where one is.")
    passed = check(CHECKS, machine(), options.out, small=options.small)
    print(f"\n{options.out.read_text(encoding='utf-8')}\nWritten to {options.out}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
