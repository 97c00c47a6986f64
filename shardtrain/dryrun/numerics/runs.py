"""One run of the job through Lightning's loop, sharded or not."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback

from shardtrain.dryrun.feed import Feed, Serve
from shardtrain.dryrun.job import Job, Stop, world_of
from shardtrain.dryrun.modules import ModuleTracker
from shardtrain.dryrun.numerics.dropout import SplitDropout
from shardtrain.dryrun.numerics.recorder import Record, Recorder
from shardtrain.dryrun.numerics.round_trip import RoundTrip
from shardtrain.dryrun.operators import Kwargs
from shardtrain.plan.plan import Plan
from shardtrain.strategy.ranks import MeshStrategy


@dataclass
class Run:
    """What one run left behind, whether or not it finished."""

    record: Record = field(default_factory=Record)
    module: LightningModule | None = None
    plan: Plan | None = None
    error: Exception | None = None
    bits: int = 32  # of the narrowest type that it computes or reduces in
    round_trip: RoundTrip | None = None


@dataclass
class Ranks:
    """What one run needs to know about the ranks that it is on."""

    count: int
    new_strategy: Callable[[], MeshStrategy]
    serve: Serve
    share_a_batch: Callable[[], bool] = lambda: False
    seed_of: Callable[[int], int] = lambda data_rank: data_rank
    building: Callable[[], AbstractContextManager[None]] = nullcontext


class Runner(ABC):
    """Runs one job several times, on the same batches."""

    def __init__(self, job: Job, steps: int) -> None:
        self.job, self.steps = job, steps
        self.feed, self.modules = Feed(), ModuleTracker()
        self.dropout = SplitDropout(self.modules)
        self.unsteady: set[str] = set()  # logged values that no run repeats

    def is_own_limit(self, error: Exception) -> bool:
        """Whether the error is the runner's doing, and not the job's."""
        return False

    def failing(self, error: BaseException, run: Run, *, sharded: bool) -> None:  # noqa: B027
        """Called, perhaps twice, as soon as a run has an error."""

    @abstractmethod
    def ranks(self, job: Job, *, sharded: bool) -> AbstractContextManager[Ranks]: ...

    def sharded(self, precision: str | None = None) -> Run:
        run = self.run(None, precision)
        return self.run(None, precision) if self.dropout.came_too_late else run

    def reference(self, leader: Run, precision: str | None = None) -> Run:
        return self.run(leader.record, precision)

    def run(self, leader: Record | None, precision: str | None, on: Ranks | None = None) -> Run:
        job, run, sharded, tracking = self.job, Run(), leader is None, ExitStack()
        changes = {"precision": precision} if precision else {}
        if precision:
            options = replace(job.config.options, reduce_dtype=torch.float32)
            job = replace(job, config=replace(job.config, options=options))

        def started(trainer: Trainer, module: LightningModule) -> None:
            run.module, run.plan = module, getattr(trainer.strategy, "plan", None)
            tracking.enter_context(self.modules.tracking(module))

        def failed(trainer: object, module: object, error: BaseException) -> None:
            self.failing(error, run, sharded=sharded)

        try:
            with nullcontext(on) if on else self.ranks(job, sharded=sharded) as ranks:
                recorder = Recorder(
                    self.steps, leader, self.modules, ranks.share_a_batch, ranks.seed_of
                )
                run.record = recorder.record
                run.round_trip = RoundTrip() if sharded and not precision else None
                hooks = [LambdaCallback(on_fit_start=started, on_exception=failed), recorder]
                with self._prepared(job, ranks, hooks, changes, sharded) as (trainer, module, data):
                    with tracking:
                        trainer.fit(module, **data)
                    run.bits = _bits(trainer, module, job)
                    if run.round_trip is not None:
                        self._resume(job, ranks, trainer, run.round_trip)
        except Exception as error:
            run.error = error
            self.failing(error, run, sharded=sharded)
        return run

    @contextmanager
    def _prepared(
        self, job: Job, ranks: Ranks, first: list[Callback], changes: Kwargs, sharded: bool
    ) -> Iterator[tuple[Trainer, LightningModule, Kwargs]]:
        def attach(trainer: Trainer, module: LightningModule) -> None:
            self.feed.attach(trainer, ranks.serve)
            self.dropout.follow(module, world_of(trainer), sharded=sharded)

        with ranks.building():
            module, data = job.module(), job.make_data()
            first = [LambdaCallback(on_fit_start=attach), *first]
            with job.trainer(
                module, ranks.new_strategy(), ranks.count, first, **changes
            ) as trainer:
                yield trainer, module, data

    def _resume(self, job: Job, ranks: Ranks, trainer: Trainer, trip: RoundTrip) -> None:
        try:
            path = trip.save(trainer)
            with self._prepared(job, ranks, [trip], {}, True) as (resumed, module, data):
                with suppress(Stop):
                    resumed.fit(module, ckpt_path=path, **data)
                trip.compare(resumed)
        except Exception as error:
            trip.error = error


def _bits(trainer: Trainer, module: LightningModule, job: Job) -> int:
    dtypes = {p.dtype for p in module.parameters() if p.is_floating_point()}
    if job.config.options.reduce_dtype != torch.float32:
        dtypes.add(job.config.options.reduce_dtype)
    return 16 if "16" in trainer.precision else min((8 * d.itemsize for d in dtypes), default=32)
