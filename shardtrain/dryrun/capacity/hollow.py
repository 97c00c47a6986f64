"""A dispatch mode that runs a job without computing it.

Whatever depends on a weight is hollow: it has its true size, and no kernel runs for it. Ids, masks
and counters keep their values. Every tensor is an ordinary CPU tensor, so neither Lightning nor
transformers takes the other path that it has for fake ones, and every storage is counted.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from shardtrain import _torch
from shardtrain.dryrun import places
from shardtrain.dryrun.arguments import mapped, tensors_among
from shardtrain.dryrun.capacity.ledger import Ledger
from shardtrain.dryrun.capacity.shapes import Form, Shapes
from shardtrain.parallel.data.bucket import Bucket
from shardtrain.parallel.data.group import ParamGroup
from shardtrain.patching import patched

aten, c10d = torch.ops.aten, torch.ops.c10d
_PLAIN = (Tensor, nn.Parameter)
_LARGEST_COMPUTED = 2**26  # bytes
_ALIASES = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.is_same_size}
_EMPTY = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_MADE_BY = {
    id(ParamGroup.unshard.__code__): "gathered_units",  # by identity, as hashing code is slow
    id(ParamGroup.slices.__code__): "gathered_units",
    id(Bucket.reduce.__code__): "gradients",
}
_FRAMES_SEARCHED = 16


class Unknowable(Exception):
    """The size of a tensor, or the path through the model, depends on the weights' values."""


class _Traits(NamedTuple):
    aliases: bool
    composite: bool
    only_writes: bool
    writes: bool
    needs_values: bool


@cache
def _traits(func: Any) -> _Traits:
    tags, writes = func.tags, _torch.is_mutable(func)
    return _Traits(
        aliases=func.is_view
        or torch.Tag.inplace_view in tags
        or func.overloadpacket in _ALIASES
        or func.namespace == "profiler",
        composite=_torch.is_composite(func),
        only_writes=writes and (_torch.returns_its_argument(func) or not _torch.result_count(func)),
        writes=writes or func is aten.native_batch_norm.default,
        needs_values=torch.Tag.data_dependent_output in tags
        or (torch.Tag.dynamic_output_shape in tags and func is not aten.index.Tensor),
    )


