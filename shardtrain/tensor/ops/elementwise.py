"""Arithmetic, comparisons and fills in which each element depends on its own place alone."""

import torch
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.errors import ShardingError
from shardtrain.tensor.ops.names import functions
from shardtrain.tensor.ops.shardwise import finish_write, localize, register_shardwise, shared_shard
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.shard import LocalShard
from shardtrain.tensor.sharded import Sharded

_NAMES = """
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow
    addcmul addcdiv lerp neg negative abs absolute sign sgn reciprocal sqrt rsqrt square exp expm1
    log log1p log2 log10 sin cos tanh sigmoid relu erf erfinv floor ceil round trunc frac
    clamp clip clamp_min clamp_max maximum minimum nan_to_num masked_fill
    eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_not
"""
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor"
_WRITES_ONLY = "zero copy fill "


def _spelled(names: str, pattern: str) -> str:
    return " ".join(pattern.format(name) for name in names.split()) + " "


_IN_PLACE = _spelled(_NAMES + _WRITES_ONLY, "{}_")

register_shardwise(
    functions(
        _NAMES
        + _spelled(_OPERATORS, "__{}__")
        + _spelled(_OPERATORS, "__r{}__")
        + "__neg__ __abs__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"
    )
)
register_shardwise([torch.where], check=lambda *args, **kwargs: len(args) + len(kwargs) == 3)
register_shardwise(functions(_IN_PLACE + _spelled(_OPERATORS, "__i{}__")), writes=True)


@register(*_torch.foreach_functions(_NAMES + _WRITES_ONLY + _IN_PLACE))
def _on_lists(func: Function, args: Args, kwargs: Kwargs) -> object:
    """One kernel for the whole list, as clipping and weight averaging ask for."""
    if not args or any(isinstance(value, Tensor | list | tuple) for value in kwargs.values()):
        return NotImplemented
    writes, listed = func.__name__.endswith("_"), [isinstance(arg, list | tuple) for arg in args]
    lengths = {len(arg) for arg, is_list in zip(args, listed, strict=True) if is_list}
    single = [arg for arg, is_list in zip(args, listed, strict=True) if not is_list]
    if len(lengths) != 1 or any(
        isinstance(arg, Sharded) or getattr(arg, "ndim", 0) for arg in single
    ):
        return NotImplemented
    rows = [
        [arg[row] if is_list else arg for arg, is_list in zip(args, listed, strict=True)]
        for row in range(lengths.pop())
    ]
    shards = [shard for row in rows if (shard := shared_shard(row, writes)) is not None]
    if len(shards) < len(rows):
        return NotImplemented
    if len(rows) > 1 and _any_on_host(args):  # so that one tensor at a time crosses over
        alone = [
            func(
                *([arg] if is_list else arg for arg, is_list in zip(row, listed, strict=True)),
                **kwargs,
            )
            for row in rows
        ]
        return args[0] if writes else tuple(result for (result,) in alone)
    columns = zip(*map(localize, rows, shards), strict=True)
    results = func(
        *(
            list(column) if is_list else column[0]
            for column, is_list in zip(columns, listed, strict=True)
        ),
        **kwargs,
    )
    if not writes:
        return tuple(
            Sharded(shard.like(local)) for shard, local in zip(shards, results, strict=True)
        )
    for row in rows:
        finish_write(row)
    return args[0]


def _any_on_host(args: Args) -> bool:
    return any(tensor.shard.on_host for tensor in trees.leaves(args, Sharded))


@register(*_torch.fused_optimizer_steps())
def _fused_step(func: Function, args: Args, kwargs: Kwargs) -> None:
    """These do not count their writes, so the gather route would lose them."""
    shards = [[tensor.shard for tensor in column if isinstance(tensor, Sharded)] for column in args]
    for column, own in zip(args, shards, strict=True):
        is_counts = not own and not any(tensor.ndim for tensor in column)
        if not is_counts and (
            len(own) != len(args[0]) or not all(map(LocalShard.matches, own, shards[0]))
        ):
            raise ShardingError(
                "A fused optimizer step got state that is not laid out like its parameters. Make"
                " the state with torch.zeros_like(p), or pass fused=False."
            )
    written = [shard for own in shards for shard in own]
    for shard in written:
        shard.before_write()
    if _any_on_host(args):
        _fused_step_on_host(func, args, kwargs)
    else:
        func(
            *(
                [shard.local for shard in own] or column
                for column, own in zip(args, shards, strict=True)
            ),
            **kwargs,
        )
    for shard in written:
        shard.changed()


def _fused_step_on_host(func: Function, args: Args, kwargs: Kwargs) -> None:
    """One parameter at a time. Counts and settings are only read."""
    kwargs = trees.mapped(kwargs, Tensor, Tensor.cpu)
    for number in range(len(args[0])):
        row = [column[number : number + 1] for column in args]
        copies = trees.mapped(row, Tensor, _on_host)
        func(*copies, **kwargs)
        for tensor, copy in zip(
            trees.leaves(row, Tensor), trees.leaves(copies, Tensor), strict=True
        ):
            if isinstance(tensor, Sharded) and not tensor.shard.on_host:
                tensor.shard.local.copy_(copy)


def _on_host(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Sharded):
        return tensor.cpu()
    shard = tensor.shard
    return (
        shard.host.to_host(shard.local) if shard.host and not shard.on_host else shard.local.cpu()
    )
