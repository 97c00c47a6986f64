"""One model's pipeline on one rank: its forwards, the backwards that wait, and the window's end."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.world import Pending, World
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline import state
from shardtrain.parallel.pipeline.blocks import Block, run_hooks
from shardtrain.parallel.pipeline.forms import tensors_in
from shardtrain.parallel.pipeline.tracing import Trace
from shardtrain.parallel.pipeline.transfers import MicroBatch
from shardtrain.parallel.pipeline.values import Values
from shardtrain.patching import patched
from shardtrain.plan.plan import Plan
from shardtrain.plan.stages import SCHEDULES
from shardtrain.tensor import write_check
from shardtrain.tensor.shard import Function
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Tree

_WORTH_KEEPING = 2**16  # elements of a step's output, until the window ends


class Stage(Protocol):
    """The engine, which within a stage works as it does without a pipeline."""

    world: World

    def step(self, *, backward_follows: bool = False) -> AbstractContextManager[None]: ...

    def before_backward(self, loss: Tree) -> Tree: ...

    def deferring(self) -> AbstractContextManager[None]: ...

    def staying_gathered(self) -> AbstractContextManager[None]: ...


class Pipeline:
    """Owns the micro-batches that are in flight on this stage.

    A window is calls of `forward`, each followed by `advance`, and then `end_window`. After that,
    or after `flush`, no backward waits, and every stage has the same buffers and kept tensors.
    """

    def __init__(
        self, module: nn.Module, plan: Plan, parameters: Sequence[Sharded], stage: Stage
    ) -> None:
        self.world = world = stage.world
        self._module, self._parameters, self._engine = module, parameters, stage
        self._last = plan.mesh.pipeline - 1
        self._ahead = SCHEDULES[plan.schedule](self._last - world.coords[0].pipeline)
        self._values, self._state = Values(world), state.BlockState(module, plan, world)
        self._learnt: dict[Hashable, Tree] = {}
        self._trace: Trace | None = None
        self._stance: Callable[[], AbstractContextManager[object]] = nullcontext
        self._latest: MicroBatch | None = None  # until its backward is asked for, if ever
        self._waiting: deque[MicroBatch] = deque()
        self._sends: deque[list[Pending[Tensor]]] = deque()  # by micro-batch
        self._gradient_sends: deque[list[Pending[Tensor]]] = deque()
        self._outputs: list[Tensor] = []
        self._evaluations = count()
        self._until_settled: ExitStack | None = None
        self.in_window = False
        self._replaced: dict[nn.Module, Function | None] = {}
        blocks = {module.get_submodule(name): (name, own) for name, own in plan.blocks}
        entrances = [child for child in module.children() if any(True for _ in child.parameters())]
        for inner in dict.fromkeys([module, *entrances, *blocks]):
            self._replaced[inner] = _torch.replacement_of_call(inner)
            call: Function = _torch.call_of(inner)
            if inner in blocks:
                name, own = blocks[inner]
                call = partial(self._call_block, name, Block(name, inner, own, call))
            _torch.replace_call(inner, partial(self._enter, call))

    def detach(self) -> None:
        for module, call in self._replaced.items():
            _torch.replace_call(module, call)

    def adopt_first_stages_buffers(self) -> None:
        state.adopt_first_stages(self._module, self.world)

    def forward(self, step: Callable[[], Tree], loss_in: Callable[[Tree], Tree], seed: int) -> Tree:
        """`loss_in` finds the loss in the step's output. Without one, no backward follows."""
        write_check.check(self.world)  # of writes between steps, which all stages have made
        if not self.in_window:
            self.in_window = True
            state.begin_window(self._parameters, self.world)
        if self._until_settled is None:
            self._until_settled = ExitStack()
            with self.world.within_stage():
                self._until_settled.enter_context(self._engine.staying_gathered())
        with self._tracing(seed, backward_follows=True) as trace:
            with trace:
                output = step()
            batch = trace.batch
            if isinstance(loss := loss_in(output), Tensor):
                value = trace.value_of(loss, self._last, "the loss")
                if value is None or value.stage != self._last:
                    raise ShardingError(
                        f"The loss does not depend on pipeline stage {self._last}, the last one."
                        " Choose a sharding.pipeline.split under which it does."
                    )
                batch.needed = value.all_needs
        for number, sent in batch.sent.items():
            batch.sent[number] = self._engine.before_backward(sent)
        self._outputs += [t for t in tensors_in(output) if t.numel() <= _WORTH_KEEPING]
        self._latest, batch.versions = batch, [p.shard.version for p in self._parameters]
        self._sends.append(batch.sends)
        return output

    def set_loss(self, loss: Tensor, backward: Callable[[Tensor], object]) -> None:
        """For the last `forward`. `backward` is called on the last stage alone, perhaps later."""
        batch, self._latest = self._latest, None
        assert batch is not None
        if self.world.coords[0].pipeline == self._last:
            batch.from_loss = partial(backward, self._engine.before_backward(loss))
        self._waiting.append(batch)

    def note_logged(self, name: str, value: object) -> None:
        assert self._trace is not None
        if self._trace.is_paused:
            raise ShardingError(
                f"{name} is logged inside a block, which only one pipeline stage runs. Return the"
                " value from the block, or take it with a forward hook."
            )
        if isinstance(value, Tensor) and self._values.of(value) is None:
            self._values.agreement.note_logged(name, value)

    def advance(self) -> None:
        """Run the backwards that the schedule puts before the next forward."""
        self._run_backwards(self._ahead)

    def run_waiting_backwards(self) -> None:
        self._run_backwards(0)

    def flush(self) -> None:
        self._run_backwards(0)
        self._settle()

    def end_window(self) -> None:
        """Every `.grad` is then complete."""
        self._run_backwards(1)
        with self.world.within_stage():
            if self._waiting:
                self._run_oldest()
            self._parameters[0].shard.owner.complete_gradients()
        self._settle()
        state.complete_gradients(self._parameters, self.world)
        self.in_window = False

    def forget(self) -> None:
        """After a run, which may have failed."""
        for held in (self._waiting, self._sends, self._gradient_sends, self._outputs):
            held.clear()
        self._values.forget()
        self._reshard()
        self._latest, self.in_window = None, False

    def _run_backwards(self, left: float) -> None:
        with self.world.within_stage(), self._engine.deferring():
            while len(self._waiting) > left:
                self._run_oldest()

    def _run_oldest(self) -> None:
        batch = self._waiting.popleft()
        for parameter, version in zip(self._parameters, batch.versions, strict=True):
            if parameter.shard.version != version:
                raise ShardingError(
                    f"{parameter.shard.name} was written while a backward of the pipeline still"
                    " needed it. Write weights only after an optimizer step."
                )
        self._gradient_sends.append(batch.backward())
        # A neighbour has taken these by now, or needs nothing more of this stage before it does.
        _finish(self._sends, len(self._waiting) + self._last + 1)
        _finish(self._gradient_sends, self._last + 1)

    def _reshard(self) -> None:
        held, self._until_settled = self._until_settled, None
        if held is not None:
            held.close()

    def _settle(self) -> None:
        self._reshard()
        self._latest = None
        _finish(self._sends, 0)
        _finish(self._gradient_sends, 0)
        self._values.settle()
        self._outputs.clear()
        self._state.share()

    @contextmanager
    def _tracing(self, seed: int, *, backward_follows: bool) -> Iterator[Trace]:
        trace = Trace(self.world, self._values, self._state.buffers_by_id(), self._learnt, seed)
        with (
            self.world.within_stage(),
            self._engine.step(backward_follows=backward_follows),
            patched(self, "_trace", trace),
            patched(self._values, "is_tracing", True),
            patched(self, "_stance", _torch.present_compiler_stance()),
            torch.compiler.set_stance("force_eager"),  # a graph cannot span stages
        ):
            yield trace

    @torch.compiler.disable(recursive=False)
    def _enter(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Outside a training step, a call runs through all stages, and all get its result."""
        if self._trace is not None or _torch.in_backward():
            return call(*args, **kwargs)
        self.world.agree("calling a module of a pipeline")
        if self._until_settled is not None:
            self.flush()
        seed = -next(self._evaluations)
        try:
            # Tensors of inference mode would not show a write.
            with torch.inference_mode(False), torch.no_grad():
                with self._tracing(seed, backward_follows=False) as trace, trace:
                    output = call(*args, **kwargs)
                self._sends.append(trace.batch.sends)
                del trace
                self._settle()
        except Exception as error:
            self.world.abandon(error)  # after `fit`, no Trainer would tell the other stages
            raise
        return output

    def _call_block(self, name: str, block: Block, /, *args: Any, **kwargs: Any) -> Any:
        if (trace := self._trace) is None:
            raise ShardingError(
                f"{name} is called during a backward, which pipeline stages cannot follow. In place"
                " of torch.utils.checkpoint, use sharding.activation_checkpointing."
            )
        if trace.is_paused:
            raise ShardingError(
                f"{name} is called inside another block, and so could be on another pipeline stage."
                " Make only the outer one a unit, in sharding.units."
            )
        with _torch.without_function_mode(trace), patched(trace, "is_paused", True):
            output, fired = block(trace, self._stance, args, kwargs)
        return run_hooks(name, output, fired)


def _finish(sends: deque[list[Pending[Tensor]]], left: int) -> None:
    while len(sends) > left:
        for send in sends.popleft():
            send.wait()
