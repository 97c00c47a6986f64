"""Lightning is published twice: as `lightning.pytorch`, and as `pytorch_lightning`.

The two have the same code but no class in common, so a plain `isinstance` silently misses the
other's objects. We import the first, and look names up in the second once the user has imported it.
"""

import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TypeGuard, TypeVar, cast

import lightning.pytorch as pl
from lightning.pytorch.strategies import ParallelStrategy

from shardtrain.errors import ConfigError

T = TypeVar("T")
STANDALONE = "pytorch_lightning"
_STANDALONE_NAMES = {"lightning.pytorch": STANDALONE, "lightning.fabric": "lightning_fabric"}
_RELEASE = ".".join(pl.__version__.split(".")[:2])


def imported() -> list[ModuleType]:
    """Not another release of `pytorch_lightning`, whose private names may differ."""
    standalone = sys.modules.get(STANDALONE)
    matches = getattr(standalone, "__version__", "").startswith(f"{_RELEASE}.")
    return [pl, standalone] if standalone and matches else [pl]


def package_of(value: object) -> ModuleType:
    """Of a Trainer, a module, a callback or the like. A package is its own."""
    if isinstance(value, ModuleType):
        return value
    if all(kind.__module__.partition(".")[0] != STANDALONE for kind in type(value).__mro__):
        return pl
    standalone = sys.modules[STANDALONE]
    if standalone not in imported():
        raise ConfigError(
            f"{type(value).__name__} comes from pytorch_lightning {standalone.__version__}, and"
            f" sharding needs {_RELEASE}. Change `import pytorch_lightning` to `import"
            f" lightning.pytorch`, or install pytorch-lightning=={pl.__version__}."
        )
    return standalone


def matching(original: T, value: object) -> T:
    """One of `lightning`'s modules, classes or functions, as the package of `value` has it."""
    return original if package_of(value) is pl else cast(T, _standalone(original))


def either(*kinds: type[T]) -> tuple[type[T], ...]:
    """These classes of `lightning` in both packages, for `isinstance` and `except`."""
    return tuple(matching(kind, package) for kind in kinds for package in imported())


def is_a(value: object, kind: type[T]) -> TypeGuard[T]:
    return isinstance(value, either(kind))


def instances(values: Iterable[object], kind: type[T]) -> list[T]:
    return [value for value in values if is_a(value, kind)]


def adapt(strategy: ParallelStrategy, value: object) -> None:
    """Make the strategy inherit Lightning's part of it from the package of `value`.

    That part wraps optimizers and checks the module's type, each with its own package's classes.
    """
    if matching(ParallelStrategy, value) not in type(strategy).__mro__:
        strategy.__class__ = _adapted(type(strategy))


@cache
def _adapted(kind: type) -> type:
    # Deriving from both puts the standalone class ahead of `kind`'s own base, and behind `kind`.
    base = type(
        "ParallelStrategy", (cast(type, _standalone(ParallelStrategy)), ParallelStrategy), {}
    )
    return type(kind.__name__, (kind, base), {"__module__": kind.__module__})


@cache
def _standalone(original: ModuleType | type) -> object:
    name = original.__name__ if isinstance(original, ModuleType) else original.__module__
    for ours, theirs in _STANDALONE_NAMES.items():
        name = name.replace(ours, theirs)
    module = import_module(name)
    return module if isinstance(original, ModuleType) else getattr(module, original.__name__)
