"""A queued block runs after later steps have begun, and must see itself as its own step left it."""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import nn

from shardtrain import _torch
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline import arguments
from shardtrain.parallel.pipeline.writes import version_of
from shardtrain.tensor.shard import Function

Table = dict[Any, Any]
Changes = list[tuple[Table, Any, Any]]  # table, key and another value
_MISSING = object()


class Attributes:
    """Owns the record of which attributes one block sets itself.

    All others, with its hooks and the objects that it holds, are put back while a queued call runs.
    No attribute may be set from both sides.
    """

    def __init__(self, block: str) -> None:
        self._block = block
        self._own: dict[tuple[int, Any], tuple[Table, Any]] = {}  # with what it has left there
        self._buffer_versions: dict[int, int] = {}
        self._queued = 0

    def as_they_are_now(
        self, modules: list[nn.Module], call: Function, *, is_awaited: bool
    ) -> Function:
        self._check(modules)
        self._queued += 1
        then = _snapshot(_tables(modules))

        def run(*args: Any, **kwargs: Any) -> Any:
            self._check(modules)
            by_others = [c for c in _changes(then) if (id(c[0]), c[1]) not in self._own]
            undo = _apply(by_others)
            before = _snapshot(table for table, _ in then)
            try:
                result = call(*args, **kwargs)
                self._note(_changes(before), is_awaited)
            finally:
                _apply(undo)
                self._queued -= 1
            self._buffer_versions = _buffer_versions(modules)
            return result

        return run

    def _note(self, changes: Changes, is_awaited: bool) -> None:
        for table, key, _ in changes:
            if not is_awaited and (id(table), key) not in self._own:
                refuse_late_change(self._block, str(key))
            self._own[id(table), key] = table, table.get(key, _MISSING)

    def _check(self, modules: list[nn.Module]) -> None:
        found = [
            str(key)
            for (_, key), (table, value) in self._own.items()
            if table.get(key, _MISSING) is not value
        ]
        earlier, self._buffer_versions = self._buffer_versions, _buffer_versions(modules)
        if self._queued and any(self._buffer_versions.get(k, n) != n for k, n in earlier.items()):
            found.append("a buffer")
        if found:
            raise ShardingError(
                f"{found[0]} in {self._block} is changed from outside the block, whose calls the"
                " interleaved schedule runs later. Pass the value as an argument, or set"
                " sharding.pipeline.schedule to 1f1b."
            )


def refuse_late_change(block: str, what: str) -> NoReturn:
    raise ShardingError(
        f"{block} sets {what}, which its first call did not, and the interleaved schedule has let"
        " the step go on by then. Keep the value in a buffer, or set sharding.pipeline.schedule to"
        " 1f1b."
    )


def _tables(modules: list[nn.Module]) -> list[Table]:
    held = [
        v if isinstance(v, dict) else vars(v)
        for v in arguments.held_by(modules)
        if not isinstance(v, list)
    ]
    return [*held, *(table for module in modules for table in _torch.tables_of(module))]


def _snapshot(tables: Iterable[Table]) -> list[tuple[Table, Table]]:
    return [(table, dict(table)) for table in tables]


def _changes(snapshot: list[tuple[Table, Table]]) -> Changes:
    """That would lead back to it."""
    return [
        (table, key, old.get(key, _MISSING))
        for table, old in snapshot
        if (table or old) and list(map(id, table.values())) != list(map(id, old.values()))
        for key in {**old, **table}
        if table.get(key, _MISSING) is not old.get(key, _MISSING)
    ]


def _apply(changes: Changes) -> Changes:
    """Returns those that undo them."""
    undo = [(table, key, table.get(key, _MISSING)) for table, key, _ in changes]
    for table, key, value in changes:
        if value is _MISSING:
            table.pop(key, None)
        else:
            table[key] = value
    return undo


def _buffer_versions(modules: list[nn.Module]) -> dict[int, int]:
    buffers = (buffer for module in modules for buffer in module._buffers.values())
    return {id(buffer): version_of(buffer) for buffer in buffers if buffer is not None}
