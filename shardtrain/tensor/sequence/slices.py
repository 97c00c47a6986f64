"""A slice of split positions, which is gathered only if it is used.

A key-value cache of a sliding window takes one in every block, and training never reads it.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.tensor.activation import Activation, Values, plain, recording_if, refuse_write
from shardtrain.tensor.sequence import blocks
from shardtrain.tensor.sequence.shard import SequenceShard, on_whole_values
from shardtrain.tensor.shard import Args, Function, Kwargs


@dataclass(eq=False)
class _State:
    """`view` is of a whole copy, through which writes reach the shard."""

    shard: SequenceShard
    index: tuple[Any, ...]
    recording: bool
    writes: int  # to the shard, before the slice was taken
    view: Tensor | None = None

    def require_unwritten(self) -> None:
        """For a gradient that goes through the slice's own node, which knows no later write."""
        aliases = self.shard.aliases
        if aliases.writes != self.writes or any(
            _torch.version_of(one.whole) != one.version for one in aliases.lent
        ):
            refuse_write("a slice of its positions, and a gradient hook or a custom Function")


class PositionSlice(Activation):
    """Like any view, it has the values that its base has when it is read."""

    state: _State
    PRECEDENCE = -1

    @staticmethod
    def of(shard: SequenceShard, index: tuple[Any, ...]) -> "PositionSlice":
        shard.aliases.take_writes_to_copies()
        state = _State(shard, index, torch.is_grad_enabled(), shard.aliases.writes)
        return cast(PositionSlice, _Slice.apply(shard, state)).with_own_node()

    def whole(self) -> Tensor:
        state = self.state
        if self.must_use_node:
            state.require_unwritten()
            return cast(Tensor, Values.apply(self))
        if state.view is None:
            blocks.note_whole(Tensor.__getitem__, state.shard.state.split)
            with recording_if(state.recording):
                arguments = state.shard, state.index
                state.view = on_whole_values(Tensor.__getitem__, arguments, {}, [state.shard])
        state.shard.aliases.take_writes_to_copies()
        self.is_bypassed |= torch.is_grad_enabled()
        return cast(Tensor, state.view)

    @classmethod
    def compute(cls, func: Function, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = trees.mapped((args, kwargs), PositionSlice, PositionSlice.whole)
        return func(*args, **kwargs)


class _Slice(torch.autograd.Function):
    """Forward: a slice without values. Backward: its gradient, among zeros."""

    @staticmethod
    def forward(ctx: Any, shard: SequenceShard, state: _State) -> Tensor:
        ctx.shape, ctx.state = shard.shape, state
        with _torch.without_modes():
            shape = torch.empty(ctx.shape, device="meta")[state.index].shape
        return PositionSlice.blank(state, shape, shard.dtype, shard.device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.state.require_unwritten()
        whole = gradient.new_zeros(ctx.shape)
        whole[ctx.state.index] = plain(gradient)
        return whole, None
