"""How several tensors' elements are arranged for one collective. Plain tensors of one rank only.

A rank's *flat* tensor holds its local tensors. The *joined* tensor is all shard ranks' flat tensors
in a row: what an all-gather returns and a reduce-scatter takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from functools import cache
from itertools import accumulate
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from shardtrain.comm.pool import BufferPool
from shardtrain.plan.layout import Flat, Layout, Shape, Span
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.pages import map_pages

_ALIGNMENT = 8  # elements; GPU kernels want weights on 16-byte boundaries
Gradients = Sequence[Tensor | None]


class _Place(NamedTuple):
    """Of one slice in the joined tensor."""

    start: int
    numel: int
    shape: Shape
    strides: Shape


class Packing(ABC):
    """One arrangement. It holds no tensors."""

    def __init__(self, layouts: Sequence[Layout], shard_ranks: int) -> None:
        self.layouts = layouts
        self.shard_ranks = shard_ranks
        self.spans = cache(self._spans)

    @abstractmethod
    def _spans(self, at: MeshCoord) -> list[Span]:
        """Where each local tensor lies in the flat one."""

    def length(self, at: MeshCoord) -> int:
        return sum(self.spans(at)[-1])

    def lengths(self, at: MeshCoord) -> list[int] | None:
        """Every shard rank's flat length, unless they are all the same."""
        return None

    def local_views(self, at: MeshCoord, flat: Tensor) -> list[Tensor]:
        return [flat.narrow(0, start, length) for start, length in self.spans(at)]

    def flatten(self, at: MeshCoord, locals_: Sequence[Tensor]) -> Tensor:
        flat, filled = locals_[0].new_empty(self.length(at)), 0
        map_pages(flat)
        for (start, length), local in zip(self.spans(at), locals_, strict=True):
            if length:
                flat[filled:start].zero_()
                flat[start : (filled := start + length)].copy_(local)
        flat[filled:].zero_()
        return flat

    @abstractmethod
    def unpack(self, at: MeshCoord, joined: Tensor) -> list[Tensor]:
        """The tensor rank's slices. None is a view to autograd, so each counts its own writes."""

    @abstractmethod
    def pack(
        self, at: MeshCoord, slices: Gradients, dtype: torch.dtype, pool: BufferPool
    ) -> Tensor:
        """The inverse of `unpack`, with zeros for None."""


class InARow(Packing):
    """The joined tensor is the slices one after another, so nothing is copied after a gather."""

    def __init__(self, layouts: Sequence[Layout], shard_ranks: int) -> None:
        super().__init__(layouts, shard_ranks)
        self.places = cache(self._places)

    @abstractmethod
    def _starts(self, at: MeshCoord) -> list[int]: ...

    @abstractmethod
    def _joined_length(self, at: MeshCoord) -> int: ...

    def _places(self, at: MeshCoord) -> list[_Place]:
        shapes = [layout.slice_shape(at) for layout in self.layouts]
        return [
            _Place(
                start,
                prod(shape),
                shape,
                tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))),
            )
            for start, shape in zip(self._starts(at), shapes, strict=True)
        ]

    def unpack(self, at: MeshCoord, joined: Tensor) -> list[Tensor]:
        offset = joined.storage_offset()
        return [
            joined.as_strided(shape, strides, offset + start).data
            for start, _, shape, strides in self.places(at)
        ]

    def pack(
        self, at: MeshCoord, slices: Gradients, dtype: torch.dtype, pool: BufferPool
    ) -> Tensor:
        return self.fill(at, self.empty(at, dtype, pool), slices, ())

    def empty(self, at: MeshCoord, dtype: torch.dtype, pool: BufferPool) -> Tensor:
        return pool.empty(self._joined_length(at), dtype)

    def view(self, at: MeshCoord, joined: Tensor, index: int) -> Tensor:
        start, _, shape, strides = self.places(at)[index]
        return joined.as_strided(shape, strides, start)

    def fill(
        self, at: MeshCoord, joined: Tensor, slices: Gradients, in_place: Container[int]
    ) -> Tensor:
        """`pack`, into a tensor from `empty`, in which some of the slices lie already."""
        targets, sources, filled = [], [], 0
        for index, (start, numel, shape, strides) in enumerate(self.places(at)):
            if (tensor := slices[index]) is not None and numel:
                if start > filled:
                    joined[filled:start].zero_()
                if index not in in_place:
                    targets.append(joined.as_strided(shape, strides, start))
                    sources.append(tensor)
                filled = start + numel
        if filled < joined.shape[0]:
            joined[filled:].zero_()
        if targets:
            torch._foreach_copy_(targets, sources)
        return joined


