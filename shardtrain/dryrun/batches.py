"""The tensors in a batch, whatever holds them."""

import copy
from collections.abc import Callable
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    with_tensors(batch, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def with_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    """Also inside the user's own batch classes."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        duplicate = copy.copy(leaf)
        vars(duplicate).update(with_tensors(dict(vars(leaf)), change))
        return duplicate

    return apply_to_collection(batch, (Tensor, _Holder), visit, allow_frozen=True)


class _HoldsTensors(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return any(isinstance(item, Tensor) for item in getattr(value, "__dict__", {}).values())


class _Holder(metaclass=_HoldsTensors):
    """Any object with a tensor among its attributes."""


def all_equal(batches: list[Any]) -> bool:
    first, *others = map(tensors_in, batches)
    return all(
        len(own) == len(first)
        and all(
            a.shape == b.shape and a.allclose(b, 0, 0, True)
            for a, b in zip(own, first, strict=True)
        )
        for own in others
    )
