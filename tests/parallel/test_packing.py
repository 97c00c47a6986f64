"""Packings of random layouts, against an owner for each element that is worked out here."""

import random
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import pytest
import torch

from shardtrain.comm.pool import BufferPool
from shardtrain.parallel.data.packing import BoxPacking, FlatPacking, Packing, ReplicatedPacking
from shardtrain.plan.layout import Box, Boxes, Flat, Layout, Replicated, TensorCut
from shardtrain.plan.mesh import MeshCoord

SEEDS = range(100)
TENSOR_RANKS = 2
POOL = BufferPool(torch.device("cpu"), recycles=True)


class Weight(NamedTuple):
    layout: Layout
    shapes: list  # of each tensor rank's slice
    held: list  # [tensor rank][shard rank]: positions in the flattened slice, in the rank's order


class Case(NamedTuple):
    """One tensor rank's view of several weights. No element is zero, and no two are equal."""

    packing: Packing
    coords: list
    slices: list
    held: list
    rng: random.Random

    def locals_of(self, at, slices):
        return [s.flatten()[held[at.shard]] for s, held in zip(slices, self.held, strict=True)]

    def gathered(self):
        flats = [self.packing.flatten(at, self.locals_of(at, self.slices)) for at in self.coords]
        return flats[0] if isinstance(self.packing, ReplicatedPacking) else torch.cat(flats)

    def scattered(self, joined):
        if isinstance(self.packing, ReplicatedPacking):
            return [joined] * len(self.coords)
        first = self.coords[0]
        lengths = self.packing.lengths(first) or [self.packing.length(first)] * len(self.coords)
        return joined.split(lengths)


def random_slices(rng):
    """Scalars and empty tensors too. A cut is uneven more often than not."""
    shape = tuple(rng.choice([0, 1, 2, 3, 3, 5, 5, 7]) for _ in range(rng.randint(0, 3)))
    if not shape or rng.random() < 0.5:
        return shape, None, [shape] * TENSOR_RANKS
    dim = rng.randrange(len(shape))
    edge = rng.randint(0, shape[dim])
    spans = [(0, edge), (edge, shape[dim] - edge)]
    shapes = [(*shape[:dim], length, *shape[dim + 1 :]) for _, length in spans]
    return shape, TensorCut(dim=dim, spans=tuple((span,) for span in spans)), shapes


def flat_weights(rng, ranks, count):
    drawn, starts, end = [random_slices(rng) for _ in range(count)], [], 0
    for _, _, shapes in drawn:
        starts.append(end + rng.randint(0, 7))
        end = starts[-1] + max(map(prod, shapes))
    chunk = end // ranks + rng.choice([1, 1, 8, 40])  # which may leave the last ranks nothing
    for start, (shape, cut, shapes) in zip(starts, drawn, strict=True):
        held = [
            [[i for i in range(prod(own)) if (start + i) // chunk == rank] for rank in range(ranks)]
            for own in shapes
        ]
        placement = Flat(buffer=0, start=start, chunk=chunk)
        yield Weight(Layout(shape=shape, placement=placement, cut=cut), shapes, held)


def replicated_weights(rng, ranks, count):
    for shape, cut, shapes in (random_slices(rng) for _ in range(count)):
        held = [[list(range(prod(own)))] * ranks for own in shapes]
        yield Weight(Layout(shape=shape, placement=Replicated(), cut=cut), shapes, held)


def boxed_weights(rng, ranks, count):
    for shape, cut, shapes in (random_slices(rng) for _ in range(count)):
        boxes, held = zip(*(deal_a_grid(rng, own, ranks) for own in shapes), strict=True)
        yield Weight(Layout(shape=shape, placement=Boxes(boxes), cut=cut), shapes, held)


def deal_a_grid(rng, shape, ranks):
    positions = torch.arange(prod(shape)).view(shape)
    edges = [sorted({0, size, rng.randint(0, size), rng.randint(0, size)}) for size in shape]
    cells = list(product(*map(pairwise, edges)))
    rng.shuffle(cells)
    boxes, held = [[] for _ in range(ranks)], [[] for _ in range(ranks)]
    for cell in cells:
        rank = rng.randrange(ranks)
        boxes[rank].append(Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)))
        held[rank] += positions[tuple(slice(*span) for span in cell)].flatten().tolist()
    return tuple(map(tuple, boxes)), held


