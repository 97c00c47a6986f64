"""Two steps and a validation batch of a Trainer, on placeholders."""

from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer

from shardtrain.dryrun.capacity.cuda import cuda_kernels
from shardtrain.dryrun.capacity.memory import MemoryTracker
from shardtrain.dryrun.capacity.meter import STEPS, Counts, Meter
from shardtrain.dryrun.capacity.placeholders import PlaceholderMode
from shardtrain.dryrun.capacity.stage import Attempt, check_capacity
from shardtrain.dryrun.feed import SEARCHED, Feed, own_batch
from shardtrain.dryrun.in_process import Weightless, one_rank_of
from shardtrain.dryrun.job import TrainerJob
from shardtrain.dryrun.operators import Kwargs
from shardtrain.dryrun.planning import names_on_meta, weightless_module
from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.settings import Check
from shardtrain.engine.engine import Engine, engine_of
from shardtrain.plan.plan import Plan

_MOST_WINDOWS = 6


def check_fit_capacity(job: TrainerJob, plan: Plan, check: Check, stage: Stage) -> None:
    with closing(Feed(largest=True)) as feed:
        seen = f"any of the first {SEARCHED}"
        check_capacity(partial(_attempt, job, feed), seen, job, plan, check, stage)


class _Measured(Weightless):
    """Shards and trains under the mode, which stays in force until `entered` closes."""

    mode: PlaceholderMode
    entered: ExitStack
    has_checkpoint: bool

    def setup(self, trainer: Trainer) -> None:
        """Not earlier: the data module's own `setup` needs real values."""
        self.entered.enter_context(self.mode.measuring())
        blank = names_on_meta(self._module) if self.has_checkpoint else []
        super().setup(trainer)
        self.entered.enter_context(self.mode.modules.tracking(self._module))
        tensors = dict([*self._module.named_parameters(), *self._module.named_buffers()])
        for name in blank:  # the checkpoint will fill them
            tensors[name].detach().zero_()


class _FitMeter(Meter, Callback):
    """Stops the run after two steps."""

    def __init__(self, memory: MemoryTracker, feed: Feed, on_cuda: bool) -> None:
        super().__init__(memory, on_cuda)
        self._feed = feed
        self._window: list[Counts] = []
        self._batches = self._last_step_began = self._longest_window = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._accumulation = trainer.accumulate_grad_batches
        self._feed.attach(trainer, own_batch)
        self.watch_model(pl_module, engine := cast(Engine, engine_of(pl_module)))
        # A first, a middle and a last batch stand for any accumulation, once a pipeline is full.
        self._stages = engine.plan.mesh.pipeline
        ahead = engine.plan.schedule.ahead(0)
        self._length = int(min(ahead, self._accumulation)) + 3
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self.label_step)
            self.watch_optimizer(optimizer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.accumulate_grad_batches = min(self._accumulation, self._length)
        self._memory.forget_peak()

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._before = self.counts()
        if not self._window:
            self._last_step_began = self._memory.now

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._batches += 1
        self._window.append(self.counts() - self._before)
        if self.stepped:
            self._end_step()
        if self.steps >= STEPS or self._batches >= _MOST_WINDOWS * self._length:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._memory.label_lasting(self._last_step_began, "weights")  # an average, a teacher

    def _end_step(self) -> None:
        window, self._window, self.stepped = self._window, [], False
        self.steps += 1
        if self._stages > 1 and self.steps == 1:  # it has run the other stages' blocks too
            self._memory.forget_peak()
        if len(window) == self._length:
            window += [window[-2]] * max(self._accumulation - self._length, 0)
        if len(window) >= self._longest_window:  # an epoch's end cuts one short
            self._longest_window, self.per_step = len(window), sum(window, Counter())


def _attempt(job: TrainerJob, feed: Feed, rank: int, assume: bool) -> Attempt:
    module, mode = weightless_module(job), PlaceholderMode(assume)
    meter = _FitMeter(mode.memory, feed, job.on_cuda)
    attempt = Attempt(module, mode, meter)
    args = job.make_trainer_args()
    # No tensor may be filled, and even the shortest job shows two steps.
    changes: Kwargs = dict.fromkeys(("deterministic", "detect_anomaly", "inference_mode"), False)
    changes |= {n: 8 for n in ("max_steps", "max_epochs") if 0 < (args.get(n) or 0) < 8}
    with one_rank_of(job.mesh, rank) as world, ExitStack() as entered:
        strategy = _Measured(job.pinned_config, **job.strategy_args).in_world(world)
        strategy.mode, strategy.entered = mode, entered
        strategy.has_checkpoint = job.ckpt_path is not None
        strategy.defer_setup_hook(module)
        if job.mesh.pipeline > 1:
            from shardtrain.dryrun.capacity.one_stage import other_stages_answering

            entered.enter_context(other_stages_answering())
        if job.on_cuda:
            entered.enter_context(cuda_kernels())
        with job.trainer(module, strategy, job.mesh.size(), [meter], **changes) as trainer:
            attempt.run(lambda: trainer.fit(module, **job.make_data()))
    return attempt
