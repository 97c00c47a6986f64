"""Finds where two records differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from shardtrain.dryrun.numerics.recorder import OF_EACH_RANK, Moment, Record
from shardtrain.dryrun.numerics.values import FullTensor, holder
from shardtrain.plan.mesh import Mesh

TOLERANCE = 1e-4
# A tensor that is all rounding noise, such as the gradient of an attention key's bias, is measured
# against this share of its neighbours' size instead of its own.
_FLOOR = 0.01
FullTensors = dict[str, FullTensor]


@dataclass(frozen=True)
class Difference:
    """How far one tensor of the sharded run is from the reference's."""

    moment: Moment
    name: str
    rank: int
    error: float  # relative; infinite for a difference in kind
    coarse: float  # relative to the neighbours' full size too
    detail: str = ""  # for a difference in kind

    @property
    def key(self) -> tuple[Moment, str]:
        return self.moment, self.name


@dataclass
class Comparison:
    """The differences beyond the tolerance, and the largest errors."""

    differences: list[Difference]  # in the order in which the run produced the values
    largest: dict[str, float]  # by what was compared


def compare(sharded: Record, reference: Record, mesh: Mesh) -> Comparison:
    found, largest, before = [], dict[str, float](), FullTensors()
    for moment in {**sharded.moments, **reference.moments}:
        ours, theirs = sharded.moments.get(moment), reference.moments.get(moment)
        if ours is None or theirs is None:
            found.append(_in_kind(moment, "", _only_in(ours)))
            continue
        if moment.what in OF_EACH_RANK:
            measured = list(_of_each_rank(moment, ours, theirs, mesh))
        else:
            start = before if moment.what == "weight" else {}
            measured = list(_of_full_tensors(moment, ours, theirs, start, mesh))
        if moment.what == "weight":
            before = ours
        if moment.what == "gradient":
            measured.reverse()  # as backward meets them
        for one in measured:
            if math.isfinite(one.error):
                largest[moment.what] = max(largest.get(moment.what, 0.0), one.error)
        found += [one for one in measured if one.error > TOLERANCE]
    return Comparison(found, largest)


def _only_in(ours: object) -> str:
    return f"exists only in the {'unsharded' if ours is None else 'sharded'} run"


def _in_kind(moment: Moment, name: str, detail: str, rank: int = 0) -> Difference:
    return Difference(moment, name, rank, math.inf, math.inf, detail)


def _of_each_rank(
    moment: Moment, ours: dict[str, list[Tensor]], theirs: dict[str, list[Tensor]], mesh: Mesh
) -> Iterator[Difference]:
    for name in (name for name in ours if name in theirs):
        for rank, own, other in _pairs(ours[name], theirs[name], mesh):
            if own.shape != other.shape:
                yield _in_kind(moment, name, _shapes(own, other), rank)
            else:
                gap = _norm(_gap(own, other), finite=False)
                scale = max(map(_norm, theirs[name]))
                coarse = _ratio(gap, scale + other.numel() ** 0.5)
                yield Difference(moment, name, rank, _ratio(gap, scale + 1e-3), coarse)


def _pairs(
    ours: list[Tensor], theirs: list[Tensor], mesh: Mesh
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The reference may have data ranks only."""
    for rank, own in enumerate(ours):
        other = rank if len(theirs) == len(ours) else mesh.data_rank(mesh.coord(rank))
        yield rank, own, theirs[other]


def _of_full_tensors(
    moment: Moment, ours: FullTensors, theirs: FullTensors, before: FullTensors, mesh: Mesh
) -> Iterator[Difference]:
    """A weight's error is measured against its last change, which is all that could be wrong."""
    scales = {name: _norm(_change(whole, before.get(name))) for name, whole in theirs.items()}
    spreads = [s / theirs[name].value.numel() ** 0.5 for name, s in scales.items() if s]
    usual = median(spreads) if spreads and moment.what != "buffer" else 0.0
    for name in {**theirs, **ours}:
        own, other = ours.get(name), theirs.get(name)
        if own is None or other is None:
            yield _in_kind(moment, name, _only_in(own))
        elif own.value.shape != other.value.shape:
            yield _in_kind(moment, name, _shapes(own.value, other.value))
        elif own.odd_copy is not None:
            rank, gap = own.odd_copy
            yield _in_kind(moment, name, f"differs between its replicas, by up to {gap:.3g}", rank)
        else:
            gaps = _gap(own.value, other.value)
            neighbours = (usual if moment.what != "buffer" else 1.0) * gaps.numel() ** 0.5
            error = _ratio(_norm(gaps, finite=False), scales[name] + _FLOOR * neighbours)
            coarse = _ratio(_norm(gaps, finite=False), scales[name] + neighbours)
            rank = holder(own.layout, mesh, _worst(gaps)) if error > TOLERANCE else 0
            yield Difference(moment, name, rank, error, coarse)


def _shapes(own: Tensor, other: Tensor) -> str:
    return f"has the shape {list(own.shape)} instead of {list(other.shape)}"


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _change(now: FullTensor, before: FullTensor | None) -> Tensor:
    comparable = before is not None and before.value.shape == now.value.shape
    return _widened(now.value) - _widened(before.value) if before and comparable else now.value


def _gap(own: Tensor, other: Tensor) -> Tensor:
    """Each element's distance beyond the last bit. Infinite where only one of them is a number."""
    last_bit = torch.finfo(other.dtype).eps if other.is_floating_point() else 0.0
    own, other = _widened(own), _widened(other)
    gaps = ((own - other).abs() - last_bit * other.abs()).clamp_min(0)
    gaps = gaps.nan_to_num(math.inf, math.inf)
    return gaps.masked_fill(~own.isfinite() & ~other.isfinite(), 0)


def _norm(tensor: Tensor, finite: bool = True) -> float:
    sizes = _widened(tensor).abs()
    sizes = sizes.nan_to_num(0, 0) if finite else sizes
    return float(torch.linalg.vector_norm(sizes, dtype=torch.float64))


def _ratio(gap: float, scale: float) -> float:
    return 0.0 if gap == 0 else gap / scale if scale else math.inf


def _worst(gaps: Tensor) -> tuple[int, ...]:
    return tuple(map(int, torch.unravel_index(gaps.argmax(), gaps.shape))) if gaps.ndim else ()


def first_differing_output(
    sharded: Record, reference: Record, mesh: Mesh, threshold: float
) -> tuple[list[str], int, float] | None:
    """The modules since the last one that agreed, up to the first that does not; rank; error.

    Between a column and a row split the shapes differ, so nothing there can be compared.
    """
    since: list[str] = []
    outputs = zip(sharded.outputs, reference.outputs, strict=False)
    for (name, shape, ours), (other, other_shape, theirs) in outputs:
        if name != other:
            return None
        since.append(name)
        if shape == other_shape:
            for rank, own, wanted in _pairs(ours, theirs, mesh):
                if own.shape == wanted.shape:
                    error = _ratio(_norm(_gap(own, wanted), finite=False), _norm(wanted))
                    if error > threshold:
                        return since, rank, error
            since = []
    return None