def mixed_weights(rng, ranks, count):
    yield from boxed_weights(rng, ranks, count)
    yield from flat_weights(rng, ranks, 2)


KINDS = {
    "flat": (FlatPacking, flat_weights),
    "replicated": (ReplicatedPacking, replicated_weights),
    "boxes": (BoxPacking, boxed_weights),
    "boxes beside runs": (BoxPacking, mixed_weights),
}


@pytest.fixture(params=KINDS, scope="module")
def cases(request):
    kind, make_weights = KINDS[request.param]
    found = []
    for rng in map(random.Random, SEEDS):
        ranks = rng.randint(1, 5)
        weights = list(make_weights(rng, ranks, rng.randint(1, 4)))
        packing = kind([weight.layout for weight in weights], ranks)  # simulated ranks share one
        for tensor in range(TENSOR_RANKS):
            slices = [
                torch.arange(1.0, prod(w.shapes[tensor]) + 1).view(w.shapes[tensor]) + 1000 * number
                for number, w in enumerate(weights)
            ]
            coords = [MeshCoord(shard=shard, tensor=tensor) for shard in range(ranks)]
            found.append(Case(packing, coords, slices, [w.held[tensor] for w in weights], rng))
    return found


@pytest.fixture
def dirty_memory():
    """`torch.empty` gives NaN, so that what is never written cannot pass for zero."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(before)


def assert_equal(found, expected):
    assert [(t.shape, t.tolist()) for t in found] == [(t.shape, t.tolist()) for t in expected]


def test_the_cases_include_the_awkward_ones(cases):
    slices = [one for case in cases for one in case.slices]
    assert any(not one.ndim for one in slices) and any(not one.numel() for one in slices)
    if not isinstance(cases[0].packing, ReplicatedPacking):
        sizes = [[sum(map(len, own)) for own in zip(*case.held, strict=True)] for case in cases]
        assert any(0 in by_rank and len(set(by_rank)) > 2 for by_rank in sizes)


def test_a_gather_gives_every_rank_the_whole_slices(cases, dirty_memory):
    for case in cases:
        # As in a buffer that is used again, the joined tensor need not start its storage.
        joined = torch.cat([torch.zeros(3), case.gathered()])[3:]
        for at in case.coords:
            assert_equal(case.packing.unpack(at, joined), case.slices)


def test_a_scatter_gives_each_rank_its_own_elements_and_zeros_for_none(cases, dirty_memory):
    for case, share_of_none in product(cases, [0, 0.5, 1]):
        given = [None if case.rng.random() < share_of_none else one for one in case.slices]
        meant = [one * (g is not None) for one, g in zip(case.slices, given, strict=True)]
        joined = case.packing.pack(case.coords[-1], given, torch.float64, POOL)
        assert joined.dtype == torch.float64
        assert joined.count_nonzero() == sum(one.count_nonzero() for one in meant)  # padding
        for at, flat in zip(case.coords, case.scattered(joined), strict=True):
            assert len(flat) == case.packing.length(at)
            assert_equal(case.packing.local_views(at, flat), case.locals_of(at, meant))


def test_packing_undoes_unpacking_whatever_the_gradients_strides(cases, dirty_memory):
    for case in cases:
        at, joined = case.coords[0], case.gathered()
        slices = case.packing.unpack(at, joined)
        strided = [torch.stack([one, -one], -1)[..., 0] for one in slices]
        assert torch.equal(case.packing.pack(at, strided, joined.dtype, POOL), joined)


def test_a_write_to_one_slice_is_counted_for_it_alone(cases):
    for case in cases:
        first, *others = case.packing.unpack(case.coords[0], case.gathered())
        versions = [other._version for other in others]
        first.zero_()
        assert [other._version for other in others] == versions
        assert_equal(others, case.slices[1:])
