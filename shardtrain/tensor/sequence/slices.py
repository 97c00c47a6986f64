"""A slice of split positions, which is gathered only if it is used.

A key-value cache of a sliding window takes one in every block, and training never reads it.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.tensor.activation import Activation, Values, plain
from shardtrain.tensor.sequence import blocks
from shardtrain.tensor.sequence.shard import SequenceShard, on_whole_values
from shardtrain.tensor.shard import Args, Function, Kwargs


@dataclass(eq=False)
class _State:
    """`view` is of a whole copy, through which writes reach the shard."""

    shard: SequenceShard
    index: tuple[Any, ...]
    recording: bool
    view: Tensor | None = None


class PositionSlice(Activation):
    """Like any view, it has the values that its base has when it is read."""

    state: _State
    PRECEDENCE = -1

    @staticmethod
    def of(shard: SequenceShard, index: tuple[Any, ...]) -> "PositionSlice":
        state = _State(shard, index, torch.is_grad_enabled())
        return cast(PositionSlice, _Slice.apply(shard, state)).with_own_node()

    def whole(self) -> Tensor:
        state = self.state
        if self.must_use_node:
            return cast(Tensor, Values.apply(self))
        if state.view is None:
            blocks.note_whole(Tensor.__getitem__, state.shard.state.split)
            with torch.set_grad_enabled(state.recording):
                arguments = state.shard, state.index
                state.view = on_whole_values(Tensor.__getitem__, arguments, {}, [state.shard])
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
        ctx.shape, ctx.index = shard.shape, state.index
        with _torch.without_modes():
            shape = torch.empty(ctx.shape, device="meta")[state.index].shape
        return PositionSlice.blank(state, shape, shard.dtype, shard.device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        whole = gradient.new_zeros(ctx.shape)
        whole[ctx.index] = plain(gradient)
        return whole, None
