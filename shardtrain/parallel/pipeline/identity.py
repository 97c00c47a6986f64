"""A table by tensors, which is looked into several times for each operation of a step."""

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

from torch.utils.weak import WeakIdRef

K = TypeVar("K")
V = TypeVar("V")


class ByIdentity(Generic[K, V]):
    """Owns an entry for as long as its key lives. Unlike torch's, a look-up makes no object."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[WeakIdRef, V]] = {}

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def __setitem__(self, key: K, value: V) -> None:
        when_gone = partial(_drop, weakref.ref(self), id(key))
        self._entries[id(key)] = WeakIdRef(key, when_gone), value

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> list[tuple[K, V]]:
        entries = list(self._entries.copy().values())
        return [(key, value) for held, value in entries if (key := held()) is not None]

    def clear(self) -> None:
        self._entries.clear()


def _drop(table: "weakref.ref[ByIdentity[Any, Any]]", key: int, _: object) -> None:
    if (found := table()) is not None:
        found._entries.pop(key, None)
