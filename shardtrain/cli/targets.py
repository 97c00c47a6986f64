"""Builds the objects that a config names with `_target_`, after checking their arguments."""

import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from shardtrain.errors import ConfigError
from shardtrain.plan import values

Target = Callable[..., object]
Settings = dict[str, Any]

_HYDRA_KEYS = {"_target_", "_partial_", "_recursive_", "_convert_", "_args_"}
_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
# Only these annotations are relied on: a user's own may be loose, as in `lr: int = 0.1`.
_TYPED_PACKAGES = ("shardtrain.", "lightning.")


def build(key: str, settings: Settings, **extra: object) -> Any:
    """`settings` is plain data. A fault inside the user's own constructor keeps its traceback."""
    target = locate(key, settings)
    arguments = {name: value for name, value in settings.items() if name not in _HYDRA_KEYS}
    checked = check_arguments(key, target, arguments)
    if not settings.keys() & {"_partial_", "_args_"}:
        _require_complete(key, target, {*arguments, *extra})
    try:
        return hydra.utils.instantiate({"_convert_": "all", **settings, **checked}, **extra)
    except InstantiationException as error:
        cause = error.__cause__
        if isinstance(cause, MisconfigurationException) or "Error in call" not in str(error):
            raise ConfigError(f"{key}: {cause or error}") from None
    raise cause or ConfigError(f"{key}: cannot be built.")


def locate(key: str, settings: object) -> Target:
    path = settings.get("_target_") if isinstance(settings, Mapping) else None
    if not isinstance(path, str):
        raise ConfigError(
            f"{key}: names no class. Set {key}._target_, or check the key's spelling."
        )
    if os.getcwd() not in sys.path:  # as under `python -m`, and unlike an installed script
        sys.path.insert(0, os.getcwd())
    try:
        target = hydra.utils.get_object(path)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise ConfigError(
            f"{key}._target_: cannot import {path} ({type(cause).__name__}: {cause}). "
            "Give module.Class, from the working directory or an installed package."
        ) from None
    if not callable(target):
        raise ConfigError(f"{key}._target_: {path} is not a class. Give module.Class.")
    return target


def check_arguments(key: str, target: Target, given: Settings) -> Settings:
    parameters = parameters_of(target)
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for name in given.keys() - parameters.keys():
            fix = values.suggestion(str(name), parameters) if parameters else "Remove it."
            raise ConfigError(f"{key}.{name}: {_name(target)} takes no such argument. {fix}")
    if not getattr(target, "__module__", "").startswith(_TYPED_PACKAGES):
        return given
    return {
        name: _typed(f"{key}.{name}", value, getattr(parameters.get(name), "annotation", object))
        for name, value in given.items()
    }


def parameters_of(target: Target) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):  # a built-in, which may take anything
        return {"": inspect.Parameter("anything", inspect.Parameter.VAR_KEYWORD)}


def _require_complete(key: str, target: Target, given: set[str]) -> None:
    for name, p in parameters_of(target).items():
        variable = p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        if p.default is p.empty and not variable and name not in given:
            raise ConfigError(f"{key}.{name}: {_name(target)} needs it. Add {key}.{name}=VALUE.")


def _typed(key: str, value: object, annotation: object) -> object:
    """The value, if it suits an annotation that is made of scalars alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    if type(value) in kinds or not all(kind in _SCALARS or kind is type(None) for kind in kinds):
        return value
    expected = values.listed(_SCALARS.get(kind, "null") for kind in kinds)
    if type(value) is str and {int, float} & set(kinds):  # as ${oc.env:NAME} gives it
        return _typed(key, values.number(key, value, expected), annotation)
    if type(value) is float and int in kinds and value.is_integer():  # such as 1e5
        return int(value)
    if type(value) is int and (float in kinds or str in kinds):  # such as a folder named 2024
        return value if float in kinds else str(value)
    if bool in kinds and (answer := values.truth(value)) is not None:
        return answer
    raise values.wrong(key, value, expected)


def _name(target: Target) -> str:
    return getattr(target, "__name__", "it")
