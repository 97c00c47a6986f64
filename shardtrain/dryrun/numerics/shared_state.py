"""Python state that simulated stages share, as threads, and real ones would not.

A block could pass something to the next stage through it, and the simulation would not notice.
"""

import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from inspect import isclass, isfunction, ismethod, ismodule
from itertools import islice
from sys import modules
from types import CellType, CodeType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.dryrun import places

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_MOST_ITEMS = 1000  # of one container, which may be a dataset
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
Part = tuple[str, object]


class SharedState:
    """Owns a record of all that two copies of a model have in common, in their users' own code."""

    def __init__(self, one: nn.Module, other: nn.Module) -> None:
        theirs = _reachable(other)
        shared = [found for key, found in _reachable(one).items() if key in theirs]
        self._states = [(name, value, _state(value)) for name, value in shared]

    def changed(self) -> str | None:
        """The name of something that is not as it was."""
        for name, value, before in self._states:
            now = _state(value)
            for key in {**before, **now}:
                if key not in before or key not in now or not _is_same(before[key], now[key]):
                    return key if isclass(value) or isfunction(value) or ismodule(value) else name
        return None


def _is_same(one: tuple[object, int], other: tuple[object, int]) -> bool:
    return one[0] is other[0] and one[1] == other[1]


def _state(value: Any) -> dict[str, tuple[object, int]]:
    if isinstance(value, Tensor):
        with _torch.without_function_handlers():
            return {"": (None, _torch.version_of(value))}
    if isinstance(value, _LOCKS):  # another stage would wait for it, and no stage could run
        return {"": (None, hash(repr(value)))}
    size = len(value) if isinstance(value, dict | list | set | deque) else 0
    return {"": (None, size)} | {name: (part, 0) for name, part in _parts(value)}


def _reachable(root: nn.Module) -> dict[int, Part]:
    found: dict[int, Part] = {}
    pending: list[Part] = [("the module", root)]
    while pending:
        name, value = pending.pop()
        if id(value) not in found and ((parts := list(_parts(value))) or _can_change(value)):
            found[id(value)] = name, value
            pending += [(name if key.isdigit() else key, part) for key, part in parts]
    return found


def _can_change(value: object) -> bool:
    return isinstance(value, (dict, list, set, deque, Tensor, SimpleNamespace, *_LOCKS))


def _parts(value: Any) -> Iterator[Part]:
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        yield from ((str(n), item) for n, item in enumerate(islice(items, _MOST_ITEMS)))
    elif isinstance(value, partial):
        yield from (("0", value.func), ("1", value.args), ("2", value.keywords))
    elif ismethod(value) or isinstance(value, staticmethod | classmethod):
        yield "0", value.__func__
    elif isfunction(value):
        yield from _used_by(value)
    elif ismodule(value):
        if _is_users(getattr(value, "__file__", None) or ""):
            own = vars(value).items()
            yield from ((f"{value.__name__}.{k}", v) for k, v in own if not k.startswith("__"))
    elif isclass(value):
        if _is_users(getattr(modules.get(value.__module__), "__file__", None) or ""):
            yield from (
                (f"{value.__name__}.{k}", v) for k, v in vars(value).items() if k != "forward"
            )
            yield from ((str(n), base) for n, base in enumerate(value.__bases__))
    elif isinstance(value, nn.Module | SimpleNamespace) or _is_users_object(value):
        yield from vars(value).items()
        yield "0", type(value)
        if isinstance(value, nn.Module):  # which the dry run wraps
            yield "1", _unwrapped(type(value).forward)


def _unwrapped(function: Callable[..., object]) -> object:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for one in inner for name in _names_in(one))]


def _used_by(function: Any) -> Iterator[Part]:
    code = function.__code__
    if _is_users(code.co_filename):
        yield from (
            (n, function.__globals__[n]) for n in _names_in(code) if n in function.__globals__
        )
        cells: tuple[CellType, ...] = function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if cell != CellType():
                yield name, cell.cell_contents


def _is_users_object(value: object) -> bool:
    file = getattr(modules.get(type(value).__module__), "__file__", None)
    return (
        hasattr(value, "__dict__") and not ismodule(value) and bool(file) and _is_users(str(file))
    )


def _is_users(file: str) -> bool:
    return bool(file) and places.owner_of_file(file) == "user" and not file.startswith(_INSTALLED)
