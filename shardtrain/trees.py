"""Walks nested values: arguments, batches, outputs and checkpoints.

Dicts, lists, tuples and deques are entered, and other objects where `through` says so.
Nothing is changed in place. A container in which nothing changes is returned as it is, and any
other keeps its type and its attributes.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeAlias, TypeVar

from shardtrain.errors import ShardingError

T = TypeVar("T")
Tree: TypeAlias = Any
Path = tuple[Any, ...]
Kind = type[T] | tuple[type[T], ...]
Through = Callable[[object], bool] | None
MAX_DEPTH = 100
CONTAINERS = (dict, list, tuple, deque)


def records(value: object) -> bool:
    """For `through`: what models and loaders return in place of a dict."""
    return isinstance(value, Mapping) or (is_dataclass(value) and not isinstance(value, type))


def leaves(tree: Tree, kind: Kind[T], through: Through = None) -> Iterator[T]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, CONTAINERS) or (through and through(tree)):
        for _, item in items(tree):
            yield from leaves(item, kind, through)


def mapped(
    tree: Tree,
    kind: Kind[T],
    change: Callable[[T], object],
    through: Through = None,
    only: Through = None,
) -> Tree:
    """With `change` applied to each leaf of this kind. `only` narrows what is entered."""
    if isinstance(tree, kind):
        return change(tree)
    is_container = isinstance(tree, CONTAINERS) or (through and through(tree))
    if not is_container or (only and not only(tree)):
        return tree
    changes = {}
    for key, old in items(tree):
        if (new := mapped(old, kind, change, through, only)) is not old:
            changes[key] = new
    return replaced(tree, changes) if changes else tree


def rebuild(tree: Tree, change: Callable[[Tree, Path], Tree], path: Path = ()) -> Tree:
    """Apply `change` to a checkpoint from the top down, entering what it returns as it is."""
    if (changed := change(tree, path)) is not tree or not isinstance(tree, CONTAINERS):
        return changed
    if len(path) > MAX_DEPTH:
        raise ShardingError(
            f"checkpoint[{path[0]!r}] contains itself, or is nested over {MAX_DEPTH} levels deep."
            " Save something flatter."
        )
    pairs = ((key, old, rebuild(old, change, (*path, key))) for key, old in items(tree))
    changes = {key: new for key, old, new in pairs if new is not old}
    return replaced(tree, changes) if changes else tree


def snapshot(tree: Tree, through: Callable[[object], bool], seen: dict[int, Tree]) -> Tree:
    """A copy that shares only its leaves, which may hold cycles. `seen` gets all that it holds."""
    if id(tree) not in seen:
        seen[id(tree)] = tree
        if type(tree) is tuple:
            seen[id(tree)] = tuple(snapshot(item, through, seen) for item in tree)
        elif type(tree) in (list, dict) or through(tree):
            try:
                seen[id(tree)] = duplicate = copy.copy(tree)
            except TypeError:  # modules, locks, open files
                return tree
            table = duplicate if type(tree) in (list, dict) else vars(duplicate)
            for key, item in list(items(table)) if duplicate is not tree else ():
                table[key] = snapshot(item, through, seen)
    return seen[id(tree)]


def items(tree: Tree) -> Iterable[tuple[Any, Tree]]:
    if isinstance(tree, (list, tuple, deque)):
        return enumerate(tree)
    if isinstance(tree, Mapping):
        return tree.items()
    if hasattr(tree, "__dict__"):
        return vars(tree).items()
    return ((field.name, getattr(tree, field.name, None)) for field in fields(tree))


def replaced(tree: Tree, changes: dict[Any, Tree]) -> Tree:
    """A copy with other values at these keys, indices or attributes."""
    # torch.fx hands its functions lists that refuse writes. By name, so as not to import torch.
    if isinstance(tree, tuple) or type(tree).__name__ == "immutable_list":
        members = [changes.get(index, old) for index, old in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(members)
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return type(tree)({**tree, **changes})  # type: ignore[call-arg]
    result = copy.copy(tree)
    for key, new in changes.items():
        if isinstance(result, (list, deque, MutableMapping)):
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # it may be frozen
    return result
