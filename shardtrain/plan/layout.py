"""Geometry: which elements of a tensor each rank holds.

A layout cuts twice. The tensor and expert axes cut the whole tensor into *slices*, of which a rank
computes with one. The shard axis, or what the expert axis leaves of it, places each slice. A rank
keeps its boxes one after another in one 1-D *local* tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from operator import add, sub
from typing import NamedTuple

from shardtrain.plan.mesh import Axis, MeshCoord

Shape = tuple[int, ...]
Span = tuple[int, int]  # start and length


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: Shape
    sizes: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    @property
    def index(self) -> tuple[slice, ...]:  # type: ignore[override]
        return tuple(slice(at, at + n) for at, n in zip(self.offsets, self.sizes, strict=True))

    def along(self, dim: int, start: int, length: int) -> "Box":
        """The same box, but for one dimension."""
        return Box(_with(self.offsets, dim, start), _with(self.sizes, dim, length))

    def overlap(self, other: "Box") -> "Box | None":
        offsets = tuple(map(max, self.offsets, other.offsets))
        stops = map(min, map(add, *self), map(add, *other))
        sizes = tuple(map(sub, stops, offsets))
        return Box(offsets, sizes) if min(sizes, default=1) > 0 else None


@dataclass(frozen=True, kw_only=True)
class TensorCut:
    """Slice `n` is `spans[n]` along `dim`, joined: one span, or one per fused part."""

    dim: int
    spans: tuple[tuple[Span, ...], ...]
    expert_ranks: int = 1  # each has `tensor_ranks` slices in a row

    @property
    def tensor_ranks(self) -> int:
        return len(self.spans) // self.expert_ranks

    @property
    def axis(self) -> Axis:
        """Along which ranks have the slices, in their order."""
        if self.expert_ranks == 1:
            return "tensor"
        return "expert" if self.tensor_ranks == 1 else "expert_tensor"

    def slice_of(self, at: MeshCoord) -> int:
        return at.shard % self.expert_ranks * self.tensor_ranks + at.tensor % self.tensor_ranks

    def length(self, number: int) -> int:
        return sum(length for _, length in self.spans[number])


@dataclass(frozen=True, kw_only=True)
class Flat:
    """The slice lies at `start` in a flat buffer, of which each shard rank holds `chunk` elements.

    Parameters that share a buffer have the same `buffer` number, which is unique within a plan.
    """

    buffer: int
    start: int
    chunk: int

    def span(self, numel: int, shard_rank: int) -> Span:
        """The run of the slice's elements that a shard rank holds."""
        first = shard_rank * self.chunk - self.start
        start, stop = (min(max(edge, 0), numel) for edge in (first, first + self.chunk))
        return start, stop - start


@dataclass(frozen=True)
class Boxes:
    """`held[t][s]` are the non-empty boxes of tensor rank `t`'s slice on shard rank `s`.

    `held` has a single entry when all slices are placed alike.
    """

    held: tuple[tuple[tuple[Box, ...], ...], ...]


@dataclass(frozen=True)
class Replicated:
    """Every shard rank holds the whole slice."""


Placement = Flat | Boxes | Replicated


