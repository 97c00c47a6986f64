"""Asks torch's fake tensors, once for each kind of call, what an operation returns."""

import mmap
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.dryrun.operators import Args, Kwargs, Op, aten
from shardtrain.trees import Tree, mapped

_MAPPED_FROM = 2**28  # bytes; an allocator may refuse more than the machine has
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class TensorMeta(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "TensorMeta":
        return TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def size(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def placeholder(self) -> Tensor:
        """Address space that nothing ever touches, and so takes no memory."""
        if self.size < _MAPPED_FROM:
            return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="cpu")
        space = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        storage = torch.frombuffer(space, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.stride)


def _key(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_key(item) for item in value])
    return type(value), value


class ShapeCache:
    """Results by operator and arguments, as fake tensors are slow and layers repeat."""

    def __init__(self) -> None:
        self._fake_mode = _torch.new_fake_mode()
        self._answers: dict[object, Tree] = {}

    def result_of(self, func: Op, args: Args, kwargs: Kwargs) -> Tree:
        """The result, with a `TensorMeta` for each tensor."""
        key = func, _key(args), tuple(kwargs), _key(tuple(kwargs.values()))
        if key not in self._answers:
            with _torch.without_dispatch_modes(), self._fake_mode:
                args, kwargs = mapped((args, kwargs), Tensor, _fake)
                self._answers[key] = mapped(_result(func, args, kwargs), Tensor, _dense_form)
        return self._answers[key]


def _result(func: Op, args: Args, kwargs: Kwargs) -> Tree:
    if func is aten._grouped_mm.default and args[0].dtype == args[1].dtype != torch.bfloat16:
        # Its kernels take every float, and its fake one only bfloat16, with stricter strides.
        left, right = args[:2]
        groups = {(2, 2): args[2:3], (3, 3): [left]}.get((left.ndim, right.ndim), ())
        return left.new_empty(*map(len, groups), left.shape[-2], right.shape[-1])
    return func(*args, **kwargs)


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _dense_form(tensor: Tensor) -> TensorMeta:
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"{tensor.layout} tensors have no fixed size")
    return TensorMeta.of(tensor)
