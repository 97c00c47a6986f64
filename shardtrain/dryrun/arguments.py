"""Walks an operator's arguments and results, faster than torch's pytrees do."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(v, kind, change) for v in value)
    return value
