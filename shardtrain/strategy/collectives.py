"""Lightning's collectives, over the ranks whose metrics differ: a tensor group counts once."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from shardtrain.comm.tags import Synced
from shardtrain.comm.world import Op, World
from shardtrain.errors import ShardingError
from shardtrain.tensor.sharded import Sharded

How = ReduceOp | str | None
_OPS: dict[str, Op] = {"mean": "sum", "avg": "sum", "sum": "sum", "max": "max", "min": "min"}


def reduce_metric(tensor: Tensor, world: World, how: How) -> Tensor:
    """In place, as in DDP."""
    name = how.lower() if isinstance(how, str) else "sum" if how is None else None
    name = name or next(
        (key for key in ("avg", "sum", "max", "min") if how == getattr(ReduceOp, key.upper())),
        str(how),
    )
    if name not in _OPS:
        raise ShardingError(f"Cannot reduce by {name!r}. Use one of: {', '.join(_OPS)}.")
    value = _copy_for(world, tensor.detach()[...])
    tag = Synced(f"reducing a value ({name}, {value.dtype}, {list(value.shape)}), as in self.log")
    value = world.all_reduce(value, "metric", tag, _OPS[name]).wait()
    if name in ("mean", "avg"):
        value = value / world.mesh.size("metric")
    with torch.no_grad():
        return tensor.copy_(value)


def gather_metric(tensor: Tensor, world: World, sync_grads: bool) -> Tensor:
    if isinstance(tensor, Sharded):
        tensor = tensor[...]
    return cast(Tensor, _AllGather.apply(tensor if sync_grads else tensor.detach(), world))


def _copy_for(world: World, tensor: Tensor) -> Tensor:
    return tensor.to(world.device, copy=True, memory_format=torch.contiguous_format)


class _AllGather(torch.autograd.Function):
    """Forward: every rank's tensor, stacked. Backward: the sum of their gradients of this one's."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        ctx.world, ctx.device = world, tensor.device
        ctx.tag = Synced(f"self.all_gather of {tensor.dtype} {list(tensor.shape)}")
        flat = _copy_for(world, tensor).view(-1)
        joined = world.all_gather(flat, "metric", ctx.tag).wait()
        return joined.view(world.mesh.size("metric"), *tensor.shape).to(tensor.device, copy=True)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        flat = _copy_for(ctx.world, gradient).view(-1)
        part = ctx.world.reduce_scatter(flat, "metric", f"the backward of {ctx.tag}").wait()
        return part.view(gradient.shape[1:]).to(ctx.device), None
