"""Splits the positions of a block's input between ranks, which its operations then keep apart."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import shardtrain.tensor.sequence.rules  # noqa: F401  # registers them
from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.engine.forwards import Forward
from shardtrain.plan.mesh import Axis
from shardtrain.tensor.activation import warn_at_users_line
from shardtrain.tensor.sequence import blocks
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.sequence.split import Split

_POSITIONS, _NDIM = 1, 3  # samples x positions x features


class SplitPositions(Forward):
    """The input is the block's first tensor. Any other is cut where it meets that."""

    def __init__(self, module: nn.Module, name: str, world: World, axes: Sequence[Axis]) -> None:
        super().__init__(module)
        self._name, self._world, self._axes = name, world, axes

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        key = next((key for key, value in given.items() if isinstance(value, Tensor)), None)
        if key is None or given[key].ndim != _NDIM or not given[key].is_floating_point():
            warn_at_users_line(
                f"The first tensor that {self._name} gets is not samples x positions x features, so"
                " every rank computes all of it.",
                self._world,
            )
            return self.inner(*args, **kwargs)
        before, given[key] = given[key], (shard := self._split(given[key], self._axes))
        version = _version_of(shard)
        with blocks.inside(self._name, self.module) if torch.is_grad_enabled() else nullcontext():
            args = tuple(given.pop(n) for n in range(len(args)))
            output = self.inner(*args, **given)
        if shard is not before and _version_of(shard) != version:
            before.copy_(shard)
        return output

    def _split(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        if not axes or _torch.is_transforming():
            return tensor
        if isinstance(tensor, SequenceShard):
            if (split := tensor.state.split).axis != axes[0]:
                return tensor
            if len(axes) == 1 or isinstance(tensor.state.local, SequenceShard):
                return tensor
            return SequenceShard.of(self._split(tensor.local(), axes[1:]), split)
        if tensor.shape[_POSITIONS] < 2 or not tensor.numel():
            return tensor
        split = Split(self._world, axes[0], _POSITIONS, tensor.shape[_POSITIONS])
        return SequenceShard.of(self._split(split.take(tensor[...]), axes[1:]), split)


def _version_of(tensor: Tensor) -> int:
    while isinstance(tensor, SequenceShard):
        tensor = tensor.state.local
    return _torch.version_of(tensor)
