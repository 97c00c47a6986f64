"""Which part of one dimension a rank holds."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from shardtrain.comm.world import Pending, World
from shardtrain.plan.mesh import Axis
from shardtrain.tensor.sequence.collectives import Kind, collective


class Split(NamedTuple):
    """Dimension `dim` is `outer` x `length` x `inner`, as after a reshape, and `length` is cut.

    All ranks hold equally many positions. Those past the end repeat the last, so they are as valid
    as it is, and they get no gradient.
    """

    world: World
    axis: Axis
    dim: int
    length: int
    outer: int = 1
    inner: int = 1

    @property
    def ranks(self) -> int:
        return self.world.mesh.size(self.axis)

    @property
    def part(self) -> int:
        return (self.length + self.ranks - 1) // self.ranks

    def whole_shape(self, local: Sequence[int]) -> tuple[int, ...]:
        return self._with(local, self.outer * self.length * self.inner)

    def local_shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return self._with(whole, self.outer * self.part * self.inner)

    def _with(self, shape: Sequence[int], *sizes: int) -> tuple[int, ...]:
        return *shape[: self.dim], *sizes, *shape[self.dim + 1 :]

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "Split | None":
        """None if the positions end up in several dimensions."""
        before, prefix = prod(old[: self.dim]) * self.outer, 1
        for dim, size in enumerate(new):
            if size and before % prefix == 0 and (prefix * size) % (before * self.length) == 0:
                outer = before // prefix
                return self._replace(dim=dim, outer=outer, inner=size // (outer * self.length))
            prefix *= size
            if not prefix:
                break
        return None

    def stacked(self, whole: Tensor, *, with_zeros: bool = False) -> Tensor:
        """Every rank's part, along a new first dimension."""
        at, missing = self.dim + 1, self.ranks * self.part - self.length
        spread = whole.reshape(self._with(whole.shape, self.outer, self.length, self.inner))
        if missing:
            last = spread.narrow(at, self.length - 1, 1)
            last = last.expand(self._with(whole.shape, self.outer, missing, self.inner))
            spread = torch.cat([spread, torch.zeros_like(last) if with_zeros else last], at)
        parts = spread.unflatten(at, (self.ranks, self.part)).movedim(at, 0)
        return parts.reshape(self.ranks, *self.local_shape(whole.shape))

    def unstacked(self, parts: Tensor) -> Tensor:
        at, local = self.dim + 1, parts.shape[1:]
        spread = parts.reshape(self.ranks, *self._with(local, self.outer, self.part, self.inner))
        joined = spread.movedim(0, at).flatten(at, at + 1)
        if self.length < self.ranks * self.part:
            joined = joined.narrow(at, 0, self.length).contiguous()
        return joined.reshape(self.whole_shape(local))

    def run(self, kind: Kind, tensor: Tensor) -> Tensor:
        return collective(kind, tensor, self.world, self.axis)

    def take(self, whole: Tensor) -> Tensor:
        return self.run("take", self.stacked(whole))

    def join(self, local: Tensor) -> Tensor:
        return self.unstacked(self.run("join", local))

    def start_joining(self, local: Tensor) -> Pending[Tensor]:
        """`join`, of a tensor that needs no gradient."""
        flat, tag = local.contiguous().view(-1), f"gathering positions of {local.ndim} dimensions"
        joined, shape = self.world.all_gather(flat, self.axis, tag), (self.ranks, *local.shape)
        return joined.then(lambda parts: self.unstacked(parts.view(shape)))

    def moved(self, local: Tensor, other: "Split") -> Tensor:
        """This rank's part under a split of another dimension."""
        return self.unstacked(self.run("exchange", other.stacked(local)))
