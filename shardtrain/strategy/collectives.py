"""Lightning's collectives, over the data ranks: tensor peers saw the same samples."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from shardtrain.comm.tags import Synced
from shardtrain.comm.world import Op, World
from shardtrain.errors import ShardingError
from shardtrain.tensor.sharded import Sharded

_OPS: dict[str, Op] = {"mean": "sum", "avg": "sum", "sum": "sum", "max": "max", "min": "min"}


def reduce_over_data(tensor: Tensor, world: World, how: Any) -> Tensor:
    """In place, as in DDP."""
    name = how.lower() if isinstance(how, str) else "sum" if how is None else None
    name = name or next(
        (key for key in ("avg", "sum", "max", "min") if how == getattr(ReduceOp, key.upper())),
        str(how),
    )
    if name not in _OPS:
        raise ShardingError(f"Cannot reduce by {name!r}. Use one of: {', '.join(_OPS)}.")
    value = tensor.detach()[...].to(world.device, copy=True, memory_format=torch.contiguous_format)
    tag = Synced(f"reducing a value ({name}, {value.dtype}, {list(value.shape)}), as in self.log")
    value = world.all_reduce(value, "data", tag, _OPS[name]).wait()
    if name in ("mean", "avg"):
        value = value / world.mesh.size("data")
    with torch.no_grad():
        return tensor.copy_(value)


def gather_over_data(tensor: Tensor, world: World, sync_grads: bool) -> Tensor:
    if isinstance(tensor, Sharded):
        tensor = tensor[...]
    return cast(Tensor, _AllGather.apply(tensor if sync_grads else tensor.detach(), world))


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        ctx.world, ctx.device = world, tensor.device
        ctx.tag = Synced(f"self.all_gather of {tensor.dtype} {list(tensor.shape)}")
        flat = tensor.to(world.device, copy=True, memory_format=torch.contiguous_format).view(-1)
        joined = world.all_gather(flat, "data", ctx.tag).wait()
        return joined.view(world.mesh.size("data"), *tensor.shape).to(tensor.device, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        flat = gradient.to(ctx.world.device, copy=True, memory_format=torch.contiguous_format).view(
            -1
        )
        part = ctx.world.reduce_scatter(flat, "data", f"the backward of {ctx.tag}").wait()
        return part.view(gradient.shape[1:]).to(ctx.device), None
