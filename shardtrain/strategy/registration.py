"""Makes the strategy known to Lightning, and to `pytorch_lightning` if that is ever imported.

Lightning looks for checkpoints in two ways before any hook of ours could run, so those are replaced
for good. For other strategies and other files, the replacements call Lightning's own.
"""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import lightning.pytorch as pl
import torch
import wrapt

from shardtrain.checkpoint import find, pickles
from shardtrain.checkpoint.export import whole_checkpoint
from shardtrain.strategy import internals, model_checkpoint, packages
from shardtrain.strategy.ema import ShardedEMA
from shardtrain.strategy.internals import Checkpoint
from shardtrain.strategy.launcher import Launcher
from shardtrain.strategy.ranks import MeshStrategy
from shardtrain.strategy.strategy import ShardedStrategy


def register() -> None:
    _register_with(pl)
    wrapt.register_post_import_hook(_register_with_standalone, packages.STANDALONE)


def _register_with(package: ModuleType) -> None:
    package.strategies.StrategyRegistry.register(
        "sharded", ShardedStrategy, "Parameters as ShardedTensors", override=True
    )
    if package in packages.imported():
        load, parse = internals.load_file.get(package), internals.parse_ckpt_path.get(package)

        def parse_ckpt_path(
            connector: Any, state_fn: object, ckpt_path: object, *args: object, **kwargs: object
        ) -> object:
            return parse(
                connector, state_fn, _resolved(connector.trainer, ckpt_path), *args, **kwargs
            )

        internals.load_file.set(package, partial(_load, load))
        internals.parse_ckpt_path.set(package, parse_ckpt_path)


def _register_with_standalone(package: ModuleType) -> None:
    """A release that we do not support takes the strategy too, which then says what to change."""
    if not hasattr(getattr(package, "strategies", None), "StrategyRegistry"):
        return  # someone else's import must not fail
    _register_with(package)
    package.strategies.ParallelStrategy.register(MeshStrategy)
    if package in packages.imported():
        # After Ctrl-C it kills the other ranks only if it knows the launcher's class.
        packages.matching(internals.ScriptLauncher, package).register(Launcher)
        ShardedEMA.__bases__ += (package.Callback,)  # or it could be passed only in a list


def _load(
    load: Callable[..., Checkpoint],
    source: object,
    map_location: object = None,
    weights_only: bool | None = None,
) -> Checkpoint:
    """For `load_from_checkpoint`."""
    if not isinstance(source, str | os.PathLike) or not find.is_sharded(source):
        return load(source, map_location=map_location, weights_only=weights_only)
    device = map_location if isinstance(map_location, str | torch.device) else "cpu"
    return whole_checkpoint(source, device, trusted=pickles.trusts(weights_only))


def _resolved(trainer: pl.Trainer, ckpt_path: object) -> object:
    """A kill between a save and its copy as `last.ckpt` leaves the copy one save behind."""
    if ckpt_path == "last" and isinstance(trainer.strategy, ShardedStrategy):
        return model_checkpoint.newest(trainer) or ckpt_path
    return ckpt_path
