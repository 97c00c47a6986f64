"""One model's pipeline on one rank: its steps, the calls of its blocks, and the window's end."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain import _torch, trees
from shardtrain.comm.tags import EarlyRead
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline import state
from shardtrain.parallel.pipeline.attributes import Snapshot
from shardtrain.parallel.pipeline.blocks import Block, run_hooks
from shardtrain.parallel.pipeline.executor import Executor, Stage
from shardtrain.parallel.pipeline.meeting import Topic, meet
from shardtrain.parallel.pipeline.micro_batch import MicroBatch
from shardtrain.parallel.pipeline.tracing import Trace
from shardtrain.parallel.pipeline.values import Values
from shardtrain.patching import patched
from shardtrain.plan.plan import Plan
from shardtrain.tensor import write_check
from shardtrain.tensor.shard import Function
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Tree

# Agreed on before a stage waits for a transfer, since a rank that is stuck in a hook sends none.
_SCHEDULE = "running the pipeline's schedule"


class Pipeline:
    """Owns the traces of this stage's steps, and says when the stages meet.

    A window is calls of `forward`, each followed by `advance`, and then `end_window`. After that,
    or after `flush`, nothing is in flight, and every stage has the same buffers and kept tensors.
    """

    def __init__(
        self, module: nn.Module, plan: Plan, parameters: Sequence[Sharded], stage: Stage
    ) -> None:
        self.world = world = stage.world
        self.in_window = False
        self._module, self._parameters, self._engine = module, parameters, stage
        self._schedule = plan.schedule
        are_split = bool(plan.split_axes) or plan.options.chunked_loss
        self._values = Values(world, self._meet, are_split=are_split)
        self._state = state.BlockState(module, plan, world)
        self.executor = Executor(plan.schedule, stage, parameters, self._values, self._snapshot)
        self._learnt: dict[Hashable, Tree] = {}
        self._trace: Trace | None = None
        self._stance: Callable[[], AbstractContextManager[object]] = nullcontext
        self._evaluations = count()
        self._has_new_gradients = False
        self.blocks: list[Block] = []
        self._replaced: dict[nn.Module, Function | None] = {}
        blocks = {module.get_submodule(name): (name, own) for name, own in plan.blocks}
        entrances = [child for child in module.children() if any(True for _ in child.parameters())]
        for inner in dict.fromkeys([module, *entrances, *blocks]):
            self._replaced[inner] = _torch.replacement_of_call(inner)
            call: Function = _torch.call_of(inner)
            if inner in blocks:
                name, own = blocks[inner]
                self.blocks.append(Block(name, inner, own, call))
                call = partial(self._call_block, name, self.blocks[-1])
            _torch.replace_call(inner, partial(self._enter, call))
        if plan.schedule.rounds > 1:
            world.close_ring_of_stages()

    def detach(self) -> None:
        for module, call in self._replaced.items():
            _torch.replace_call(module, call)

    def adopt_first_stages_buffers(self) -> None:
        state.adopt_first_stages(self._module, self.world)

    def forward(
        self, step: Callable[[], Tree], loss_in: Callable[[Tree], Tree], seed: int, *, is_last: bool
    ) -> Tree:
        """`loss_in` finds the loss in the step's output. Without one, no backward follows."""
        write_check.check(self.world)  # of writes between steps, which all stages have made
        if not self.in_window:
            self.in_window = True
            self._look_at_blocks()
        batch = MicroBatch(self.world, self._schedule, seed, may_queue=True)
        batch.is_last = is_last
        with self.executor.admitting(batch), self._tracing(batch, backward_follows=True) as trace:
            with trace:
                output = step()
            if isinstance(loss := loss_in(output), Tensor):
                last = self._schedule.last_chunk
                value = trace.router.value_of(loss, last, "the loss")
                if value is None or value.chunk != last:
                    raise ShardingError(
                        f"The loss does not depend on pipeline stage {self._schedule.stages - 1},"
                        " the last one. Choose a sharding.pipeline.split under which it does."
                    )
                batch.needed = value.all_needs
        return trees.mapped(output, Tensor, self._values.hidden, trees.records)

    def set_loss(self, loss: Tensor, backward: Callable[[Tensor], object]) -> None:
        """For the last `forward`. `backward` is called on the last stage alone, perhaps later."""
        if (batch := self.executor.newest) is None:
            raise ShardingError(
                "The model was run or saved between a training step and its backward, which a"
                " pipeline cannot follow. Do that in on_train_batch_end."
            )
        if not self._has_new_gradients:
            self._has_new_gradients = True
            state.before_more_gradients(self._parameters, self.world)
        batch.loss, batch.backward_from = loss, backward

    def note_logged(self, name: str, value: object) -> None:
        if self._is_inside_a_block:
            raise ShardingError(
                f"{name} is logged inside a block, which only one pipeline stage runs. Return the"
                " value from the block, or take it with a forward hook."
            )
        if isinstance(value, Tensor) and self._values.of(value) is None:
            self._values.agreement.note_logged(name, value)

    def advance(self) -> None:
        """Run what the schedule puts before the next step."""
        self.world.agree(_SCHEDULE)
        self.executor.advance()

    def flush(self, *topics: Topic) -> None:
        """The caller's `topics` go along when the stages meet."""
        self._finish()
        self._settle("emptying the pipeline", *topics)

    def end_window(self, *topics: Topic) -> None:
        """As `flush`. Every `.grad` is then complete."""
        self._finish()
        if self._has_new_gradients:
            self._settle("ending a window's backwards", *topics, self._complete_gradients())
        else:
            self._settle("ending a window that had no backward", *topics)
        self.in_window = False

    def _finish(self) -> None:
        self.world.agree(_SCHEDULE)
        self.executor.finish()

    def forget(self) -> None:
        """After a run, which may have failed."""
        self.executor.forget()
        self._values.forget()
        self.in_window = self._has_new_gradients = False

    def before_gradient_read(self) -> None:
        """Between the steps of a window, `.grad` is brought up to date on all stages."""
        if self._has_new_gradients and self.world.spans_stages:
            self._agree_to_meet("reads a gradient")
            self.executor.drain()
            meet(self.world, "listing gradients", self._complete_gradients())

    def before_new_role(self, name: str) -> None:
        """What is in flight must not find a weight frozen, unfrozen or hooked."""
        if self.executor.is_busy:
            self._meet(f"changes {name}")

    def _complete_gradients(self) -> Topic:
        self._has_new_gradients = False
        return state.complete_gradients(self._parameters, self.world)

    def _meet(self, what: str) -> bool:
        """Unless a step is under way, or awaits its backward."""
        if not (self.in_window and self.world.spans_stages) or self.executor.newest is not None:
            return False
        self._agree_to_meet(what)
        self.flush()
        return True

    def _agree_to_meet(self, what: str) -> None:
        self.world.agree(EarlyRead(f"a hook that {what} within a window"))
        self._warn_of_stall(f"A hook that {what} within a window")

    def _catch_up(self, cause: str | None) -> None:
        if cause is not None:
            self._warn_of_stall(cause)
        self.executor.run_queues()

    def _warn_of_stall(self, cause: str) -> None:
        if self.world.mesh.rank(self.world.coords[0]) == 0:
            warnings.warn(
                f"{cause} makes all pipeline stages wait. The"
                " numbers are right, but the stages overlap less.",
                stacklevel=2,
            )

    def _settle(self, tag: str, *topics: Topic) -> None:
        values = self._values
        own = values.agreement.check(), values.settle(), self._state.share()
        meet(self.world, tag, *topics, *own)

    def _snapshot(self) -> Snapshot:
        stage, stage_of = self.world.coords[0].pipeline, self._schedule.stage_of
        own = [block for block in self.blocks if stage_of(block.chunk) == stage]
        return Snapshot([module for block in own for module in block.modules], root=self._module)

    def _look_at_blocks(self) -> None:
        for block in self.blocks:
            block.look_again()

    @property
    def _is_inside_a_block(self) -> bool:
        return self.executor.runs_a_queue or (self._trace is not None and self._trace.is_paused)

    @contextmanager
    def _tracing(self, batch: MicroBatch, *, backward_follows: bool) -> Iterator[Trace]:
        buffers = self._state.buffers_by_id()
        trace = Trace(batch, self._values, buffers, self._learnt, self._catch_up)
        with (
            self.world.within_stage(),
            self._engine.step(backward_follows=backward_follows),
            patched(self, "_trace", trace),
            patched(self._values, "is_tracing", True),
            patched(self, "_stance", _torch.present_compiler_stance()),
            torch.compiler.set_stance("force_eager"),  # a graph cannot span stages
        ):
            yield trace

    @partial(_torch.never_traced, recursive=False)
    def _enter(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Outside a training step, a call runs through all stages, and all get its result."""
        if self._trace is not None or self.executor.runs_a_queue or _torch.in_backward():
            return call(*args, **kwargs)
        self.world.agree("calling a module of a pipeline")
        if self.executor.is_busy:
            self.flush()
        self._look_at_blocks()
        batch = MicroBatch(self.world, self._schedule, -next(self._evaluations), may_queue=False)
        try:
            # Tensors of inference mode would not show a write.
            with torch.inference_mode(False), torch.no_grad():
                with self._tracing(batch, backward_follows=False) as trace, trace:
                    output = call(*args, **kwargs)
                del trace
                for own in batch.passes.values():
                    own.finish_sending()
                self._settle("ending a call of the pipeline")
        except Exception as error:
            self.world.abandon(error)  # after `fit`, no Trainer would tell the other stages
            raise
        return output

    def _call_block(self, name: str, block: Block, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside_a_block:
            raise ShardingError(
                f"{name} is called inside another block, and so could be on another pipeline stage."
                " Make only the outer one a unit, in sharding.units."
            )
        if (trace := self._trace) is None:
            raise ShardingError(
                f"{name} is called during a backward, which pipeline stages cannot follow. In place"
                " of torch.utils.checkpoint, use sharding.activation_checkpointing."
            )
        trace.is_paused = True
        try:
            output, fired = _torch.call_without_mode(
                trace, block, trace, self._stance, args, kwargs
            )
        finally:
            trace.is_paused = False
        return run_hooks(name, output, fired) if fired else output
