"""The record of a construction: which operations wrote which memory, in which order.

Writes are kept per storage, not per tensor, so views and `.data` need no record of their own.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardtrain._torch import Operator
from shardtrain.init.constants import Constant
from shardtrain.init.draws import Draw, Draws

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_clock = count()


def now() -> int:
    """A time that is later than everything recorded so far."""
    return next(_clock)


class Recorder(Protocol):
    """A `deferred_init()` block, which goes on recording for its tensors after it has ended."""

    draws: Draws

    def dispatch_later(self, func: Operator, args: Arguments, kwargs: Keywords) -> object: ...

    def place_of(self, tensor: Tensor) -> "View": ...


@dataclass(eq=False)
class Storage:
    """Memory that does not exist yet. What no step writes reads as zeros."""

    meta: torch.UntypedStorage
    device: torch.device  # where an ordinary build would have put it
    recorder: Recorder
    made_in_block: bool
    is_weight: bool = False
    writes: list["Step"] = field(default_factory=list, repr=False)
    real: torch.UntypedStorage | None = field(default=None, repr=False)  # once it has to exist


class View(NamedTuple):
    """A tensor's place in a storage."""

    storage: Storage
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def like(cls, tensor: Tensor, storage: Storage) -> "View":
        offset = int(tensor.storage_offset())
        return cls(storage, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def over(self, memory: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        return tensor.set_(memory, self.offset, self.shape, self.stride)

    @property
    def fills_storage(self) -> bool:
        """True if writing this view leaves no byte of the storage as it was."""
        elements = 1
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and stride != elements:
                return False
            elements *= size
        return elements * self.dtype.itemsize == self.storage.meta.nbytes()


OPERANDS: tuple[type[View | Constant], ...] = (View, Constant)


@dataclass(eq=False, kw_only=True)
class Step:
    """One operation, with `OPERANDS` in place of its tensor arguments."""

    func: Callable[..., object]
    args: Arguments
    kwargs: Keywords = field(default_factory=dict)
    reads: list[Storage] = field(default_factory=list)  # those it writes too, unless all of one
    results: list[View | None]  # None where the result is an argument or no tensor
    draw: Draw | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    time: int = field(default_factory=now)


def last_write(storage: Storage, before: int) -> Step | None:
    index = bisect_left(storage.writes, before, key=lambda step: step.time)
    return storage.writes[index - 1] if index else None


def steps_behind(storage: Storage) -> list[Step]:
    """Everything that a storage's present contents depend on, in order."""
    needed: set[Step] = set()
    pending = [(storage, now())]
    while pending:
        step = last_write(*pending.pop())
        if step is not None and step not in needed:
            needed.add(step)
            pending.extend((read, step.time) for read in step.reads)
    return sorted(needed, key=lambda step: step.time)
