"""Watches a few steps: which storage is what, and which collectives a step makes."""

from collections import Counter
from collections.abc import Iterable
from typing import cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from shardtrain.dryrun.capacity.cuda import step_as_on_cuda
from shardtrain.dryrun.capacity.memory import MemoryTracker
from shardtrain.dryrun.feed import Feed, own_batch
from shardtrain.engine.engine import Engine, engine_of
from shardtrain.parallel.data.group import ParamGroup
from shardtrain.tensor.sharded import Sharded

_STEPS = 2  # only the second has optimizer state and prefetching
_WINDOW = 3  # a first, a middle and a last batch stand for any accumulation
_MOST_BATCHES = 18
Counts = Counter[tuple[str, ...]]  # by "calls" or "bytes", collective and axis


class StepMeter(Callback):
    """Labels the state in the tracker, counts collectives, and stops the run after two steps."""

    def __init__(self, memory: MemoryTracker, feed: Feed, on_cuda: bool) -> None:
        self.state = {"weights": 0, "gradients": 0, "optimizer_state": 0}
        self.per_step: Counts = Counter()
        self.steps = self.batches = 0
        self.skipped: dict[str, int] = {}  # bytes of the trained weights that a step did not use
        self._memory, self._feed, self._on_cuda = memory, feed, on_cuda
        self._window: list[Counts] = []
        self._stepped = False
        self._last_step_began = self._longest_window = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer, self._accumulation = trainer, trainer.accumulate_grad_batches
        self._feed.attach(trainer, own_batch)
        self._engine = cast(Engine, engine_of(pl_module))
        reducer = self._engine.scheduler.reducer
        receive = reducer.receive

        def labelling(group: ParamGroup, number: int, gradient: Tensor) -> None:
            receive(group, number, gradient)
            self._claim([group.incoming[number]], "gradients")

        vars(reducer)["receive"] = labelling
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self._after_step)
            if self._on_cuda:
                step_as_on_cuda(optimizer)
        self._claim(pl_module.buffers(), "weights")
        self.state["weights"] = self._claim(pl_module.parameters(), "weights")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.accumulate_grad_batches = min(self._accumulation, _WINDOW)
        self._memory.forget_peak()

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._before = self._counts()
        if not self._window:
            self._last_step_began = self._memory.now

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.batches += 1
        self._window.append(self._counts() - self._before)
        if self._stepped:
            self._end_step()
        if self.steps >= _STEPS or self.batches >= _MOST_BATCHES:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._memory.label_lasting(self._last_step_began, "weights")  # an average, a teacher

    def _end_step(self) -> None:
        window, self._window, self._stepped = self._window, [], False
        self.steps += 1
        if len(window) == _WINDOW:
            window += [window[1]] * max(self._accumulation - _WINDOW, 0)
        if len(window) >= self._longest_window:  # an epoch's end cuts one short
            self._longest_window, self.per_step = len(window), sum(window, Counter())

    def _counts(self) -> Counts:
        tables = {"calls": self._engine.world.calls, "bytes": self._engine.world.bytes}
        return Counter({(n, *key): v for n, table in tables.items() for key, v in table.items()})

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for name, p in self._trainer.lightning_module.named_parameters():
            if id(p) in stepped and p.requires_grad and p.grad is None:
                self.skipped[name] = self._claim([p], "weights")
        parameters = list(self._trainer.lightning_module.parameters())
        self._stepped |= any(parameter.grad is not None for parameter in parameters)
        states = [own for o in self._trainer.optimizers for own in o.state.values()]
        found = {
            "gradients": [parameter.grad for parameter in parameters],
            "optimizer_state": [v for own in states if isinstance(own, dict) for v in own.values()],
        }
        for part, tensors in found.items():
            self.state[part] = max(self.state[part], self._claim(tensors, part))

    @torch.no_grad()
    def step_without_a_batch(self) -> None:
        """The exact state of a job whose forward cannot be followed."""
        self._engine.scheduler.reset()
        for parameter in self._trainer.lightning_module.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        for optimizer in self._trainer.optimizers:
            optimizer.step()

    def _claim(self, values: Iterable[object], part: str) -> int:
        tensors = [v.shard.local if isinstance(v, Sharded) else v for v in values]
        dense = [t for t in tensors if isinstance(t, Tensor) and t.layout == torch.strided]
        for tensor in dense:
            self._memory.track(tensor).part = part
        return sum(tensor.numel() * tensor.element_size() for tensor in dense)
