"""Write one operation into the history of the tensors that it creates or changes."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain._torch import Operator
from shardtrain.errors import ShardingError
from shardtrain.init.constants import Constant
from shardtrain.init.draws import Draw, Draws, as_first_rank
from shardtrain.init.history import Arguments, Keywords, Recorder, Step, Storage, View
from shardtrain.init.replay import copy_mapped_bytes, eagerly
from shardtrain.init.subclasses import make_subclass
from shardtrain.init.tensor import CPU, DeferredTensor, is_pending, materialize
from shardtrain.trees import Tree, leaves, mapped

aten = torch.ops.aten
META = torch.device("meta")

# They overwrite their first argument without reading it.
FILLS = {aten.normal_, aten.uniform_, aten.zero_, aten.fill_, aten.random_, aten.copy_}
_EMPTIES = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
# They take only the shape and dtype of their first argument.
LIKES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.new_empty, aten.new_empty_strided),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
}
_alive: set[int] = set()  # ids of recorders


def meta_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DeferredTensor):
        return tensor.place.over(tensor.place.storage.meta)
    return tensor if tensor.is_meta else _scratch(tensor, META)


def record(
    func: Operator,
    args: Arguments,
    kwargs: Keywords,
    *,
    metas: Tree,
    written: list[DeferredTensor],
    context: Recorder | None,
) -> object:
    """Record an operation whose results on meta tensors are `metas`; return deferred ones."""
    inputs = [
        tensor.place.storage for tensor in leaves((args, kwargs), Tensor) if is_pending(tensor)
    ]
    recorder = context or inputs[0].recorder
    device = _result_device(args, kwargs)
    known = {id(storage.meta): storage for storage in inputs}
    places: list[View] = []
    for meta in leaves(metas, Tensor):
        memory = meta.untyped_storage()
        storage = known.setdefault(id(memory), Storage(memory, device, recorder, bool(context)))
        places.append(View.like(meta, storage))

    created = [None if place.storage in inputs else place for place in places]
    changed = [] if torch.Tag.inplace_view in func.tags else [t.place.storage for t in written]
    if (any(created) or changed) and func.overloadpacket not in _EMPTIES:
        numel = sum(meta.numel() for meta in leaves(metas, Tensor))
        _append(_step(func, args, kwargs, created, recorder.draws, numel), changed)

    if not _torch.returns_its_argument(func):
        outputs = iter([DeferredTensor(place) for place in places])
        return mapped(metas, Tensor, lambda _: next(outputs))
    for tensor, place in zip(written, places, strict=False):
        if place != tensor.place:  # t_, resize_, set_ and out= may change its shape
            tensor.move_to(place)
    return written[0] if isinstance(metas, Tensor) else tuple(written)


def replace_unrecordable(recorder: Recorder) -> None:
    """Wrap what no mode can record, for as long as the tensors of any recorder are alive."""
    _alive.add(id(recorder))
    _torch.replace_trunc_normal(_trunc_normal)
    _torch.replace_make_subclass(make_subclass)
    weakref.finalize(recorder, _release, id(recorder))


def _release(recorder_id: int) -> None:
    _alive.remove(recorder_id)
    if not _alive:
        _torch.replace_trunc_normal(_torch.trunc_normal)
        _torch.replace_make_subclass(None)


def _trunc_normal(
    tensor: Tensor, *numbers: float, generator: torch.Generator | None = None
) -> Tensor:
    """As one step: it loops until it likes the values, so its inside would compute each weight."""
    fill: Callable[..., Tensor] = _torch.trunc_normal
    if not is_pending(tensor):
        return fill(tensor, *numbers, generator=generator)
    place = tensor.place
    with eagerly(), as_first_rank():
        draw = _draw(place.storage.recorder.draws, tensor.numel(), generator)
        if isinstance(draw, bytes):
            fill(_scratch(tensor, CPU), *numbers, generator=generator)
    reads = [] if place.fills_storage else [place.storage]
    step = Step(func=fill, args=(place, *numbers), reads=reads, results=[None], draw=draw)
    _append(step, [place.storage])
    return tensor


def record_file(raw: Tensor, file: str, context: Recorder) -> DeferredTensor:
    """The bytes of a mapped file, deferred so that casts and writes cost no memory either."""
    meta = meta_of(raw)
    place = View.like(meta, Storage(meta.untyped_storage(), CPU, context, True))
    _append(Step(func=copy_mapped_bytes, args=(Constant(raw, file=file),), results=[place]), [])
    return DeferredTensor(place)


def place_of(tensor: Tensor, recorder: Recorder) -> View:
    """Where a tensor's value lies, after recording it if it is real."""
    if isinstance(tensor, DeferredTensor):
        return tensor.place
    if tensor.is_meta:
        raise ShardingError(
            "A deferred tensor's .data was set to a meta tensor, which has no values. "
            'Inside deferred_init(), build the model without device="meta".'
        )
    with eagerly():
        meta = torch.empty_like(tensor, device=META)
        place = View.like(meta, Storage(meta.untyped_storage(), tensor.device, recorder, False))
        _append(Step(func=aten.clone.default, args=(Constant(tensor),), results=[place]), [])
    return place


def _result_device(args: Arguments, kwargs: Keywords) -> torch.device:
    tensors = sorted(leaves((args, kwargs), Tensor), key=lambda tensor: not tensor.ndim)
    device = next(leaves((args, kwargs), torch.device), tensors[0].device if tensors else CPU)
    return device if device == CPU else torch.empty(0, device=device).device  # adds its index


def _step(
    func: Operator,
    args: Arguments,
    kwargs: Keywords,
    created: list[View | None],
    draws: Draws,
    numel: int,
) -> Step:
    kind = func.overloadpacket
    if kind in LIKES:
        args, kwargs = (meta_of(args[0]), *args[1:]), {**kwargs, "device": CPU}
    args, kwargs = mapped((args, kwargs), torch.device, lambda _: CPU)
    draw = None
    if torch.Tag.nondeterministic_seeded in func.tags:
        draw = _draw(draws, numel, (args, kwargs))
        if isinstance(draw, bytes):
            _advance_generator(func, args, kwargs)
        args, kwargs = mapped((args, kwargs), torch.Generator, lambda _: None)
    overwrites = kind in FILLS and args[0].place.fills_storage
    read = leaves((args[1:] if overwrites else args, kwargs), Tensor)
    reads = [tensor.place.storage for tensor in read if is_pending(tensor)]
    args, kwargs = mapped((args, kwargs), Tensor, _kept)
    return Step(func=func, args=args, kwargs=kwargs, reads=reads, results=created, draw=draw)


def _append(step: Step, changed: list[Storage]) -> None:
    for storage in {*changed, *(place.storage for place in step.results if place)}:
        storage.writes.append(step)


def _kept(tensor: Tensor) -> View | Constant | Tensor:
    if is_pending(tensor):
        return tensor.place
    return tensor if tensor.is_meta else Constant(_value(tensor))


def _draw(draws: Draws, numel: int, arguments: Tree) -> Draw:
    return draws.next(numel, next(leaves(arguments, torch.Generator), torch.default_generator))


def _advance_generator(func: Operator, args: Arguments, kwargs: Keywords) -> None:
    """Move the generator on as the operation would, and drop the result."""
    first = (_scratch(args[0], CPU),) if func.overloadpacket in FILLS else ()
    rest, kwargs = mapped((args[len(first) :], kwargs), Tensor, _value)
    func(*first, *rest, **kwargs)


def _value(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DeferredTensor):
        return materialize(tensor)
    return tensor if tensor.is_meta else tensor.cpu()


def _scratch(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
