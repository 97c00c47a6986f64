"""Reductions to one number: on the shards, then one small collective. All ranks get one answer."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.tags import LoneRead
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.ops.names import functions
from shardtrain.tensor.ops.shardwise import stays_sharded
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.sharded import Sharded, whole_value

_ROW = 2**12  # elements


class _Reducer(NamedTuple):
    """One reduction, in its two stages."""

    name: str
    of_shard: Callable[[Tensor], Tensor]
    of_ranks: Callable[[Tensor], Tensor]  # along dimension 0
    neutral: float  # what a rank without elements contributes
    on_cards_host: Callable[[Tensor], Tensor] | None = None  # in place of `of_shard`


def _reduce(tensors: Sequence[Sharded], reducer: _Reducer) -> Tensor:
    """One number per tensor, each element counted once however many ranks hold it."""
    shards = [tensor.shard for tensor in tensors]
    world, first = shards[0].world, shards[0].local
    dtype = (
        torch.promote_types(first.dtype, torch.float32)
        if first.is_floating_point()
        else torch.int64
    )

    of_shard = reducer.of_shard
    if first.device != shards[0].device:
        of_shard = reducer.on_cards_host or of_shard

    def partials(at: MeshCoord, locals_: list[Tensor]) -> Tensor:
        neutral = torch.full((), reducer.neutral, dtype=dtype, device=first.device)
        at = at._replace(replicate=0)  # each replica reduces by itself
        return torch.stack(
            [
                of_shard(local.to(dtype)).to(dtype)
                if len(local) and shard.layout.is_first_copy(at)
                else neutral
                for shard, local in zip(shards, locals_, strict=True)
            ]
        ).to(world.device)

    what = shards[0].name if len(shards) == 1 else f"{len(shards)} tensors"
    own = world.each(partials, [shard.local for shard in shards])
    tag = LoneRead(f"taking the {reducer.name} of {what}")
    everyones = world.all_gather(own, "model", tag).wait()
    return reducer.of_ranks(everyones.view(-1, len(shards))).to(shards[0].device)


def _norm(order: float) -> _Reducer:
    def norm(values: Tensor) -> Tensor:
        return cast(Tensor, torch.linalg.vector_norm(values, order, dim=0))

    def by_rows(values: Tensor) -> Tensor:
        """The CPU's kernel adds up in one row, on one core: 1% is lost in 100M elements."""
        rows, rest = values.tensor_split([len(values) // _ROW * _ROW])
        norms = [torch.linalg.vector_norm(rows.view(-1, _ROW), order, dim=1)]
        if len(rest):
            norms.append(norm(rest)[None])
        return of_ranks(torch.cat(norms).double())

    of_ranks = _SUM.of_ranks if order == 0 else norm
    return _Reducer(f"{order:g}-norm", norm, of_ranks, inf if order < 0 else 0, by_rows)


_SUM = _Reducer("sum", torch.sum, lambda values: values.sum(0), 0)
_MAX = _Reducer("maximum", torch.amax, lambda values: values.amax(0), -inf)
_MIN = _Reducer("minimum", torch.amin, lambda values: values.amin(0), inf)
_COUNT = _Reducer("nonzero count", torch.count_nonzero, _SUM.of_ranks, 0)


def _reducible(tensor: object, floating: bool = True) -> bool:
    return (
        isinstance(tensor, Sharded)
        and stays_sharded([tensor])
        and tensor.shard.world.scope == "world"
        and prod(tensor.shard.layout.shape) > 0
        and (tensor.shard.local.is_floating_point() if floating else not tensor.is_complex())
    )


def _register_full(names: str, finish: Callable[[Sharded], Tensor], floating: bool = True) -> None:
    @register(*functions(names))
    def route(func: Function, args: Args, kwargs: Kwargs) -> object:
        over_all = len(args) == 1 and not kwargs
        return finish(args[0]) if over_all and _reducible(args[0], floating) else NotImplemented


def _number(tensor: Sharded, reducer: _Reducer) -> Tensor:
    result = _reduce([tensor], reducer)[0]
    return result.to(tensor.dtype) if tensor.is_floating_point() else result


def _count(tensor: Sharded) -> Tensor:
    return _reduce([cast(Sharded, tensor != 0)], _COUNT)[0]


_register_full("sum", lambda tensor: _number(tensor, _SUM), floating=False)
_register_full(
    "mean", lambda tensor: (_reduce([tensor], _SUM)[0] / tensor.numel()).to(tensor.dtype)
)
_register_full("max amax", lambda tensor: _number(tensor, _MAX))
_register_full("min amin", lambda tensor: _number(tensor, _MIN))
_register_full("count_nonzero", _count, floating=False)
_register_full("any", lambda tensor: _count(tensor) > 0, floating=False)
_register_full("all", lambda tensor: _count(tensor) == tensor.numel(), floating=False)


def _order(args: Args, kwargs: Kwargs) -> float | None:
    """The order of a norm over all elements, or None for any other kind of norm."""
    options = dict(kwargs)
    order = args[1] if len(args) == 2 else options.pop("p", options.pop("ord", 2))
    if len(args) not in (1, 2) or any(
        value is not None and value is not False for value in options.values()
    ):
        return None
    order = 2 if order in ("fro", None) else order
    return float(order) if isinstance(order, int | float) else None


@register(torch.norm, Tensor.norm, torch.linalg.vector_norm)
def _vector_norm(func: Function, args: Args, kwargs: Kwargs) -> object:
    order = _order(args, kwargs)
    if order is None or not _reducible(args[0]):
        return NotImplemented
    return _number(args[0], _norm(order))


@register(torch._foreach_norm)
def _norms(func: Function, args: Args, kwargs: Kwargs) -> object:
    tensors, order = args[0], _order(args, kwargs)
    if order is None:
        return NotImplemented
    if (
        all(map(_reducible, tensors))
        and len({(t.shard.world, t.dtype, t.device, t.shard.on_host) for t in tensors}) == 1
    ):
        return _reduce(tensors, _norm(order)).to(tensors[0].dtype).unbind()
    return tuple(torch.linalg.vector_norm(tensor, order) for tensor in tensors)


@register(*functions("equal allclose"))
def _compare(func: Function, args: Args, kwargs: Kwargs) -> object:
    options = dict(kwargs)
    named = [options.pop(key) for key in ("input", "other") if key in options]
    first, second, *rest = (*args, *named)
    shards = [tensor.shard for tensor in (first, second) if isinstance(tensor, Sharded)]
    if all(shard.is_inside_unit for shard in shards):
        return NotImplemented
    world = shards[0].world
    if len(shards) == 2 and shards[0].matches(shards[1]):
        values = [shard.local_near(shards[0]) for shard in shards]
    else:
        values = [whole_value(t) if isinstance(t, Sharded) else t for t in (first, second)]
    differs = world.each(lambda at, one, other: not func(one, other, *rest, **options), *values)
    return not world.any_rank([differs], LoneRead(f"comparing {shards[0].name}"))[0]


@register(_torch.unscale_and_check)
def _unscale(func: Function, args: Args, kwargs: Kwargs) -> None:
    """For 16-mixed: an overflow in any rank's shard must skip the step on all."""
    gradients, overflowed, inverse_scale = args
    shards = [gradient.shard for gradient in gradients if isinstance(gradient, Sharded)]
    plain = [gradient for gradient in gradients if not isinstance(gradient, Sharded)]
    if on_card := [*plain, *(shard.local for shard in shards if not shard.on_host)]:
        func(on_card, overflowed, inverse_scale)
    if on_host := [shard.local for shard in shards if shard.on_host]:
        func(on_host, so_far := overflowed.cpu(), inverse_scale.cpu())
        overflowed.copy_(so_far)
    for shard in shards:
        shard.changed()
    overflowed.copy_(
        shards[0]
        .world.all_reduce(overflowed.clone(), "world", "looking for an overflow", "max")
        .wait()
    )
