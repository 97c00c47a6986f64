"""Two steps of a script's loop, on placeholders."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import cast

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from shardtrain import _torch
from shardtrain.dryrun.batches import with_tensors
from shardtrain.dryrun.capacity.cuda import cuda_kernels
from shardtrain.dryrun.capacity.meter import STEPS, Counts, Meter
from shardtrain.dryrun.capacity.placeholders import PlaceholderMode
from shardtrain.dryrun.capacity.stage import Attempt, check_capacity
from shardtrain.dryrun.fabric.script import FabricJob
from shardtrain.dryrun.fabric.watching import Watched
from shardtrain.dryrun.in_process import OneRank, one_rank_of
from shardtrain.dryrun.job import seed_all
from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.settings import Check
from shardtrain.engine.engine import Engine, engine_of
from shardtrain.patching import patched
from shardtrain.plan.plan import Plan
from shardtrain.trees import Tree


def check_loop_capacity(job: FabricJob, plan: Plan, check: Check, stage: Stage) -> None:
    check_capacity(partial(_attempt, job), "those of the first steps", job, plan, check, stage)


class _Measured(OneRank, Watched):
    """From the first model's setup on, the mode is in force until `entered` closes."""

    def __init__(self, job: FabricJob, mode: PlaceholderMode, entered: ExitStack) -> None:
        super().__init__(job, STEPS)
        self.meter = Meter(mode, job)
        self._mode, self._entered = mode, entered
        self._offloads = job.on_cuda and self.config.options.offload != "none"
        self._tracking = entered.enter_context(ExitStack())
        self._at_start: Counts | None = None
        self._at_step: dict[Optimizer, Counts] = {}
        self._step_ends = [0, 0]

    @override
    def wrap(self, module: nn.Module) -> nn.Module:
        if not self.models:
            with _torch.without_dispatch_modes():  # below those that end sooner, as init_module's
                self._entered.enter_context(self._mode.measuring(offloads=self._offloads))
            on_host = partial(_read_on_host, DataLoader.__iter__)
            self._entered.enter_context(patched(DataLoader, "__iter__", lambda own: on_host(own)))
        return super().wrap(module)

    @override
    def on_model(self, module: nn.Module) -> None:
        self._tracking.close()
        self._tracking.enter_context(self._mode.modules.tracking(self.models))
        self.meter.watch_model(self.models, cast(Engine, engine_of(module)))

    @override
    def on_optimizer(self, optimizer: Optimizer) -> None:
        self.meter.watch_optimizer(optimizer)

    @override
    def on_forward(self, module: nn.Module) -> None:
        if self._at_start is None:
            self._at_start = self.meter.counts()
            self._mode.memory.forget_peak()

    @override
    def on_step_end(self, optimizer: Optimizer) -> None:
        meter, now = self.meter, self.meter.counts()
        meter.label_step(optimizer)
        meter.steps += meter.stepped
        meter.per_step = now - self._at_step.get(optimizer, self._at_start or now)
        self._at_step[optimizer] = now
        self._step_ends.append(self._mode.memory.now)

    @override
    def on_end(self) -> None:
        self._mode.memory.label_lasting(self._step_ends[-2], "weights")  # an average, a teacher


def _read_on_host(
    opened: Callable[[DataLoader[Tree]], Iterable[Tree]], loader: DataLoader[Tree]
) -> Iterator[Tree]:
    """A loader needs real values, and only what it yields takes a device's memory."""
    with _torch.without_modes():
        batches = iter(opened(loader))
    while True:
        with _torch.without_modes():
            if (batch := next(batches, loader)) is loader:
                return
        yield with_tensors(batch, lambda tensor: tensor.clone())


def _attempt(job: FabricJob, rank: int, assume: bool) -> Attempt:
    mode = PlaceholderMode(assume)
    with one_rank_of(job.mesh, rank) as world, ExitStack() as entered:
        strategy = _Measured(job, mode, entered).in_world(world)
        if job.on_cuda:
            entered.enter_context(cuda_kernels())
        seed_all(0)
        attempt = Attempt(strategy.models, mode, strategy.meter)
        attempt.run(strategy.run)
    return attempt
