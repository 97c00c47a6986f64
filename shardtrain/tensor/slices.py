"""Collectives between the holders of slices. Each is the gradient of its twin, to any order."""

from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from shardtrain.comm.tags import Routing
from shardtrain.comm.world import World, concatenated
from shardtrain.plan.layout import TensorCut
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.kept import kept


def join_slices(tensor: Tensor, world: World, cut: TensorCut, dim: int, name: str) -> Tensor:
    """The whole tensor, from each tensor rank's slice along `dim`."""
    return cast(Tensor, _GatherFromTP.apply(tensor, world, cut, dim, name))


def take_slice(tensor: Tensor, world: World, cut: TensorCut, dim: int, name: str) -> Tensor:
    """This tensor rank's slice of a tensor that its peers have too."""
    return cast(Tensor, _ScatterToTP.apply(tensor, world, cut, dim, name, False))


def slice_of_gradient(whole: Tensor, world: World, cut: TensorCut, dim: int, name: str) -> Tensor:
    """Expert ranks have different batches, so an expert's gradient is their sum."""
    return cast(Tensor, _ScatterToTP.apply(whole, world, cut, dim, name, cut.expert_ranks > 1))


def reduce_from_tp(tensor: Tensor, world: World, name: str) -> Tensor:
    """The sum of the tensor ranks' partial results."""
    return cast(Tensor, _ReduceFromTP.apply(tensor, world, name))


def copy_to_tp(tensor: Tensor, world: World, name: str) -> Tensor:
    """A tensor that each peer uses for its own part of the work, so its gradient is their sum."""
    return cast(Tensor, _CopyToTP.apply(tensor, world, name)) if tensor.requires_grad else tensor


def _per_index(tensor: Tensor, dim: int) -> int:
    return prod(size for n, size in enumerate(tensor.shape) if n != dim % tensor.ndim)


class _GatherFromTP(torch.autograd.Function):
    """Forward: all-gather. Backward: this rank's slice."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, world: World, cut: TensorCut, dim: int, name: str
    ) -> Tensor:
        ctx.how = world, cut, dim, name
        lengths = [cut.length(rank) for rank in range(len(cut.spans))]

        def sizes(at: MeshCoord, own: Tensor) -> list[int] | None:
            return (
                [_per_index(own, dim) * length for length in lengths]
                if len(set(lengths)) > 1
                else None
            )

        def arrange(at: MeshCoord, own: Tensor, joined: Tensor) -> Tensor:
            shape, read = list(own.shape), 0
            shape[dim] = sum(lengths)
            whole = own.new_empty(shape)
            for length, spans in zip(lengths, cut.spans, strict=True):
                shape[dim], numel = length, _per_index(own, dim) * length
                parts = (
                    joined[read : read + numel].view(shape).split([size for _, size in spans], dim)
                )
                for (start, size), part in zip(spans, parts, strict=True):
                    whole.narrow(dim, start, size).copy_(part)
                read += numel
            return whole

        flat = world.each(lambda at, own: own.contiguous().view(-1), tensor)
        tag = f"joining the slices of {name}"
        joined = world.all_gather(flat, cut.axis, tag, world.each(sizes, tensor)).wait()
        return cast(Tensor, world.each(arrange, tensor, joined))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return slice_of_gradient(gradient, *ctx.how), None, None, None, None


class _ScatterToTP(torch.autograd.Function):
    """Forward: this rank's slice. Backward: all-gather."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, world: World, cut: TensorCut, dim: int, name: str, sums: bool
    ) -> Tensor:
        ctx.how = world, cut, dim, name
        if sums:
            own = tensor.clone(memory_format=torch.contiguous_format)
            tensor = world.all_reduce(
                own, "expert", Routing(f"summing the gradient of {name}")
            ).wait()

        def take(at: MeshCoord, whole: Tensor) -> Tensor:
            spans = cut.spans[cut.slice_of(at)]
            return concatenated([whole.narrow(dim, *span) for span in spans], dim)

        return cast(Tensor, world.each(take, tensor))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return join_slices(gradient, *ctx.how), None, None, None, None, None


class _ReduceFromTP(torch.autograd.Function):
    """Forward: all-reduce. Backward: the identity."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World, name: str) -> Tensor:
        ctx.how = world, name

        def summed() -> Tensor:
            total = tensor.clone(memory_format=torch.contiguous_format)
            return world.all_reduce(total, "tensor", f"summing {name}").wait()

        return kept(summed)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return copy_to_tp(gradient, *ctx.how), None, None


class _CopyToTP(torch.autograd.Function):
    """Forward: the identity. Backward: all-reduce."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World, name: str) -> Tensor:
        ctx.how = world, f"the gradient of {name}"
        return tensor.view_as(tensor)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return reduce_from_tp(gradient, *ctx.how), None, None
