"""`save_hyperparameters()` keeps every argument, a network among them."""

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from shardtrain import trees
from shardtrain.strategy.internals import Checkpoint
from shardtrain.tensor.sharded import Sharded

_KEY = LightningModule.CHECKPOINT_HYPER_PARAMS_KEY


def without_sharded_hyperparameters(checkpoint: Checkpoint) -> Checkpoint:
    """A sharded module cannot be pickled, and its weights are in the checkpoint already."""
    values = checkpoint.get(_KEY)
    if not isinstance(values, dict) or not (names := [n for n in values if _is_sharded(values[n])]):
        return checkpoint
    rank_zero_warn(
        f"The hyperparameters {names} are sharded modules, so checkpoints hold only their weights."
        f" Pass them to load_from_checkpoint, and call save_hyperparameters(ignore={names})."
    )
    return {**checkpoint, _KEY: {name: values[name] for name in values if name not in names}}


def _is_sharded(value: object) -> bool:
    modules = trees.leaves(value, nn.Module, trees.records)
    return any(isinstance(p, Sharded) for module in modules for p in module.parameters())
