"""Embedding tables that are never gathered: ids travel to the shards, and rows come back."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.plan.layout import Layout
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.sharded import Sharded


@register(F.embedding, F.embedding_bag)
def _look_up(func: Function, args: Args, kwargs: Kwargs) -> object:
    ids, table = args
    if not isinstance(table, Sharded) or table.shard.plan is None or not table.shard.plan.lookup:
        return NotImplemented
    if table.has_hooks or kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq"):
        return NotImplemented  # these need the whole table
    padding = kwargs.get("padding_idx")
    padded = None if padding is None else ids == padding % len(table)
    rows = _Fetch.apply(table, ids.reshape(-1).long())
    if func is F.embedding:
        rows = rows.view(*ids.shape, table.shape[1])
        return rows if padded is None else torch.where(padded.unsqueeze(-1), rows.detach(), rows)
    # Torch does the pooling, on a table of one row per id and a last one for padding.
    places = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view(ids.shape)
    if padded is not None:
        places = places.masked_fill(padded, ids.numel())
    options = {**kwargs, "sparse": False, "padding_idx": None if padded is None else ids.numel()}
    return func(places, F.pad(rows, (0, 0, 0, 1)), **options)


class _Fetch(torch.autograd.Function):
    """Forward: rows from their owners. Backward: their gradients back to the owners."""

    @staticmethod
    def forward(ctx: Any, table: Sharded, ids: Tensor) -> Tensor:
        shard = table.shard
        world, tag = shard.world, f"looking up rows of {shard.name}"
        wanted, order, counts = world.each(
            _requests, shard.layout, world.mesh.size("shard"), shard.name, ids
        )
        ones = [1] * world.mesh.size("shard")
        sent = world.each(_as_list, counts)
        received = world.each(_as_list, world.all_to_all(counts, "shard", tag, ones, ones).wait())
        asked = world.all_to_all(wanted, "shard", tag, sent, received).wait()
        asked = world.each(lambda at, asked: asked - _first_row(shard.layout, at), asked)
        width = shard.layout.shape[1]
        places = shard.near(asked)
        rows = world.each(lambda at, local, own: local.view(-1, width)[own], shard.local, places)
        if shard.host is not None and shard.on_host:
            rows = shard.host.to_card(rows)
        rows = world.all_to_all(rows, "shard", tag, received, sent).wait()
        ctx.table, ctx.route = table, (order, asked, sent, received)
        return cast(Tensor, world.each(lambda at, rows, order: rows[order], rows, order))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        shard, (order, asked, sent, received) = ctx.table.shard, ctx.route
        if not _torch.accumulates_everywhere():
            raise ShardingError(
                f"{shard.name} is a lookup table, whose gradient only a plain backward() computes."
                " Remove `lookup` from its rule to use torch.autograd.grad on it."
            )
        world, tag = shard.world, f"returning the gradients of {shard.name}"
        with torch.no_grad():
            rows = world.each(
                lambda at, sent, *rest: _add_rows(sum(sent), *rest), sent, order, gradient
            )
            rows = world.all_to_all(rows, "shard", tag, sent, received).wait()
            asked, rows = _from_all_replicas(world, asked, rows, tag)
            rows = world.broadcast(rows, "tensor", tag).wait()  # keeps peers equal to the bit
            width, ranks = shard.layout.shape[1], world.mesh.size("gradient")

            def averaged(at: MeshCoord, local: Tensor, asked: Tensor, rows: Tensor) -> Tensor:
                return _add_rows(len(local) // width, asked, rows.view(-1, width) / ranks).view(-1)

            asked, rows = shard.near(asked), shard.near(rows)
            shard.owner.add_gradient(ctx.table, world.each(averaged, shard.local, asked, rows))
        return None, None


def _first_row(layout: Layout, at: MeshCoord) -> int:
    return next((box.offsets[0] for box in layout.boxes(at)), 0)


def _requests(
    at: MeshCoord, layout: Layout, shard_ranks: int, name: str, ids: Tensor
) -> tuple[Tensor, ...]:
    """Each distinct id once, sorted by owner; each id's place among them; the count per owner."""
    distinct, places = ids.unique(return_inverse=True)
    if len(distinct) and (distinct[0] < 0 or distinct[-1] >= layout.shape[0]):
        wrong = distinct[0] if distinct[0] < 0 else distinct[-1]
        raise IndexError(f"{name} has {layout.shape[0]} rows, but id {int(wrong)} was looked up.")
    holders = [at._replace(shard=shard) for shard in range(shard_ranks)]
    starts = sorted((_first_row(layout, at), at.shard) for at in holders if layout.boxes(at))
    edges, shards = torch.tensor(starts, device=ids.device).T.contiguous()
    owners = shards[torch.bucketize(distinct, edges, right=True) - 1]
    by_owner = owners.argsort(stable=True)
    return distinct[by_owner], by_owner.argsort()[places], owners.bincount(minlength=shard_ranks)


def _as_list(at: MeshCoord, counts: Tensor) -> list[int]:
    return counts.tolist()


def _add_rows(count: int, places: Tensor, rows: Tensor) -> Tensor:
    """Each device's own way of adding in a fixed order, so that replicas get the same bits."""
    total = rows.new_zeros(count, rows.shape[1])
    return (
        total.index_put_((places,), rows, True)
        if rows.is_cuda
        else total.index_add_(0, places, rows)
    )


def _from_all_replicas(
    world: World, asked: Tensor, rows: Tensor, tag: str
) -> tuple[Tensor, Tensor]:
    """Replicas exchange the rows that they touched, not the table."""
    width = rows.shape[1]
    count = world.each(lambda at, asked: asked.new_tensor([len(asked)]), asked)
    counts = world.each(_as_list, world.all_gather(count, "replicate", tag).wait())
    sizes = world.each(lambda at, counts: [count * width for count in counts], counts)
    flat = world.each(lambda at, rows: rows.view(-1), rows)
    return (
        world.all_gather(asked, "replicate", tag, counts).wait(),
        world.all_gather(flat, "replicate", tag, sizes).wait(),
    )