class Hollow(_torch.TorchDispatchMode):
    has_no_values = True

    def __init__(self, assume: bool) -> None:
        """`assume` answers the questions about hollow values that logging and guards ask."""
        super().__init__()
        self.ledger = Ledger()
        self.guesses: dict[str, None] = {}
        self._assume = assume
        self._shapes = Shapes()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the guard costs more than most operations

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, _traits(func)
        if types and any(kind not in _PLAIN for kind in types):
            return NotImplemented
        if traits.composite:
            with self:
                return func.decompose(*args, **kwargs)
        if traits.aliases:
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            return self._collective(func, args, kwargs)
        if func is aten.index.Tensor and any(map(_is_mask, args[1])):
            with self:
                return func(args[0], [i for index in args[1] for i in _as_positions(index)])
        known = all(map(self._is_known, tensors_among((*args, *kwargs.values()))))
        if traits.needs_values:
            return self._counted(func(*(args if known else self._guessed(args)), **kwargs), known)
        if traits.writes and not known:
            for written in tensors_among(_torch.written_arguments(func, args, kwargs)):
                self.ledger.enter(written).known = False
        if traits.only_writes:
            return func(*args, **kwargs) if known else _unwritten(func, args, kwargs)
        return self._new_tensors(func, args, kwargs, known)

    def _new_tensors(self, func: Any, args: Any, kwargs: dict[str, Any], known: bool) -> Any:
        try:
            result = self._shapes.result_of(func, args, kwargs)
        except Exception as error:
            return self._without_fakes(func, args, kwargs, known, error)
        if known:
            forms: list[Form] = []
            mapped(result, Form, forms.append)
            blank = func.overloadpacket in _EMPTY and forms[0].dtype.is_floating_point
            if not blank and sum(form.size for form in forms) <= _LARGEST_COMPUTED:
                return self._counted(func(*args, **kwargs), True)
        return self._counted(mapped(result, Form, Form.hollow), False)

    def _without_fakes(
        self, func: Any, args: Any, kwargs: Any, known: bool, error: Exception
    ) -> Any:
        """The real kernel has the last word on whether a call is wrong, if the call is small."""
        if known:
            return self._counted(func(*args, **kwargs), True)
        if sum(Form.of(tensor).size for tensor in tensors_among(args)) <= _LARGEST_COMPUTED:
            zeros = mapped(args, Tensor, lambda t: t if self._is_known(t) else torch.zeros_like(t))
            return self._counted(func(*zeros, **kwargs), False)
        if isinstance(error, NotImplementedError) or "fake" in type(error).__module__:
            raise Unknowable(f"fake tensors cannot follow {func}") from error
        raise error

    def _is_known(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided:
            raise Unknowable("a sparse tensor has no fixed size")
        return (block := self.ledger.block(tensor)) is None or block.known

    def _counted(self, result: Any, known: bool) -> Any:
        part = _part_being_made()
        for tensor in tensors_among((result,)):
            if tensor.layout == torch.strided:
                block = self.ledger.enter(tensor, known=known)
                block.part = block.part or part
        return result

    def _guessed(self, values: Any) -> Any:
        """Stand-ins for hollow tensors. Inside the model, only a float can be of no consequence."""
        hollow = [tensor for tensor in tensors_among(values) if not self._is_known(tensor)]
        if not all(tensor.is_floating_point() and tensor.numel() == 1 for tensor in hollow):
            if _inside_the_model() or sum(Form.of(t).size for t in hollow) > _LARGEST_COMPUTED:
                raise Unknowable("a shape or a branch depends on computed values")
            if places.owner(frame := places.caller()) == "user":
                self.guesses[places.place(frame)] = None

        def stand_in(tensor: Tensor) -> Tensor:
            if self._is_known(tensor):
                return tensor
            # A float is 1, as it may be a divisor, except for the loss scaler's overflow flag.
            is_flag = tensor.dtype == torch.bool or "grad_scaler" in _reader_file()
            value = self._assume and tensor.dtype == torch.bool if is_flag else 1
            return torch.full(tensor.shape, value, dtype=tensor.dtype)

        return mapped(values, Tensor, stand_in)

    def _collective(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Moves nothing. Ids and counts come back as if every rank had sent the same."""
        tensors = list(tensors_among(args))
        are_ids = all(self._is_known(t) and not t.is_floating_point() for t in tensors)
        if are_ids and func in (c10d.alltoall_base_.default, c10d._allgather_base_.default):
            received, sent = args[0].view(-1), args[1].reshape(-1)
            received.copy_(sent.repeat(-(-len(received) // max(len(sent), 1)))[: len(received)])
        for tensor in () if are_ids else tensors:
            if (block := self.ledger.block(tensor)) is not None and tensor.is_floating_point():
                block.known = False
        if func is c10d.alltoall_base_.default:
            args = (*args[:3], [], [], *args[5:])
        return func(*mapped(args, Tensor, lambda tensor: tensor.new_empty(0)), **kwargs)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """These two read memory without passing through dispatch."""

        def guarded(method: Any) -> Any:
            def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                if type(tensor) in _PLAIN and not self._is_known(tensor):
                    with _torch.without_dispatch_modes():
                        (tensor,) = self._guessed((tensor,))
                return method(tensor, *args, **kwargs)

            return read

        with ExitStack() as stack:
            for name in ("tolist", "numpy"):
                stack.enter_context(patched(Tensor, name, guarded(getattr(Tensor, name))))
            yield


def _unwritten(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written, count = _torch.written_arguments(func, args, kwargs), _torch.result_count(func)
    if "out" in kwargs and not kwargs["out"].numel():
        raise Unknowable(f"{func} resizes its `out` tensor")
    return None if not count else written[0] if count == 1 else tuple(written)


def _part_being_made() -> str | None:
    frame: Any = sys._getframe(3)
    for _ in range(_FRAMES_SEARCHED):
        if (part := _MADE_BY.get(id(frame.f_code))) or (frame := frame.f_back) is None:
            return part
    return None


def _reader_file() -> str:
    return next(f for f in places.callers() if f.f_code.co_name != "inner").f_code.co_filename


def _inside_the_model() -> bool:
    modules = [m for m in map(places.module_of, places.callers()) if m is not None]
    return bool(modules) and not any(isinstance(module, Metric) for module in modules)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    return index.nonzero().unbind(1) if index is not None and _is_mask(index) else (index,)
