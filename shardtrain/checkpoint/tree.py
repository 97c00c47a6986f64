"""Walking the nested containers that a checkpoint is made of."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

from shardtrain.errors import ShardingError

Path = tuple[Any, ...]
MAX_DEPTH = 100


def rebuild(value: Any, change: Callable[[Any, Path], Any], path: Path = ()) -> Any:
    """Apply `change` from the top down, entering only the containers that it returns as they are.

    The original is left alone, and containers keep their type and attributes.
    """
    if (changed := change(value, path)) is not value:
        return changed
    if not isinstance(value, dict | list | tuple | deque):
        return value
    if len(path) > MAX_DEPTH:
        raise ShardingError(
            f"checkpoint[{path[0]!r}] contains itself, or is nested over {MAX_DEPTH} levels deep."
            " Save something flatter."
        )
    items = value.items() if isinstance(value, dict) else enumerate(value)
    pairs = ((key, old, rebuild(old, change, (*path, key))) for key, old in items)
    changes = {key: new for key, old, new in pairs if new is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        members = [changes.get(index, old) for index, old in enumerate(value)]
        return getattr(value, "_make", type(value))(members)
    result = copy.copy(value)
    for key, new in changes.items():
        result[key] = new
    return result
