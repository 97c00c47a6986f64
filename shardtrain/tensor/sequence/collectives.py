"""Collectives between ranks that compute one batch. Each is the gradient of its twin, to any order.

Parts have one shape, and are stacked along a first dimension. Weights' gradients are averaged over
the context axis, so there the gradient of whatever differs by rank is carried times the ranks.
"""

from typing import Any, Literal, cast

import torch
from torch import Tensor

from shardtrain.comm.world import World
from shardtrain.plan.mesh import Axis
from shardtrain.tensor.kept import kept

Kind = Literal["take", "join", "share", "sum", "gather", "scatter", "exchange"]
# With whether its argument is the same on all ranks, and whether its result is.
_TWINS: dict[Kind, tuple[Kind, bool, bool]] = {
    "take": ("join", True, False),  # this rank's part
    "join": ("take", False, True),  # all parts, for work that every rank repeats
    "share": ("sum", True, False),  # the identity, for work that ranks divide
    "sum": ("share", False, True),
    "gather": ("scatter", False, False),  # all parts, for work that ranks divide
    "scatter": ("gather", False, False),  # the sum of this rank's parts
    "exchange": ("exchange", False, False),  # every rank's part for this one
}


def collective(kind: Kind, tensor: Tensor, world: World, axis: Axis, factor: float = 1.0) -> Tensor:
    if torch.is_grad_enabled() and tensor.requires_grad:
        return cast(Tensor, _Collective.apply(tensor, kind, world, axis, factor))
    return tensor if (kind, factor) == ("share", 1) else _run(tensor, kind, world, axis, factor)


class _Collective(torch.autograd.Function):
    """Forward: one kind. Backward: its twin."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, kind: Kind, world: World, axis: Axis, factor: float
    ) -> Tensor:
        twin, from_common, to_common = _TWINS[kind]
        ctx.twin = (
            twin,
            world,
            axis,
            factor * gradient_scale(world, axis) ** (to_common - from_common),
        )
        return _run(tensor, kind, world, axis, factor)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        twin, *how = ctx.twin
        return collective(twin, gradient, *how), None, None, None, None


def gradient_scale(world: World, axis: Axis) -> int:
    return world.mesh.size(axis) if axis == "context" else 1


def _run(tensor: Tensor, kind: Kind, world: World, axis: Axis, factor: float) -> Tensor:
    ranks, tag = world.mesh.size(axis), f"exchanging positions ({kind} of {tensor.ndim} dimensions)"
    if kind == "share":
        return tensor.view_as(tensor) if factor == 1 else tensor * factor
    if kind == "take":
        own = world.each(lambda at, parts: parts[world.mesh.index(at, axis)].clone(), tensor)
        return cast(Tensor, own if factor == 1 else own * factor)
    if factor != 1:
        tensor = tensor * factor
    if kind in ("join", "gather"):
        joined = world.all_gather(tensor.contiguous().view(-1), axis, tag).wait()
        return _unviewed(joined, (ranks, *tensor.shape))
    if kind == "sum":
        own_copy = tensor.clone(memory_format=torch.contiguous_format)
        return world.all_reduce(own_copy, axis, tag).wait()
    if kind == "exchange":
        ones = [1] * ranks
        return kept(lambda: world.all_to_all(tensor.contiguous(), axis, tag, ones, ones).wait())
    own = kept(lambda: world.reduce_scatter(tensor.contiguous().view(-1), axis, tag).wait())
    return _unviewed(own, tensor.shape[1:])


def _unviewed(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Autograd forbids writes to a view that a Function returns."""
    return flat.view(shape).detach()
