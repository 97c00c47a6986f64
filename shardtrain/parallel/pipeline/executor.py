"""The one loop that runs any schedule on one stage."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import Pending, World
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline.attributes import Rewinder, Snapshot
from shardtrain.parallel.pipeline.micro_batch import MicroBatch
from shardtrain.parallel.pipeline.values import Values
from shardtrain.patching import patched
from shardtrain.plan.schedule import Action, Cursor, Schedule
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Tree

_STATE = attrgetter("shard.version", "requires_grad")
_UNFINISHED_GRADIENT_SENDS = 2  # backwards; a neighbour needs nothing newer to take an older one's


class Window(Protocol):
    """What a stage's units keep from one micro-batch to the next."""

    def micro_batch(
        self, *, is_first: bool, is_last: bool, backward: bool
    ) -> AbstractContextManager[None]: ...

    def complete_gradients(self) -> None: ...

    def close(self) -> None: ...


class Stage(Protocol):
    """The engine, which within a stage works as it does without a pipeline."""

    world: World

    def step(self, *, backward_follows: bool = False) -> AbstractContextManager[None]: ...

    def before_backward(self, loss: Tree) -> Tree: ...

    def window(self) -> Window: ...


class Executor:
    """Owns the micro-batches that are in flight on this stage.

    A step itself runs the stage's first chunk, and queues the others. What `advance` then runs
    needs no later step of any stage. So all stages can meet after any step, or within one.
    """

    def __init__(
        self,
        schedule: Schedule,
        engine: Stage,
        parameters: Sequence[Sharded],
        values: Values,
        snapshot: Callable[[], Snapshot],
    ) -> None:
        self._snapshot, self._rewinder = snapshot, Rewinder("a block")
        self.schedule = schedule
        self.newest: MicroBatch | None = None  # until the schedule has it, with or without a loss
        self.runs_a_queue = False
        self._engine, self._parameters, self._values = engine, parameters, values
        self._world, self._stage = engine.world, engine.world.coords[0].pipeline
        self._window: Window | None = None
        self._in_flight: dict[int, MicroBatch] = {}
        self._gradient_sends: deque[list[Pending[Tensor]]] = deque()
        self._is_fresh = True
        self._cursor, self._count = Cursor(schedule, self._stage), 0

    @property
    def is_busy(self) -> bool:
        return self._window is not None

    @contextmanager
    def admitting(self, batch: MicroBatch) -> Iterator[None]:
        """Around its step."""
        if self.newest is not None:
            self.advance()
        with self._world.within_stage():
            self._window = self._window or self._engine.window()
            self.newest, batch.is_first, self._is_fresh = batch, self._is_fresh, False
            with self._running(batch, backward=False):
                yield
        batch.weights = self._weights()

    def advance(self, *, is_end: bool = False) -> None:
        if (batch := self.newest) is not None:
            self._in_flight[self._count], self.newest = batch, None
            self._count += 1
            if self.schedule.ahead(self._stage):
                batch.snapshot = self._snapshot()
        self._run_due(is_end=is_end)

    def run_queues(self) -> None:
        """Every forward so far, ahead of its turn but in the schedule's order."""
        batches = [*self._in_flight.values(), *filter(None, [self.newest])]
        for chunk in range(self._stage, self.schedule.last_chunk + 1, self.schedule.stages)[1:]:
            for batch in batches:
                if chunk in batch.passes and batch.passes[chunk].has_work:
                    self._run_queue(batch, chunk)

    def drain(self) -> None:
        """Run all that the schedule has, and complete this stage's gradients."""
        with self._world.within_stage():
            if self.newest is not None:  # whose first chunk has sent already
                self.run_queues()
            self._run_due(is_end=True)
            self._cursor, self._count = Cursor(self.schedule, self._stage), 0
            if self._window is not None:
                self._window.complete_gradients()
        self._finish_gradient_sends(0)

    def finish(self) -> None:
        self.advance(is_end=True)
        self.drain()
        self._close_window()

    def forget(self) -> None:
        self._in_flight.clear()
        self._gradient_sends.clear()
        self._close_window()
        self._cursor, self._count = Cursor(self.schedule, self._stage), 0
        self.newest, self._is_fresh = None, True

    def _close_window(self) -> None:
        window, self._window = self._window, None
        if window is not None:
            window.close()

    def _run_due(self, *, is_end: bool) -> None:
        with self._world.within_stage(), torch.inference_mode(False), torch.enable_grad():
            for action in self._cursor.due(self._count, is_end=is_end):
                self.run(action)

    def run(self, action: Action) -> None:
        batch = self._in_flight[action.batch]
        (self._backward if action.is_backward else self._forward)(batch, action.chunk)
        if not batch.passes:
            del self._in_flight[action.batch]

    def _forward(self, batch: MicroBatch, chunk: int) -> None:
        own, tied = batch.passes[chunk], self._engine.before_backward
        if own.has_work:
            self._run_queue(batch, chunk)
        own.sent = {number: tied(sent) for number, sent in own.sent.items()}
        if chunk == self.schedule.last_chunk and batch.loss is not None:
            batch.loss = tied(self._values.local(batch.loss))

    def _run_queue(self, batch: MicroBatch, chunk: int) -> None:
        is_in_step = self._values.is_tracing
        with (
            self._running(batch, backward=False),
            nullcontext() if is_in_step else self._engine.step(backward_follows=True),
            patched(self, "runs_a_queue", True),
        ):
            batch.passes[chunk].run_queue()

    def _backward(self, batch: MicroBatch, chunk: int) -> None:
        own = batch.passes.pop(chunk)
        if batch.loss is None:
            own.finish_sending()
            return
        self._check_weights(batch)
        is_last = chunk == self.schedule.last_chunk
        from_loss = partial(batch.backward_from, batch.loss) if is_last else None
        with self._running(batch, backward=True), self._as_after_its_step(batch):
            self._gradient_sends.append(own.backward(batch.needed, from_loss))
        self._finish_gradient_sends(_UNFINISHED_GRADIENT_SENDS)

    def _running(self, batch: MicroBatch, *, backward: bool) -> AbstractContextManager[None]:
        assert self._window is not None
        return self._window.micro_batch(
            is_first=batch.is_first, is_last=batch.is_last, backward=backward
        )

    def _weights(self) -> list[tuple[int, bool]]:
        with _torch.without_function_handlers():
            return list(map(_STATE, self._parameters))

    def _check_weights(self, batch: MicroBatch) -> None:
        if (weights := self._weights()) == batch.weights:
            return
        for parameter, new, old in zip(self._parameters, weights, batch.weights, strict=True):
            if new != old:
                change = "written" if new[1] == old[1] else "frozen or unfrozen in a step"
                raise ShardingError(
                    f"{parameter.shard.name} was {change} while a backward of the pipeline still"
                    " needed it. Change weights only after an optimizer step."
                )

    def _as_after_its_step(self, batch: MicroBatch) -> AbstractContextManager[object]:
        """For a recompute, a backward hook or the module's own `backward`."""
        if batch.snapshot is None:
            return nullcontext()
        return self._rewinder.to(batch.snapshot, is_learning=batch.is_first)

    def _finish_gradient_sends(self, left: int) -> None:
        while len(self._gradient_sends) > left:
            for send in self._gradient_sends.popleft():
                send.wait()