class FlatPacking(InARow):
    """For layouts that share one `Flat` buffer, in its order."""

    def __init__(self, layouts: Sequence[Layout], shard_ranks: int) -> None:
        super().__init__(layouts, shard_ranks)
        self._placements = [cast(Flat, layout.placement) for layout in layouts]

    def _starts(self, at: MeshCoord) -> list[int]:
        return [placement.start for placement in self._placements]

    def length(self, at: MeshCoord) -> int:
        return self._placements[0].chunk

    def _joined_length(self, at: MeshCoord) -> int:
        return self.length(at) * self.shard_ranks

    def _spans(self, at: MeshCoord) -> list[Span]:
        spans, rank = [], self.layouts[0].shard_rank(at)
        for placement, (start, numel, *_) in zip(self._placements, self.places(at), strict=True):
            first, length = placement.span(numel, rank)
            spans.append((start + first - rank * placement.chunk if length else 0, length))
        return spans


class ReplicatedPacking(InARow):
    """Every rank has it all: the flat tensor is the joined one."""

    def _starts(self, at: MeshCoord) -> list[int]:
        numels = [layout.local_numel(at) for layout in self.layouts[:-1]]
        return list(accumulate((numel + -numel % _ALIGNMENT for numel in numels), initial=0))

    def _joined_length(self, at: MeshCoord) -> int:
        return self.length(at)

    def _spans(self, at: MeshCoord) -> list[Span]:
        return [(start, numel) for start, numel, *_ in self.places(at)]


class BoxPacking(Packing):
    """Any layouts at all, for the price of one copy on each side of the collective."""

    def __init__(self, layouts: Sequence[Layout], shard_ranks: int) -> None:
        super().__init__(layouts, shard_ranks)
        self._parts = cache(lambda at: list(self._find_parts(at)))

    def _spans(self, at: MeshCoord) -> list[Span]:
        numels = [layout.local_numel(at) for layout in self.layouts]
        return list(zip(accumulate(numels, initial=0), numels, strict=False))

    def lengths(self, at: MeshCoord) -> list[int] | None:
        lengths = [self.length(self.layouts[0].shard_peer(at, n)) for n in range(self.shard_ranks)]
        return lengths if len(set(lengths)) > 1 else None

    def _find_parts(self, own: MeshCoord) -> Iterator[tuple[int, tuple[slice, ...], int, Shape]]:
        start = 0
        for shard in range(self.shard_ranks):
            for number, layout in enumerate(self.layouts):
                at = layout.shard_peer(own, shard)._replace(pipeline=layout.stages[0])
                for box in layout.boxes(at):
                    yield number, box.index, start, box.sizes
                    start += box.numel

    def unpack(self, at: MeshCoord, joined: Tensor) -> list[Tensor]:
        slices = [joined.new_empty(layout.slice_shape(at)) for layout in self.layouts]
        for number, index, start, sizes in self._parts(at):
            slices[number][index].copy_(joined.narrow(0, start, prod(sizes)).view(sizes))
        return slices

    def pack(
        self, at: MeshCoord, slices: Gradients, dtype: torch.dtype, pool: BufferPool
    ) -> Tensor:
        numel = sum(prod(layout.slice_shape(at)) for layout in self.layouts)
        joined = pool.empty(numel, dtype)
        for number, index, start, sizes in self._parts(at):
            part, tensor = joined.narrow(0, start, prod(sizes)).view(sizes), slices[number]
            if tensor is None:
                part.zero_()
            else:
                part.copy_(tensor[index])
        return joined
