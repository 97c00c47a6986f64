"""Tells which writes are those of `torch.nn.init`, whose random draws need not agree between ranks.

`orthogonal_` and `sparse_` have no dispatch and no helper to wrap, and may be imported by name. But
each initialiser looks up its module's `torch` when it is called, and writes either under that
one's `no_grad` or through its `handle_torch_function`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch


class _Running(threading.local):
    def __init__(self) -> None:
        self.count = 0  # not on the class, where torch.compile's guard for it fails


running = _Running()


def watch() -> None:
    """On plain tensors the initialisers do exactly what they did."""
    vars(torch.nn.init)["torch"] = _WATCHED


@contextmanager
def _initialising() -> Iterator[None]:
    running.count += 1
    try:
        yield
    finally:
        running.count -= 1


@contextmanager
def _no_grad() -> Iterator[None]:
    with _initialising(), torch.no_grad():
        yield


def _handle_torch_function(*args: Any, **kwargs: Any) -> Any:
    with _initialising():
        return torch.overrides.handle_torch_function(*args, **kwargs)


def _like(module: ModuleType, **changed: object) -> ModuleType:
    twin = ModuleType(module.__name__)
    vars(twin).update(changed, __getattr__=partial(getattr, module))
    return twin


_OVERRIDES = _like(torch.overrides, handle_torch_function=_handle_torch_function)
_WATCHED = _like(torch, no_grad=_no_grad, overrides=_OVERRIDES)
