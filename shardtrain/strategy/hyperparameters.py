"""`save_hyperparameters()` keeps every argument, a network among them."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities import apply_to_collection
from torch import nn

from shardtrain.tensor.sharded import Sharded

_KEY = LightningModule.CHECKPOINT_HYPER_PARAMS_KEY


def without_sharded_hyperparameters(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A sharded module cannot be pickled, and its weights are in the checkpoint already."""
    values = checkpoint.get(_KEY)
    if not isinstance(values, dict) or not (names := _sharded(values)):
        return checkpoint
    rank_zero_warn(
        f"The hyperparameters {names} are sharded modules, so checkpoints hold only their weights."
        f" Pass them to load_from_checkpoint, and call save_hyperparameters(ignore={names})."
    )
    return {**checkpoint, _KEY: {name: values[name] for name in values if name not in names}}


def _sharded(values: Mapping[str, Any]) -> list[str]:
    names = []
    for name, value in values.items():
        modules: list[nn.Module] = []
        apply_to_collection(value, nn.Module, modules.append, allow_frozen=True)
        if any(isinstance(p, Sharded) for module in modules for p in module.parameters()):
            names.append(name)
    return names
