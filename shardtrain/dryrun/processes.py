"""The same comparison on a few real Gloo processes, which Lightning's launcher starts."""

import os
import pickle
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen, TimeoutExpired

import cloudpickle  # type: ignore[import-untyped]

from shardtrain.dryrun import places
from shardtrain.dryrun.job import Job
from shardtrain.dryrun.numerics import free_memory
from shardtrain.dryrun.numerics.simulation import Divergence
from shardtrain.dryrun.numerics.stage import SHRINK, bytes_needed, check_numerics, fit_to_machine
from shardtrain.dryrun.planning import plan_of
from shardtrain.dryrun.report import Stage, counted
from shardtrain.dryrun.settings import Check
from shardtrain.plan.plan import Plan

_BYTES_PER_PROCESS = 2**29
# They would make the ranks take themselves for part of the allocation that the dry run is in.
_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "MASTER_", "PL_")
_RANKS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_TIMEOUTS_IN_ALL = 10
_LINES_SHOWN = 8


def check_numerics_anywhere(job: Job, plan: Plan | None, check: Check, stage: Stage) -> None:
    """On simulated ranks, and then on real ones if they would run different code."""
    found = Stage(stage.name)
    try:
        if divergence := check_numerics(job, plan, check, found):
            found = _take_over(job, check, divergence, found)
    finally:
        stage.add(found)


def _take_over(job: Job, check: Check, divergence: Divergence, simulated: Stage) -> Stage:
    real = Stage(simulated.name)
    check_processes(job, check, real, least_shards=2)  # or no rank would need another's shard
    if not real.problems and "largest_errors" not in real.facts:
        words = f"{divergence.reason} Only real processes can follow that. {real.unchecked[0]}"
        simulated.unchecked.insert(0, words)
        simulated.complete &= not divergence.certain
        return simulated
    real.facts["real_processes"] = True
    real.notes.insert(0, f"{divergence.reason} So it ran on real processes.")
    if count := real.facts.get("divergent_batches"):
        real.notes.insert(1, f"They entered different modules in {counted(count, 'batch')}.")
    elif divergence.certain and not real.problems:
        real.unchecked.append(
            "Ranks that enter different modules: here none did. If yours can, raise check.steps."
        )
    return real


def check_processes(job: Job, check: Check, stage: Stage, least_shards: int = 1) -> None:
    job, found = fit_to_machine(job, check.processes, least_shards, stage), Stage(stage.name)
    _compare(job, check, found, one_seed=False)
    if found.problems and job.seeded_alike:  # it may count on ranks that draw the same numbers
        _compare(job, check, again := Stage(stage.name), one_seed=True)
        if not again.problems:
            again.unchecked.append(
                "Ranks that draw different random numbers. It ran with one seed for all, as"
                f" seed_everything gives them, and fails with a seed each: {found.problems[0]}"
            )
        found = again
    stage.add(found)


def _compare(job: Job, check: Check, stage: Stage, *, one_seed: bool) -> None:
    plan, ranks = plan_of(job)[1], job.mesh.size()
    try:
        free_memory.require(ranks * (_BYTES_PER_PROCESS + bytes_needed(plan, job, check.steps)))
    except free_memory.TooLarge as reason:
        stage.give_up(f"{ranks} processes are too much for this machine: {reason}. {SHRINK}")
        return
    try:
        pickled = cloudpickle.dumps((job, check, one_seed))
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
