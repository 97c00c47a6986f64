"""A Trainer's job on real processes: when asked for, or when simulated ranks cannot follow it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from typing_extensions import override

from shardtrain.dryrun.feed import own_batch
from shardtrain.dryrun.job import TrainerJob
from shardtrain.dryrun.launching import compare_on_processes
from shardtrain.dryrun.numerics.dropout import SplitDropoutMode
from shardtrain.dryrun.numerics.fit_runs import Ranks, TrainerRunner
from shardtrain.dryrun.numerics.reference import Unsharded
from shardtrain.dryrun.numerics.simulation import Divergence
from shardtrain.dryrun.numerics.stage import check_numerics, fit_to_machine
from shardtrain.dryrun.planning import plan_of
from shardtrain.dryrun.report import Stage, counted
from shardtrain.dryrun.settings import Check
from shardtrain.plan.plan import Plan
from shardtrain.strategy.ranks import MeshStrategy
from shardtrain.strategy.strategy import ShardedStrategy


class ProcessRunner(TrainerRunner):
    """Runs the job as one real rank."""

    def __init__(self, job: TrainerJob, check: Check, one_seed: bool = False) -> None:
        super().__init__(job, check.steps)
        self._timeout, self._one_seed = check.timeout, one_seed

    @override
    @contextmanager
    def ranks(self, job: TrainerJob, *, sharded: bool) -> Iterator[Ranks]:
        config, timeout = job.pinned_config, self._timeout
        new_strategy: Callable[[], MeshStrategy] = partial(Unsharded, config, timeout)
        if sharded:
            new_strategy = partial(ShardedStrategy, config, timeout=timeout, **job.strategy_args)
        draws_apart = job.mesh.size("peers") > 1 or job.mesh.pipeline > 1
        with SplitDropoutMode(self.dropout) if draws_apart else nullcontext():
            ranks = Ranks(job.mesh.size(), new_strategy, own_batch)
            yield replace(ranks, seed_of=lambda _: 0) if self._one_seed else ranks


def check_numerics_anywhere(job: TrainerJob, plan: Plan | None, check: Check, stage: Stage) -> None:
    """On simulated ranks, and then on real ones if they would run different code."""
    found = Stage(stage.name)
    try:
        if divergence := check_numerics(job, plan, check, found):
            found = _take_over(job, check, divergence, found)
    finally:
        stage.add(found)


def _take_over(job: TrainerJob, check: Check, divergence: Divergence, simulated: Stage) -> Stage:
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


def check_processes(job: TrainerJob, check: Check, stage: Stage, least_shards: int = 1) -> None:
    job, found = fit_to_machine(job, check.processes, least_shards, stage), Stage(stage.name)
    plan = plan_of(job)[1]
    compare_on_processes(ProcessRunner, job, plan, check, found)
    if found.problems and job.seeded_alike:  # it may count on ranks that draw the same numbers
        with_one_seed = partial(ProcessRunner, one_seed=True)
        compare_on_processes(with_one_seed, job, plan, check, again := Stage(stage.name))
        if not again.problems:
            again.unchecked.append(
                "Ranks that draw different random numbers. It ran with one seed for all, as"
                f" seed_everything gives them, and fails with a seed each: {found.problems[0]}"
            )
        found = again
    stage.add(found)
