"""Addresses and storages. None that is handed out is unsafe to follow, or loses a write."""

import ctypes
from functools import total_ordering
from typing import NoReturn, cast

import torch
from torch import Tensor

from shardtrain.errors import ShardingError
from shardtrain.tensor import loans
from shardtrain.tensor.loans import ADDRESSES, LentAddress
from shardtrain.tensor.ops.names import functions
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.shard import LocalShard
from shardtrain.tensor.sharded import Sharded


def _identity(shard: LocalShard) -> int:
    """Above every real address, and far enough from the next for any tensor to fit between."""
    return id(shard) << 64


@total_ordering
class Address:
    """Of a tensor that no rank holds whole. Libraries compare addresses to find tied weights, which
    costs nothing. To follow one gathers the tensor. It is no int, so nothing can do so unseen."""

    def __init__(self, shard: LocalShard, offset: int = 0) -> None:
        self._shard, self._offset = shard, offset
        self._key = _identity(shard) + offset

    def __eq__(self, other: object) -> bool:
        return bool(self._key == getattr(other, "_key", other))

    def __lt__(self, other: object) -> bool:
        return bool(self._key < getattr(other, "_key", cast(int, other)))

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, offset: int) -> "Address":
        return Address(self._shard, self._offset + offset)

    __radd__ = __add__

    def __mod__(self, alignment: int) -> int:
        return self._offset % alignment

    def __index__(self) -> int:
        with torch.no_grad():
            whole = self._shard.owner.call_gathered(Tensor.data_ptr, (Sharded(self._shard),), {})
        return int(whole) + self._offset

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(int(self))

    def __repr__(self) -> str:
        return f"<address of {self._shard.name} + {self._offset}>"


class _KeyedAddress(LentAddress):
    """A real one that compares like an `Address`, since optimizers key their state by it."""

    _key: int

    def __eq__(self, other: object) -> bool:
        return bool(self._key == getattr(other, "_key", other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key)


@register(*ADDRESSES)
def _address(func: Function, args: Args, kwargs: Kwargs) -> object:
    shard = args[0].shard
    if shard.is_inside_unit:
        return NotImplemented
    if not loans.audits or not args[0].numel():
        return Address(shard)
    whole = shard.owner.call_gathered(func, args, kwargs)  # every rank's optimizer does the same
    address = _KeyedAddress(whole, whole.read)
    address._key = _identity(shard)
    return address


class _Storage:
    """Answers what libraries ask in order to find ties and sizes."""

    def __init__(self, tensor: Sharded, unit: int) -> None:
        self._shard, self._unit = tensor.shard, unit
        self.device, self._nbytes = tensor.device, tensor.nbytes

    def data_ptr(self) -> Address:
        return Address(self._shard)

    def nbytes(self) -> int:
        return self._nbytes

    def size(self) -> int:
        return self._nbytes // self._unit

    __len__ = size

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ShardingError(
            f"{self._shard.name} is sharded, so it has no storage to ask for {name}. Take its"
            " whole value on every rank with p.detach()[...], or this rank's memory from"
            " p.local_shards(). To export or trace a model, build it again and load"
            " shardtrain.full_state_dict(module) into it."
        )


@register(*functions("untyped_storage storage"))
def _storage(func: Function, args: Args, kwargs: Kwargs) -> object:
    return _Storage(args[0], 1 if func is Tensor.untyped_storage else args[0].element_size())
