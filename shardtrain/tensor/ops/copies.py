"""Aliases, copies and casts."""

from typing import Any

import torch
from torch import Tensor

from shardtrain.tensor.ops import properties
from shardtrain.tensor.ops.names import functions, getters
from shardtrain.tensor.ops.shardwise import register_shardwise, stays_sharded
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.sharded import Sharded

_CASTS = "to type type_as cpu cuda float double half bfloat16 int long bool contiguous"


@register(*getters("data"), *functions("detach"))
def _alias(func: Function, args: Args, kwargs: Kwargs) -> Sharded:
    return Sharded((args[0] if args else kwargs["input"]).shard)


@register(*functions("detach_"))
def _stop_training(func: Function, args: Args, kwargs: Kwargs) -> object:
    return args[0].requires_grad_(False)


register_shardwise(functions("clone"), local_function=lambda input, **kwargs: input.clone())


def _register_cast(func: Function) -> None:
    def probe(tensor: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Torch knows best what these arguments mean: try them on an empty tensor."""
        kwargs.pop("memory_format", None)  # shards are always contiguous
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        others = {key: properties.stand_in(value) for key, value in kwargs.items()}
        return empty, func(empty, *map(properties.stand_in, args), **others)

    def early_return(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensor, Sharded):
            return None
        before, after = probe(tensor, *args, **kwargs)
        if isinstance(after, str):  # `type()` without arguments
            return after
        return tensor if after is before else None

    def cast(local: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        wanted = probe(local, *args, **kwargs)[1]
        return local.to(wanted.device, wanted.dtype, copy=True)

    @register(func)
    def route(func: Function, args: Args, kwargs: Kwargs) -> object:
        """Another tensor among the arguments only names a dtype and a device."""
        other = next(
            (value for value in (*args[1:], *kwargs.values()) if isinstance(value, Tensor)), None
        )
        if other is None or not isinstance(args[0], Sharded):
            return NotImplemented
        copy = args[3] if len(args) > 3 else kwargs.get("copy", False)
        return args[0].to(other.device, other.dtype, copy=copy)

    def names_no_tensor(tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
        return not any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))

    register_shardwise(
        [func], check=names_no_tensor, early_return=early_return, local_function=cast
    )

    @register(func)
    def on_host(func: Function, args: Args, kwargs: Kwargs) -> object:
        """The elements stay there, so that `module.cpu().cuda()` cannot fill the card."""
        tensor = args[0]
        if not (isinstance(tensor, Sharded) and tensor.shard.on_host and stays_sharded([tensor])):
            return NotImplemented
        if not names_no_tensor(*args, **kwargs) or early_return(*args, **kwargs) is not None:
            return NotImplemented
        wanted, shard = probe(*args, **kwargs)[1], tensor.shard
        local = shard.local.to("meta" if wanted.is_meta else "cpu", wanted.dtype, copy=True)
        return Sharded(shard.like(local, wanted.device))


for _func in (getattr(Tensor, name) for name in _CASTS.split()):
    _register_cast(_func)


@register(torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like)
def _filled_alike(func: Function, args: Args, kwargs: Kwargs) -> object:
    """Sharded, as optimizer state should be, except for use beside gathered values."""
    if not args or not isinstance(args[0], Sharded) or args[0].shard.is_inside_unit:
        return NotImplemented
    options = {
        key: value for key, value in kwargs.items() if key not in ("memory_format", "requires_grad")
    }
    shard, device = args[0].shard, None
    if shard.on_host and options.get("device") is not None:
        device = torch.empty(0, device=options["device"]).device  # with its index
        options["device"] = "meta" if device.type == "meta" else "cpu"
    result = Sharded(shard.like(func(shard.local, *args[1:], **options), device))
    return result.requires_grad_(kwargs.get("requires_grad", False))


@register(Tensor.__deepcopy__)
def _deepcopy(func: Function, args: Args, kwargs: Kwargs) -> Sharded:
    """The same values and the same way of computing, in memory of its own."""
    original: Sharded = args[0]
    shard = original.shard.like(original.shard.local.clone())
    shard.take_role_of(original.shard)
    shard.name = f"a copy of {shard.name}"
    copy = Sharded(shard)
    copy.requires_grad_(original.requires_grad)
    copy._is_param = original.is_parameter
    return copy
