"""Decide for one operation: record it, or run it for real because it needs or hands out values."""

from contextlib import nullcontext

import torch
from torch import Tensor

from shardtrain._torch import (
    Operator,
    in_backward,
    is_made_of_tensors,
    takes_device,
    written_arguments,
)
from shardtrain.errors import ShardingError
from shardtrain.formats import is_quantised
from shardtrain.init.constants import mapped_file
from shardtrain.init.draws import as_first_rank
from shardtrain.init.history import Arguments, Keywords, Recorder, Storage, View
from shardtrain.init.recording import FILLS, LIKES, META, meta_of, record, record_file
from shardtrain.init.replay import eagerly
from shardtrain.init.tensor import DeferredTensor, is_pending, materialize
from shardtrain.tensor.subclasses import inner_tensors
from shardtrain.trees import Tree, leaves, mapped

aten = torch.ops.aten
_PLAIN = (Tensor, torch.nn.Parameter)
# Whose operators declare all that they write, and run on the CPU, where they are replayed.
_RECORDED = ("aten", "bitsandbytes", "torchao")


def route(func: Operator, args: Arguments, kwargs: Keywords, context: Recorder | None) -> Tree:
    """Handle an operation inside a `deferred_init()` block, or on a deferred tensor after it."""
    if args and isinstance(args[0], DeferredTensor):
        if func is torch.ops.prim.device.default:
            return args[0].device
        if func is aten.detach.default:  # nn.Parameter insists that it keeps the type
            return DeferredTensor(args[0].place)
    tensors = list(leaves((args, kwargs), Tensor))
    if wrappers := [own for own in tensors if is_made_of_tensors(own) and is_quantised(own)]:
        _keep_as_weights(wrappers)
        return NotImplemented  # to their own classes, whose operations come back here
    if context is None:
        _prepare_use(list(leaves(tensors, DeferredTensor)))
    if func.namespace in _RECORDED and all(_is_plain(tensor) for tensor in tensors):
        random = torch.Tag.nondeterministic_seeded in func.tags
        with eagerly(), as_first_rank() if random else nullcontext():
            result = _try_recording(func, args, kwargs, tensors, context)
            if result is not NotImplemented:
                return result
            if context is not None:  # a simulation would make one result per rank
                return _run(func, args, kwargs)
    return _run(func, args, kwargs)


def _keep_as_weights(wrappers: list[Tensor]) -> None:
    """A quantised weight's parts are no parameters, but must wait like them."""
    for inner in filter(is_pending, (t for own in wrappers for t in inner_tensors(own))):
        inner.place.storage.is_weight = True


def _prepare_use(deferred: list[DeferredTensor]) -> None:
    """After the block only weights wait: masks, tables and datasets become real when first used."""
    for tensor in deferred:
        storage = tensor.place.storage
        if storage.made_in_block and not storage.is_weight and tensor.grad_fn is None:
            tensor.realize()
    if in_backward() and any(is_pending(tensor) for tensor in deferred):
        raise ShardingError(
            "A backward pass reached a weight that was built under deferred_init() and never "
            "filled in. Train this model with ShardedStrategy, as a part of the LightningModule, "
            "or build it outside deferred_init()."
        )


def _try_recording(
    func: Operator,
    args: Arguments,
    kwargs: Keywords,
    tensors: list[Tensor],
    context: Recorder | None,
) -> Tree:
    pending = any(is_pending(tensor) for tensor in tensors)
    to_meta = kwargs.get("device") == META
    if not pending:
        if context is None or to_meta:
            return NotImplemented
        if func is aten.view.dtype and (file := _file_of_raw_bytes(args[0])):
            return route(func, (record_file(args[0], file, context), *args[1:]), kwargs, context)
        if not _creates(func, tensors, kwargs):
            return NotImplemented
    written = list(leaves(written_arguments(func, args, kwargs), Tensor))
    changed = [tensor for tensor in written if is_pending(tensor)]
    if pending and (to_meta or any(tensor.is_meta for tensor in tensors)):
        return NotImplemented if changed else _on_meta(func, args, kwargs)
    if len(changed) < len(written) or (func.is_view and not is_pending(args[0])):
        return NotImplemented
    try:
        metas = _on_meta(func, args, kwargs)
    except (RuntimeError, TypeError):
        return NotImplemented  # it needs values, or is a mistake that the real one will report
    results = list(leaves(metas, Tensor))
    if not (results or written) or not all(_can_defer(meta, pending) for meta in results):
        return NotImplemented
    return record(func, args, kwargs, metas=metas, written=changed, context=context)


