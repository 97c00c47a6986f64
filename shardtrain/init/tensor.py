"""A tensor that has a history instead of a value."""

import copy
from collections.abc import Callable
from functools import reduce
from typing import Any, SupportsIndex, TypeGuard

import torch
from torch import Tensor

from shardtrain._torch import Operator, no_torch_function_override, wrapper_tensor
from shardtrain.init.history import Arguments, Keywords, View
from shardtrain.init.replay import contents, eagerly, stored_value
from shardtrain.trees import leaves

CPU = torch.device("cpu")
_DATA: Any = Tensor.data
_NO_ADDRESS = 2**62


class DeferredTensor(Tensor):
    """It claims a real device: constructors skip their initialisation for meta tensors.

    Underneath it is a meta tensor, so that `real.data = deferred` is an error and not a crash.
    """

    ATTRIBUTES = ("place", "_parameter")
    place: View
    _parameter = False
    is_meta = False

    __torch_function__ = no_torch_function_override

    @staticmethod
    def __new__(cls, place: View) -> "DeferredTensor":
        tensor = wrapper_tensor(cls, place.shape, place.stride, place.offset, place.dtype)
        tensor.place = place
        return tensor

    def __init__(self, *args: object, **kwargs: object) -> None:
        """`torch.Tensor(3, 4)` passes its sizes."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        recorder = next(leaves((args, kwargs), DeferredTensor)).place.storage.recorder
        return recorder.dispatch_later(func, args, kwargs or {})

    def move_to(self, place: View) -> None:
        _DATA.__set__(self, DeferredTensor(place))
        self.place = place
        place.storage.is_weight |= self._parameter

    def realize(self) -> Tensor:
        """Give the storage real memory for good, and return the plain tensor that shares it."""
        with eagerly():
            storage = self.place.storage
            if storage.real is None:
                raw = torch.empty(0, dtype=torch.uint8).set_(contents(storage))
                storage.real = raw.to(storage.device).untyped_storage()
            return self.place.over(storage.real)

    @property
    def _is_param(self) -> bool:  # nn.Parameter sets and reads this on tensor subclasses
        return self._parameter

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self._parameter = value
        self.place.storage.is_weight |= value

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.move_to(self.place.storage.recorder.place_of(value))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.place.storage.device

    def data_ptr(self) -> int:
        """Libraries compare addresses to find ties, so give distinct ones that lead nowhere."""
        if self.place.storage.real is not None:
            return self.realize().data_ptr()
        return _NO_ADDRESS + (id(self.place.storage) << 12) + self.place.offset * self.itemsize

    def tolist(self) -> Any:
        return materialize(self).tolist()

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        if not self._parameter:
            attributes = {name: value for name, value in vars(self).items() if name != "place"}
            vars(twin).update(copy.deepcopy(attributes, memo))
            return twin
        return torch.nn.Parameter(twin, self.requires_grad)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | Arguments:
        value = materialize(self).requires_grad_(self.requires_grad)
        with eagerly():
            plain = torch.nn.Parameter(value, self.requires_grad) if self._parameter else value
            return plain.__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else format(repr(self), spec)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


def _on_real_memory(name: str) -> Callable[..., object]:
    def method(self: DeferredTensor, *args: object, **kwargs: object) -> object:
        real = self.realize()
        with eagerly():
            return getattr(real, name)(*args, **kwargs)

    return method


# These hand out or touch the memory itself, where no write could be recorded.
for _name in ("numpy", "untyped_storage", "apply_", "share_memory_", "__dlpack__"):
    setattr(DeferredTensor, _name, _on_real_memory(_name))


def is_deferred(tensor: Tensor) -> bool:
    return isinstance(tensor, DeferredTensor)


def is_pending(tensor: Tensor) -> TypeGuard[DeferredTensor]:
    """True for a deferred tensor that has not been given real memory."""
    return isinstance(tensor, DeferredTensor) and tensor.place.storage.real is None


def reader(tensor: Tensor) -> Callable[[tuple[slice, ...]], Tensor]:
    """Index the tensor's value on the CPU. What lies in a file is read only where it is indexed."""
    with eagerly():
        stored = stored_value(tensor.place) if isinstance(tensor, DeferredTensor) else None
        whole, casts = stored or (materialize(tensor), [])

    def read(index: tuple[slice, ...]) -> Tensor:
        with eagerly():
            return reduce(Tensor.to, casts, whole[index])

    return read


def materialize(tensor: Tensor, device: torch.device | str = CPU) -> Tensor:
    """The whole value of one tensor, plain and detached. The tensor itself stays deferred."""
    if not isinstance(tensor, DeferredTensor):
        return tensor.detach().to(device)
    place = tensor.place
    with eagerly():
        value = place.over(contents(place.storage))
        return value.to(device, copy=place.storage.real is not None or not place.fills_storage)
