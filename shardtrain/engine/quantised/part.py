"""A tensor that lies among the bytes of a sharded one, and is read only by an operation on it."""

import copy
from functools import cache
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.errors import ShardingError
from shardtrain.formats.base import Field
from shardtrain.tensor.refusals import refuse
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.tensor.sharded import Sharded, whole_value

_DATA: Any = Tensor.data


class Part(Tensor):
    """Holds no memory, and nor do its views. So autograd and a Function's context may keep it."""

    _packed: Sharded

    @staticmethod
    def __new__(cls, packed: Sharded, like: Tensor) -> "Part":
        """`like` is the same view of meta bytes."""
        geometry = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):  # it may become a view of an ordinary tensor
            part = _torch.make_wrapper(cls, *geometry, dtype=like.dtype, device=packed.device)
        _torch.refuse_raw_access(part)
        part._packed = packed
        return part

    def __init__(self, packed: Sharded, like: Tensor) -> None:
        pass

    @staticmethod
    def of(packed: Sharded, field: Field) -> "Part":
        with _torch.without_modes():
            own = _meta_bytes(packed)[field.start : field.stop]
            like = own.view(field.dtype).view(field.shape)
        return Part(packed, like)

    def _over(self, memory: Tensor) -> Tensor:
        typed = memory.view(-1).view(self.dtype)
        start = typed.storage_offset() + self.storage_offset()
        return typed.as_strided(self.shape, self.stride(), start)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A library's own operator is read for up here: below, autocast would not reach into it."""
        if not all(issubclass(kind, Part) for kind in types):
            return NotImplemented
        if _torch.is_operator(func) and not str(func).startswith("aten."):
            return _on_values(func, args, kwargs or {})
        with _torch.without_subclass_handlers():
            return func(*args, **kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _torch.is_composite(func):
            return func.decompose(*args, **kwargs)
        if func.is_view and isinstance(base := args[0], Part):
            with _torch.without_modes():
                views = func(base._over(_meta_bytes(base._packed)), *args[1:], **kwargs)
            return trees.mapped(views, Tensor, lambda like: Part(base._packed, like))
        return _on_values(func, args, kwargs)

    @property
    def data(self) -> Tensor:
        return cast(Tensor, _DATA.__get__(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, Part) and value._place() == self._place()):
            self._refuse_change()

    def _place(self) -> tuple[object, ...]:
        return id(self._packed), self.dtype, self.shape, self.stride(), self.storage_offset()

    def _refuse_change(self) -> NoReturn:
        raise ShardingError(
            f"{self._packed.shard.name} is quantised and sharded, and cannot be changed in place."
            " Use load_state_dict, or change it before the Trainer starts."
        )

    def tolist(self) -> Any:
        return self.clone().tolist()

    def as_class(self, kind: type) -> "Part":
        """The same, as an instance of a Parameter subclass too."""
        with _torch.without_modes():
            like = self._over(_meta_bytes(self._packed))
        return Part.__new__(_both(kind), self._packed, like)

    def __deepcopy__(self, memo: dict[int, object]) -> "Part":
        with _torch.without_modes():
            like = self._over(_meta_bytes(self._packed))
        twin = memo[id(self)] = Part.__new__(type(self), copy.deepcopy(self._packed, memo), like)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse("pickle", self._packed.shard.name)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, sharded)"


def _on_values(func: Function, args: Args, kwargs: Kwargs) -> Any:
    for written in trees.leaves(_torch.written_arguments(func, args, kwargs), Part):
        written._refuse_change()
    wholes: dict[int, Tensor] = {}

    def read(part: Part) -> Tensor:
        if (key := id(part._packed)) not in wholes:
            wholes[key] = whole_value(part._packed)
        return part._over(wholes[key])

    args, kwargs = trees.mapped((args, kwargs), Part, read)
    return func(*args, **kwargs)


@cache
def _both(kind: type) -> type[Part]:
    """Libraries know it by its name. Its own `to` would make a new one of real memory."""
    return type(kind.__name__, (Part, kind), {"to": Tensor.to, "__module__": kind.__module__})


def _meta_bytes(packed: Sharded) -> Tensor:
    rows, width = packed.shard.layout.shape
    return torch.empty(rows * width, dtype=torch.uint8, device="meta")