def _is_plain(tensor: Tensor) -> bool:
    is_ours = type(tensor) in _PLAIN or isinstance(tensor, DeferredTensor)
    return is_ours and tensor.layout == torch.strided and not tensor.is_quantized


def _file_of_raw_bytes(tensor: Tensor) -> str | None:
    """safetensors maps a file, takes one tensor's bytes and views them as its dtype."""
    is_raw = type(tensor) is Tensor and tensor.dtype == torch.uint8 and tensor.ndim == 1
    whole = is_raw and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return mapped_file(tensor) if whole else None


def _creates(func: Operator, tensors: list[Tensor], kwargs: Keywords) -> bool:
    if not tensors:
        return takes_device(func)
    # As in Module.to_empty, and in transformers for the weights that a file lacks.
    return func.overloadpacket in LIKES and tensors[0].is_meta and kwargs.get("device") is not None


def _can_defer(meta: Tensor, from_deferred: bool) -> bool:
    # Torch makes empty and scalar tensors to point them at real memory, and they cost nothing.
    worthwhile = from_deferred or (meta.ndim > 0 and meta.numel() > 0)
    return worthwhile and _is_plain(meta) and not (meta.is_conj() or meta.is_neg())


def _on_meta(func: Operator, args: Arguments, kwargs: Keywords) -> Tree:
    alone = len(list(leaves(args, Tensor))) == 1
    if func.overloadpacket in FILLS and alone:
        return meta_of(args[0])  # all that their slow meta versions would do
    if func.overloadpacket is aten.set_ and alone:
        raise NotImplementedError
    args, kwargs = mapped((args, kwargs), Tensor, meta_of)
    args, kwargs = mapped((args, kwargs), torch.device, lambda _: META)
    args, kwargs = mapped((args, kwargs), torch.Generator, lambda _: None)
    return func(*args, **({**kwargs, "device": META} if takes_device(func) else kwargs))


def _run(func: Operator, args: Arguments, kwargs: Keywords) -> Tree:
    """Run on real values. A tensor that is only read stays deferred."""
    written = [id(tensor) for tensor in leaves(written_arguments(func, args, kwargs), Tensor)]
    aliases = func.is_view or func.overloadpacket is aten.set_
    unknown = func.namespace != "aten"  # collectives write without declaring it
    stand_ins: dict[int, tuple[Tensor, DeferredTensor]] = {}

    def real(tensor: DeferredTensor) -> Tensor:
        if is_pending(tensor) and not (aliases or unknown or id(tensor) in written):
            return materialize(tensor, tensor.device)
        value = tensor.realize()
        if id(tensor) in written:
            stand_ins[id(value)] = value, tensor
        return value

    real_args, real_kwargs = mapped((args, kwargs), DeferredTensor, real)
    result = func(*real_args, **real_kwargs)
    for value, tensor in stand_ins.values():
        _follow(tensor, value)
    return mapped(result, Tensor, lambda out: stand_ins.get(id(out), (None, out))[1])


def _follow(tensor: DeferredTensor, value: Tensor) -> None:
    """An in-place operation may have given `value` another shape, or other memory."""
    storage, memory = tensor.place.storage, value.untyped_storage()
    if memory is not storage.real:
        meta = torch.UntypedStorage(memory.nbytes(), device=META)
        storage = Storage(meta, value.device, storage.recorder, storage.made_in_block, real=memory)
    if (place := View.like(value, storage)) != tensor.place:
        tensor.move_to(place)
