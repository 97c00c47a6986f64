"""Packages that only some jobs need."""

import importlib
from types import ModuleType

from shardtrain.errors import ConfigError

_MODULES = {"submitit": "hydra_plugins.hydra_submitit_launcher"}
_PACKAGES = {"submitit": "hydra-submitit-launcher"}


def require(extra: str, key: str) -> ModuleType:
    """Import what shardtrain's `extra` installs. `key` is the setting that needs it."""
    module, package = _MODULES.get(extra, extra), _PACKAGES.get(extra, extra)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or "?"):
            raise  # it is installed, and broken
        raise ConfigError(
            f"{key}: needs {package}, which is the extra shardtrain[{extra}]. "
            f"Install it: pip install {package}"
        ) from None
