"""Attention under context parallelism: ranks trade their positions for a share of the heads."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardtrain.comm.world import World
from shardtrain.parallel.context.masks import LazyMask
from shardtrain.patching import patched
from shardtrain.tensor.activation import plain
from shardtrain.tensor.sequence.rules import aligned, rule
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.sequence.split import Split
from shardtrain.tensor.shard import Args, Function, Kwargs

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HEADS, _POSITIONS, _NDIM = 1, 2, 4
_MOST_MASK_ELEMENTS = 2**27  # at a time, for each sample
_FEWEST_PIECES = 4


@rule(F.scaled_dot_product_attention)
def _attention(lead: SequenceShard, func: Function, args: Args, kwargs: Kwargs) -> Any:
    options = dict(zip(_NAMES, args, strict=False), **kwargs)
    query, key, value, mask = (options.pop(name, None) for name in _NAMES[:4])
    if lead is not query or lead.state.split.axis != "context":
        return NotImplemented
    split, has_groups = lead.state.split, options.get("enable_gqa", False)
    if any(tensor.ndim != _NDIM for tensor in (query, key, value)):
        return NotImplemented
    attend: Function = partial(_attend, split.world, options)
    if split.dim == 0:  # samples, as in a model that has them second
        given = [
            t if t is None else plain(aligned(t, split, _NDIM)) for t in (query, key, value, mask)
        ]
        return SequenceShard.of(attend(*given), split)
    heads, groups = query.shape[_HEADS], key.shape[_HEADS]
    is_usual = groups == value.shape[_HEADS] and (
        groups == heads or (has_groups and heads % groups == 0)
    )
    if split.dim != _POSITIONS or not is_usual:
        return NotImplemented
    by_heads = Split(split.world, "context", _HEADS, heads)
    # Each rank needs whole key-value heads, for its own query heads.
    copies = next(
        n
        for n in range(1, heads + 1)
        if n * groups == heads or (heads % (n * groups) == 0 and n * groups % split.ranks == 0)
    )
    keys = (t if copies == 1 else t.repeat_interleave(copies, _HEADS) for t in (key, value))
    inputs = _own_heads_of_all([query, *keys], split)
    if isinstance(mask, LazyMask):
        output = _in_pieces(attend, mask, *inputs)
    else:
        output = attend(*inputs, mask if mask is None else aligned(mask, by_heads, _NDIM))
    return SequenceShard.of(by_heads.moved(output, split), split)


def _own_heads_of_all(tensors: list[Tensor], split: Split) -> list[Tensor]:
    """In one exchange, if they differ only in their number of heads."""
    first = tensors[0]
    if not all(
        isinstance(tensor, SequenceShard)
        and tensor.state.split == split
        and (tensor.dtype, tensor.shape[0], tensor.shape[-1])
        == (first.dtype, first.shape[0], first.shape[-1])
        for tensor in tensors
    ):
        return [_own_heads(tensor, split.world) for tensor in tensors]
    parts = [
        Split(split.world, "context", _HEADS, t.shape[_HEADS]).stacked(plain(t.local()))
        for t in cast(list[SequenceShard], tensors)
    ]
    heads = [part.shape[1 + _HEADS] for part in parts]
    joined = torch.cat(parts, 1 + _HEADS)
    del parts
    joined = split.run("exchange", joined)
    return list(map(split.unstacked, joined.split_with_sizes(heads, 1 + _HEADS)))


def _own_heads(tensor: Tensor, world: World) -> Tensor:
    by_heads = Split(world, "context", _HEADS, tensor.shape[_HEADS])
    if isinstance(tensor, SequenceShard):
        split = tensor.state.split
        if (split.axis, split.dim) == ("context", _POSITIONS):
            return split.moved(plain(tensor.local()), by_heads)
    return by_heads.take(plain(tensor))


def _attend(
    world: World, options: Kwargs, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    with _own_stream(world) if options.get("dropout_p") else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, mask, **options)


def _in_pieces(
    attend: Function, mask: LazyMask, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Backward makes each piece's mask again, or the kernels would keep all of them."""

    def piece(start: int, query: Tensor, key: Tensor, value: Tensor) -> Any:
        return attend(query, key, value, mask.rows(start, query.shape[_POSITIONS]))

    rows = max(min(_MOST_MASK_ELEMENTS // mask.shape[-1], -(-mask.shape[-2] // _FEWEST_PIECES)), 1)
    run = partial(checkpoint, piece, use_reentrant=False) if torch.is_grad_enabled() else piece
    pieces = enumerate(query.split(rows, _POSITIONS))
    return torch.cat([run(number * rows, own, key, value) for number, own in pieces], _POSITIONS)


@contextmanager
def _own_stream(world: World) -> Iterator[None]:
    """Heads get different dropout masks, and the peers' common stream moves on by one draw."""
    common = world.random_state()
    world.reseed(lambda at: int(_draw_seed()) + world.mesh.index(at, "context"))
    try:
        with patched(world, "draws_apart", True):
            yield
    finally:
        world.set_random_state(common)
        _draw_seed()


def _draw_seed() -> Tensor:
    return torch.randint(2**62, (), device="cpu")