class Region(NamedTuple):
    """A box of the whole tensor, and where it lies in the local tensor.

    It is `local[start : start + prod(block)].view(block)[within.index]`.
    """

    box: Box
    start: int
    block: Shape
    within: Box


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a tensor's elements rest. Any rank can work out any other's part from it alone."""

    shape: Shape
    placement: Placement
    cut: TensorCut | None = None
    stages: tuple[int, ...] = (0,)  # each of these holds all of it, in the same way
    chunks: tuple[int, ...] = (0,)  # of those stages, which compute with it

    @property
    def expert_ranks(self) -> int:
        return self.cut.expert_ranks if self.cut else 1

    @property
    def tensor_ranks(self) -> int:
        """1 where tensor peers hold copies."""
        return self.cut.tensor_ranks if self.cut else 1

    @property
    def shard_axis(self) -> Axis:
        """Along which one slice is placed."""
        return "shard" if self.expert_ranks == 1 else "expert_shard"

    def shard_rank(self, at: MeshCoord) -> int:
        """The rank's number along `shard_axis`."""
        return at.shard // self.expert_ranks

    def shard_peer(self, at: MeshCoord, shard_rank: int) -> MeshCoord:
        return at._replace(shard=shard_rank * self.expert_ranks + at.shard % self.expert_ranks)

    def slice_shape(self, at: MeshCoord) -> Shape:
        if self.cut is None:
            return self.shape
        return _with(self.shape, self.cut.dim, self.cut.length(self.cut.slice_of(at)))

    def slice_holders(self) -> list[MeshCoord]:
        """The first rank of each slice, in their order."""
        experts, tensors = range(self.expert_ranks), range(self.tensor_ranks)
        return [MeshCoord(self.stages[0], 0, e, t) for e in experts for t in tensors]

    def boxes(self, at: MeshCoord) -> tuple[Box, ...]:
        """The rank's boxes, in the slice's coordinates and the local tensor's order."""
        if at.pipeline not in self.stages:
            return ()
        shape, placement = self.slice_shape(at), self.placement
        if isinstance(placement, Boxes):
            return placement.held[at.tensor if len(placement.held) > 1 else 0][at.shard]
        numel = prod(shape)
        start, length = (
            placement.span(numel, self.shard_rank(at))
            if isinstance(placement, Flat)
            else (0, numel)
        )
        return tuple(_boxes_of_run(shape, start, start + length))

    def local_numel(self, at: MeshCoord) -> int:
        if isinstance(self.placement, Flat) and at.pipeline in self.stages:
            return self.placement.span(prod(self.slice_shape(at)), self.shard_rank(at))[1]
        return sum(box.numel for box in self.boxes(at))

    def regions(self, at: MeshCoord) -> Iterator[Region]:
        """The rank's boxes in the whole tensor's coordinates."""
        start = 0
        for box in self.boxes(at):
            for whole, within in self._uncut(box, at):
                yield Region(whole, start, box.sizes, within)
            start += box.numel

    def is_first_copy(self, at: MeshCoord) -> bool:
        """True on exactly one of the ranks that hold any given element."""
        # Along every axis that does not cut it, ranks hold copies.
        shard = at.shard % self.expert_ranks if isinstance(self.placement, Replicated) else at.shard
        tensor = at.tensor % self.tensor_ranks
        return at == MeshCoord(pipeline=self.stages[0], shard=shard, tensor=tensor)

    def _uncut(self, box: Box, at: MeshCoord) -> Iterator[tuple[Box, Box]]:
        own = Box.whole(box.sizes)
        if self.cut is None:
            yield box, own
            return
        dim, joined_at = self.cut.dim, 0
        for start, length in self.cut.spans[self.cut.slice_of(at)]:
            low = max(box.offsets[dim], joined_at)
            high = min(box.offsets[dim] + box.sizes[dim], joined_at + length)
            if low < high:
                within = own.along(dim, low - box.offsets[dim], high - low)
                yield box.along(dim, start + low - joined_at, high - low), within
            joined_at += length


def _with(shape: Shape, dim: int, value: int) -> Shape:
    return (*shape[:dim], value, *shape[dim + 1 :])


def _boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cover a run of row-major elements: a partial row, whole rows, and another partial row."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    inner, row = shape[1:], prod(shape[1:])
    while start < stop:
        index, into = divmod(start, row)
        rows = 0 if into else (stop - start) // row
        if rows:
            yield Box((index, *(0,) * len(inner)), (rows, *inner))
            start += rows * row
            continue
        length = min(row - into, stop - start)
        for box in _boxes_of_run(inner, into, into + length):
            yield Box((index, *box.offsets), (1, *box.sizes))
        start += length
