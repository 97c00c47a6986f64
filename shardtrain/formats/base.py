"""What sharding must know of a format, and where its parts lie in one tensor of bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

Parts = dict[str, Tensor]
AsClass = Callable[[type, Tensor], Any]  # makes a tensor an instance of a Parameter subclass
# Bytes. Each part starts a row, so kernels find it aligned, and no rank holds half an element.
ROW = 64


class Format(ABC):
    """The settings of one weight. It holds no tensor, and equals that of a weight stored alike."""

    # Small parts that the library reads in `state_dict()`, which must not communicate.
    on_every_rank: ClassVar[tuple[str, ...]] = ()
    # Whether autograd would keep a dequantised copy until backward.
    saves_dequantised: ClassVar[bool] = False

    @abstractmethod
    def assemble(self, layer: nn.Module, parts: Parts, as_class: AsClass) -> Tensor:
        """The library's own object over these parts. The layer's references to parts follow."""

    @abstractmethod
    def parts_in(self, state: Mapping[str, Any], prefix: str, leaf: str) -> Parts:
        """Out of a state dict. Raises ValueError if that was quantised in another way."""

    def keeps_rows_apart(self, layer: nn.Module) -> bool:
        """Whether the layer's output for each row of its input depends on no other row."""
        return isinstance(layer, nn.Linear)

    def with_fixed_sizes(self, layer: nn.Module) -> AbstractContextManager[None]:
        """Around a forward that is only measured, in which no size may depend on a value."""
        return nullcontext()


class Field(NamedTuple):
    """A tensor's place among the bytes of a packed weight."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + prod(self.shape) * self.dtype.itemsize


def fields_of(parts: Parts) -> dict[str, Field]:
    fields, start = {}, 0
    for name, part in parts.items():
        fields[name] = Field(part.dtype, tuple(part.shape), start)
        start = _rows(fields[name].stop) * ROW
    return fields


def packed_shape(parts: Parts) -> tuple[int, int]:
    return _rows(max(field.stop for field in fields_of(parts).values())), ROW


def packed(parts: Parts) -> Tensor:
    """All the parts' bytes, in new memory."""
    device, pieces = next(iter(parts.values())).device, []
    for part in parts.values():
        own = part.detach().contiguous().view(-1).view(torch.uint8).to(device)
        pieces += [own, torch.zeros(-len(own) % ROW, dtype=torch.uint8, device=device)]
    return torch.cat(pieces).view(-1, ROW)


def _rows(size: int) -> int:
    return -(-size // ROW)
