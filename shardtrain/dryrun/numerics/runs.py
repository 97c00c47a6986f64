"""One run of the job through Lightning's loop, sharded or not."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from shardtrain.dryrun.feed import Batches, Feed
from shardtrain.dryrun.job import Job, Stop
from shardtrain.dryrun.numerics.dropout import SplitDropout
from shardtrain.dryrun.numerics.recorder import Record, Recorder
from shardtrain.dryrun.numerics.round_trip import RoundTrip
from shardtrain.plan.plan import Plan


@dataclass
class Run:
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
    new_strategy: Callable[[], Any]
    serve: Callable[[Batches], Any]
    share_a_batch: Callable[[], bool] = lambda: False
    building: Callable[[], AbstractContextManager[Any]] = suppress


class Bench(ABC):
    """Runs one job several times, on the same batches."""

    def __init__(self, job: Job, steps: int) -> None:
        self.job, self.steps = job, steps
        self.feed = Feed()
        self.dropout = SplitDropout()
        self.unsteady: set[str] = set()  # logged values that no run repeats

    def is_own_limit(self, error: Exception) -> bool:
        """Whether the error is the bench's doing, and not the job's."""
        return False

    def failing(self, error: BaseException, run: Run, *, sharded: bool) -> None:  # noqa: B027
        """Called, perhaps twice, as soon as a run has an error."""

    @abstractmethod
    def ranks(self, job: Job, *, sharded: bool) -> AbstractContextManager[Ranks]: ...

    def sharded(self, precision: str | None = None) -> Run:
        run = self.run(self.ranks, None, precision)
        return self.run(self.ranks, None, precision) if self.dropout.came_too_late else run

    def reference(self, leader: Run, precision: str | None = None) -> Run:
        return self.run(self.ranks, leader.record, precision)

    def run(self, ranks_for: Any, leader: Record | None, precision: str | None) -> Run:
        job, run, sharded = self.job, Run(), leader is None
        changes = {"precision": precision} if precision else {}
        if precision:
            options = replace(job.config.options, reduce_dtype=torch.float32)
            job = replace(job, config=replace(job.config, options=options))
        try:
            with ranks_for(job, sharded=sharded) as ranks:
                recorder = Recorder(self.steps, leader, ranks.share_a_batch)
                run.record = recorder.record
                run.round_trip = RoundTrip() if sharded and not precision else None
                with self._prepared(job, ranks, recorder, changes, sharded) as (
                    trainer,
                    run.module,
                    data,
                ):
                    trainer.callbacks.insert(0, _Notes(self, run, sharded))
                    trainer.fit(run.module, **data)
                    run.bits = _bits(trainer, run.module, job)
                    if run.round_trip is not None:
                        self._resume(job, ranks, trainer, run.round_trip)
        except Exception as error:
            run.error = error
            self.failing(error, run, sharded=sharded)
        return run

    @contextmanager
    def _prepared(
        self, job: Job, ranks: Ranks, first: Callback, changes: dict[str, Any], sharded: bool
    ) -> Iterator[tuple[Any, LightningModule, dict[str, Any]]]:
        with ranks.building():
            module, data = job.module(), job.make_data()
            attach = _Attach(self, ranks, sharded)
            with job.trainer(
                ranks.new_strategy(), ranks.count, [attach, first], **changes
            ) as trainer:
                yield trainer, module, data

    def _resume(self, job: Job, ranks: Ranks, trainer: Trainer, trip: RoundTrip) -> None:
        try:
            path = trip.save(trainer)
            with self._prepared(job, ranks, trip, {}, True) as (resumed, module, data):
                with suppress(Stop):
                    resumed.fit(module, ckpt_path=path, **data)
                trip.compare(resumed)
        except Exception as error:
            trip.error = error


class _Attach(Callback):
    def __init__(self, bench: Bench, ranks: Ranks, sharded: bool) -> None:
        self._bench, self._ranks, self._sharded = bench, ranks, sharded

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._bench.feed.attach(trainer, self._ranks.serve)
        self._bench.dropout.follow(pl_module, trainer.strategy.world, sharded=self._sharded)


class _Notes(Callback):
    def __init__(self, bench: Bench, run: Run, sharded: bool) -> None:
        self._bench, self._run, self._sharded = bench, run, sharded

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._run.plan = trainer.strategy.plan if self._sharded else None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._bench.failing(exception, self._run, sharded=self._sharded)


def _bits(trainer: Trainer, module: LightningModule, job: Job) -> int:
    dtypes = {p.dtype for p in module.parameters() if p.is_floating_point()}
    if job.config.options.reduce_dtype != torch.float32:
        dtypes.add(job.config.options.reduce_dtype)
    return 16 if "16" in trainer.precision else min((8 * d.itemsize for d in dtypes), default=32)
