"""Watches a few steps: which storage is what, and which collectives a step makes."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from shardtrain.dryrun.capacity.cuda import step_as_on_cuda
from shardtrain.dryrun.capacity.ledger import Ledger
from shardtrain.dryrun.feed import Feed, own_batch
from shardtrain.tensor.sharded import Sharded

_STEPS = 2  # only the second has optimizer state and prefetching
_WINDOW = 3  # a first, a middle and a last batch stand for any accumulation
_MOST_BATCHES = 18
Counts = Counter[tuple[str, ...]]  # by "calls" or "bytes", collective and axis


class Meter(Callback):
    def __init__(self, ledger: Ledger, feed: Feed, on_cuda: bool) -> None:
        self.state = {"weights": 0, "gradients": 0, "optimizer_state": 0}
        self.per_step: Counts = Counter()
        self.steps = self.batches = 0
        self._ledger, self._feed, self._on_cuda = ledger, feed, on_cuda
        self._window: list[Counts] = []
        self._stepped = False
        self._last_step_began = self._longest_window = 0

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._trainer, self._accumulation = trainer, trainer.accumulate_grad_batches
        self._feed.attach(trainer, own_batch)
        reducer = trainer.strategy.engine.scheduler.reducer
        reducer.receive = partial(self._receive, reducer.receive)
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self._after_step)
            if self._on_cuda:
                step_as_on_cuda(optimizer)
        self._claim(pl_module.buffers(), "weights")
        self.state["weights"] = self._claim(pl_module.parameters(), "weights")

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer.accumulate_grad_batches = min(self._accumulation, _WINDOW)
        self._ledger.forget_peak()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._before = self._counts()
        if not self._window:
            self._last_step_began = self._ledger.now

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self.batches += 1
        self._window.append(self._counts() - self._before)
        if self._stepped:
            self._end_step()
        if self.steps >= _STEPS or self.batches >= _MOST_BATCHES:
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self._ledger.call_lasting(self._last_step_began, "weights")  # an average, a teacher

    def _end_step(self) -> None:
        window, self._window, self._stepped = self._window, [], False
        self.steps += 1
        if len(window) == _WINDOW:
            window += [window[1]] * max(self._accumulation - _WINDOW, 0)
        if len(window) >= self._longest_window:  # an epoch's end cuts one short
            self._longest_window, self.per_step = len(window), sum(window, Counter())

    def _counts(self) -> Counts:
        world = self._trainer.strategy.world
        tables = {"calls": world.calls, "bytes": world.bytes}
        return Counter({(n, *key): v for n, table in tables.items() for key, v in table.items()})

    def _receive(self, receive: Any, group: Any, number: int, gradient: Tensor) -> None:
        receive(group, number, gradient)
        self._claim([group.incoming[number]], "gradients")

    def _after_step(self, *_: Any) -> None:
        parameters = list(self._trainer.lightning_module.parameters())
        self._stepped |= any(parameter.grad is not None for parameter in parameters)
        states = [own for o in self._trainer.optimizers for own in o.state.values()]
        found = {
            "gradients": [parameter.grad for parameter in parameters],
            "optimizer_state": [v for own in states if isinstance(own, dict) for v in own.values()],
        }
        for part, tensors in found.items():
            self.state[part] = max(self.state[part], self._claim(tensors, part))

    def step_without_a_batch(self) -> None:
        """The exact state of a job whose forward cannot be followed."""
        self._trainer.strategy.engine.scheduler.reset()
        for parameter in self._trainer.lightning_module.parameters():
            if parameter.requires_grad:
                with torch.no_grad():
                    parameter.grad = torch.zeros_like(parameter)
        for optimizer in self._trainer.optimizers:
            optimizer.step()

    def _claim(self, values: Iterable[Any], part: str) -> int:
        tensors = [v.shard.local if isinstance(v, Sharded) else v for v in values]
        dense = [t for t in tensors if isinstance(t, Tensor) and t.layout == torch.strided]
        for tensor in dense:
            self._ledger.enter(tensor).part = part
        return sum(tensor.numel() * tensor.element_size() for tensor in dense)
