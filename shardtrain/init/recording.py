"""Write one operation into the history of the tensors that it creates or changes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtrain._torch import returns_its_argument
from shardtrain.errors import ShardingError
from shardtrain.init.constants import Constant
from shardtrain.init.draws import Draw, Draws, as_first_rank
from shardtrain.init.history import Step, Storage, View
from shardtrain.init.replay import plainly, show_bytes, substitute, tensors_in
from shardtrain.init.tensor import CPU, DeferredTensor, materialize, waits

aten = torch.ops.aten
META = torch.device("meta")
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# They overwrite their first argument without reading it.
FILLS = {aten.normal_, aten.uniform_, aten.zero_, aten.fill_, aten.random_, aten.copy_}
_EMPTIES = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
# They take only the shape and dtype of their first argument.
LIKES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.new_empty, aten.new_empty_strided),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
}


def meta_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DeferredTensor):
        return tensor.place.over(tensor.place.storage.meta)
    return tensor if tensor.is_meta else _scratch(tensor, META)


def record(
    func: Any,
    args: Arguments,
    kwargs: Keywords,
    *,
    metas: Any,
    written: list[DeferredTensor],
    context: Draws | None,
) -> Any:
    """Record an operation whose results on meta tensors are `metas`; return deferred ones."""
    inputs = [tensor.place.storage for tensor in tensors_in((args, kwargs)) if waits(tensor)]
    draws = context or inputs[0].draws
    device = _result_device(args, kwargs)
    known = {id(storage.meta): storage for storage in inputs}
    places: list[View] = []
    for meta in tensors_in(metas):
        memory = meta.untyped_storage()
        storage = known.setdefault(id(memory), Storage(memory, device, draws, context is not None))
        places.append(View.like(meta, storage))

    created = [None if place.storage in inputs else place for place in places]
    changed = [] if torch.Tag.inplace_view in func.tags else [t.place.storage for t in written]
    if (any(created) or changed) and func.overloadpacket not in _EMPTIES:
        numel = sum(meta.numel() for meta in tensors_in(metas))
        _append(_step(func, args, kwargs, created, draws, numel), changed)

    if not returns_its_argument(func):
        outputs = iter([DeferredTensor(place) for place in places])
        return substitute(metas, Tensor, lambda _: next(outputs))
    for tensor, place in zip(written, places, strict=False):
        if place != tensor.place:  # t_, resize_, set_ and out= may change its shape
            tensor.move_to(place)
    return written[0] if isinstance(metas, Tensor) else tuple(written)


def record_fill(tensor: DeferredTensor, fill: Callable[..., Any], kwargs: Keywords) -> None:
    """Record a Python function that overwrites a tensor with random numbers, as one step."""
    place = tensor.place
    with plainly(), as_first_rank():
        draw = _draw(place.storage.draws, tensor.numel(), kwargs)
        if isinstance(draw, bytes):
            fill(_scratch(tensor, CPU), **kwargs)
    reads = [] if place.fills_storage else [place.storage]
    kwargs = {**kwargs, "generator": None}
    step = Step(func=fill, args=(place,), kwargs=kwargs, reads=reads, results=[None], draw=draw)
    _append(step, [place.storage])


def record_file(raw: Tensor, file: str, context: Draws) -> DeferredTensor:
    """The bytes of a mapped file, deferred so that casts and writes cost no memory either."""
    meta = meta_of(raw)
    place = View.like(meta, Storage(meta.untyped_storage(), CPU, context, True))
    args = (Constant(raw, file=file),)
    _append(Step(func=show_bytes, args=args, kwargs={}, reads=[], results=[place]), [])
    return DeferredTensor(place)


def place_of(tensor: Tensor, draws: Draws) -> View:
    """Where a tensor's value lies, after recording it if it is real."""
    if isinstance(tensor, DeferredTensor):
        return tensor.place
    if tensor.is_meta:
        raise ShardingError(
            "A deferred tensor's .data was set to a meta tensor, which has no values. "
            'Inside deferred_init(), build the model without device="meta".'
        )
    with plainly():
        meta = torch.empty_like(tensor, device=META)
        place = View.like(meta, Storage(meta.untyped_storage(), tensor.device, draws, False))
        args = (Constant(tensor),)
    _append(Step(func=aten.clone.default, args=args, kwargs={}, reads=[], results=[place]), [])
    return place


def _result_device(args: Arguments, kwargs: Keywords) -> torch.device:
    devices: list[torch.device] = []
    substitute((args, kwargs), torch.device, devices.append)
    devices += [tensor.device for tensor in tensors_in((args, kwargs)) if tensor.ndim]
    devices += [tensor.device for tensor in tensors_in((args, kwargs))]
    device = devices[0] if devices else CPU
    return device if device == CPU else torch.empty(0, device=device).device  # adds its index


def _step(
    func: Any,
    args: Arguments,
    kwargs: Keywords,
    created: list[View | None],
    draws: Draws,
    numel: int,
) -> Step:
    kind = func.overloadpacket
    if kind in LIKES:
        args, kwargs = (meta_of(args[0]), *args[1:]), {**kwargs, "device": CPU}
    args, kwargs = substitute((args, kwargs), torch.device, lambda _: CPU)
    draw = None
    if torch.Tag.nondeterministic_seeded in func.tags:
        draw = _draw(draws, numel, {"args": args, **kwargs})
        if isinstance(draw, bytes):
            _rehearse(func, args, kwargs)
        args, kwargs = substitute((args, kwargs), torch.Generator, lambda _: None)
    overwrites = kind in FILLS and args[0].place.fills_storage
    read = tensors_in((args[1:] if overwrites else args, kwargs))
    reads = [tensor.place.storage for tensor in read if waits(tensor)]
    args, kwargs = substitute((args, kwargs), Tensor, _kept)
    return Step(func=func, args=args, kwargs=kwargs, reads=reads, results=created, draw=draw)


def _append(step: Step, changed: list[Storage]) -> None:
    for storage in {*changed, *(place.storage for place in step.results if place)}:
        storage.writes.append(step)


def _kept(tensor: Tensor) -> View | Constant | Tensor:
    if waits(tensor):
        return tensor.place
    return tensor if tensor.is_meta else Constant(_value(tensor))


def _draw(draws: Draws, numel: int, arguments: Keywords) -> Draw:
    given: list[torch.Generator] = []
    substitute(arguments, torch.Generator, given.append)
    return draws.next(numel, given[0] if given else torch.default_generator)


def _rehearse(func: Any, args: Arguments, kwargs: Keywords) -> None:
    """Move the generator on as the operation would, and drop the result."""
    first = (_scratch(args[0], CPU),) if func.overloadpacket in FILLS else ()
    rest, kwargs = substitute((args[len(first) :], kwargs), Tensor, _value)
    func(*first, *rest, **kwargs)


def _value(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DeferredTensor):
        return materialize(tensor)
    return tensor if tensor.is_meta else tensor.cpu()


def _scratch(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
