"""What an operation returns, worked out without running it, and alike on every stage."""

import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.patching import patched
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.trees import Tree

_PROPERTIES = """
    shape dtype device ndim layout requires_grad is_leaf grad_fn names itemsize nbytes _version
    is_cpu is_cuda is_meta is_mps is_xpu is_xla is_sparse is_nested is_quantized is_mkldnn
"""
_QUERIES = """
    size dim ndimension numel nelement element_size is_floating_point is_complex is_signed
    is_inference get_device __len__ __hash__
"""
# What a placeholder can answer for itself.
METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split() if hasattr(Tensor, name)),
    *(
        getattr(owner, n)
        for n in _QUERIES.split()
        for owner in (Tensor, torch)
        if hasattr(owner, n)
    ),
}
_WRITING_OPERATORS = {
    "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__",
    "__ifloordiv__", "__imod__", "__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__",
    "__irshift__",
}  # fmt: skip
_MOST_REMEMBERED = 10_000


@dataclass(frozen=True)
class Form:
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str
    requires_grad: bool
    # Of a result, by position among the call's tensors:
    alias_of: int | None = None
    written: int | None = None  # it is that very tensor

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        with _torch.without_function_handlers():
            records = tensor.requires_grad and torch.is_grad_enabled()
            return Form(tuple(tensor.shape), tensor.dtype, tensor.device.type, records)

    @property
    def bare(self) -> "Form":
        return replace(self, alias_of=None, written=None)


def tensors_in(tree: Tree) -> list[Tensor]:
    return list(trees.leaves(tree, Tensor, trees.records))


def forms_in(tree: Tree) -> Iterator[Form]:
    return trees.leaves(tree, Form, trees.records)


def written_by(func: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    if _torch.is_operator(func):
        return tensors_in(_torch.written_arguments(func, args, kwargs))
    if func in (F.batch_norm, F.instance_norm):
        updates = kwargs.get("training") or kwargs.get("use_input_stats")
        statistics = args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")
        return tensors_in(statistics) if updates else []
    name = getattr(func, "__name__", "")
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if in_place or kwargs.get("inplace"):
        return tensors_in([*args, *kwargs.values()][0])
    return tensors_in(kwargs.get("out"))


def outline(result: Tree, given: list[Tensor], written: list[int]) -> Tree:
    """With a `Form` for each tensor. The written tensors follow the result."""

    def form(tensor: Tensor) -> Form:
        same = next((n for n in written if given[n] is tensor), None)
        return replace(Form.of(tensor), written=same)

    return trees.mapped((result, [given[n] for n in written]), Tensor, form, trees.records)


def signature(value: object, *, shapes: bool = True) -> object:
    """What a result's form may depend on. Of other objects it has only the type."""
    if isinstance(value, Tensor):
        form = Form.of(value)
        return form if shapes else replace(form, shape=(0,) * len(form.shape))
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return tuple([signature(item, shapes=shapes) for item in value])
    plain = (bool, int, float, str, torch.dtype, torch.memory_format, torch.layout)
    if isinstance(value, torch.device):
        return value.type
    return type(value), value if isinstance(value, plain) else None


def modes(device: torch.device) -> Hashable:
    kinds = dict.fromkeys(("cpu", device.type))
    casts = [torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in kinds]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *casts


class Predictor:
    """Asks torch's fake tensors, once for each kind of call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: dict[Hashable, Tree] = {}

    def outline(self, func: Function, args: Args, kwargs: Kwargs, written: list[int]) -> Tree:
        """None if the result is no tensor, or depends on values."""
        if any(not _is_plain(leaf) for leaf in (*args, *kwargs.values())):
            return self._predict(func, args, kwargs, written)
        key = func, signature((args, kwargs)), modes(self.device)
        if key not in self._known:
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = self._predict(func, args, kwargs, written)
        return self._known[key]

    def _predict(self, func: Function, args: Args, kwargs: Kwargs, written: list[int]) -> Tree:
        given: list[Tensor] = []

        def fake(tensor: Tensor) -> Tensor:
            form = Form.of(tensor)
            device = self.device if form.device == self.device.type else form.device
            made = torch.empty(form.shape, dtype=form.dtype, device=device)
            given.append(made.requires_grad_().clone() if form.requires_grad else made)
            return given[-1]

        quiet = patched(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
        try:
            with quiet, _torch.without_modes(), _fake_mode():
                args, kwargs = trees.mapped((args, kwargs), Tensor, fake, trees.records)
                result = func(*args, **kwargs)
                made = tensors_in(result)
                if not (written or made) or any(t.layout != torch.strided for t in made):
                    return None
                found = outline(result, given, written)
                aliases = iter([_first_alias(tensor, given) for tensor in made])
        except Exception:  # the stage that runs it will say whether the call is wrong
            return None
        return trees.mapped(
            found, Form, lambda form: replace(form, alias_of=next(aliases, None)), trees.records
        )


def _is_plain(value: object) -> bool:
    """Whether `signature` tells all that matters of it. It does not for an array or a range."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return not hasattr(value, "__len__") or isinstance(value, Tensor | str)


def _first_alias(tensor: Tensor, given: list[Tensor]) -> int | None:
    return next((n for n, other in enumerate(given) if _torch.shares_storage(tensor, other)), None)


@cache
def _fake_mode() -> Any:
    return _torch.new_fake_mode()
