"""Finds the several callables under which torch offers one operation."""

import torch
from torch import Tensor

from shardtrain.tensor.registry import Function


def functions(names: str) -> list[Function]:
    """The functions and methods with these names, in whichever forms this torch has."""
    found = (getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor))
    return [func for func in found if callable(func) and not isinstance(func, type)]


def getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split() if hasattr(Tensor, name)]


def setters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__set__ for name in names.split() if hasattr(Tensor, name)]
