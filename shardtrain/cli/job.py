"""The parts of a job, built from its config. Training and the dry run both use these."""

import contextlib
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from shardtrain.cli import targets
from shardtrain.cli.compose import resolved
from shardtrain.cli.ranks import is_single
from shardtrain.errors import ConfigError
from shardtrain.init import deferred_init
from shardtrain.plan import values
from shardtrain.tasks.extras import require
from shardtrain.tasks.stream import SampleStream
from shardtrain.trees import Tree, mapped

T = TypeVar("T")
# A recipe may set these, and still run under strategy=ddp for comparison.
SHARDED_ONLY = ("async_save", "save_trainable_only")


def is_sharded(cfg: DictConfig) -> bool:
    return str(cfg.strategy.get("_target_")).endswith(".ShardedStrategy")


def build_module(cfg: DictConfig) -> LightningModule:
    """Seeded, so that every rank and every strategy builds the same weights."""
    seed_everything(cfg.seed, verbose=False)
    deferred = values.flag("strategy.deferred_init", cfg.strategy.get("deferred_init", False))
    with deferred_init() if deferred and is_sharded(cfg) else contextlib.nullcontext():
        module = targets.build("model", resolved(cfg.model))
    return _require_kind("model", module, LightningModule)


def build_datamodule(cfg: DictConfig) -> LightningDataModule | None:
    """None when the module brings its own dataloaders."""
    if not cfg.data:
        return None
    return _require_kind("data", targets.build("data", resolved(cfg.data)), LightningDataModule)


def require_data(module: LightningModule, datamodule: LightningDataModule | None) -> None:
    if isinstance(datamodule, SampleStream):
        datamodule.check(module)
    if datamodule is None and not is_overridden("train_dataloader", module):
        raise ConfigError(
            f"data: {type(module).__name__} has no train_dataloader. Set data._target_ to your "
            "LightningDataModule, or data=text for the built-in text data."
        )


def trainer_args(cfg: DictConfig) -> targets.Settings:
    """The Trainer's arguments, with the callbacks, and without the strategy and the loggers."""
    settings = resolved(cfg.trainer)
    for name in settings.keys() & {"strategy", "callbacks", "logger"}:
        raise ConfigError(f"trainer.{name}: this is a top-level key. Write {name} instead.")
    args = targets.check_arguments("trainer", Trainer, settings)
    args = {name: _built(f"trainer.{name}", value) for name, value in args.items()}
    callbacks = _build_named("callbacks", cfg.callbacks)
    if not args.get("enable_checkpointing", True):
        callbacks = [callback for callback in callbacks if not isinstance(callback, Checkpoint)]
    return {"default_root_dir": cfg.run_dir, **args, "callbacks": callbacks}


def build_strategy(cfg: DictConfig) -> Strategy:
    settings = resolved(cfg.strategy)
    settings.pop("deferred_init", None)
    if is_sharded(cfg):
        if "sharding" in settings:
            raise ConfigError("strategy.sharding: this is a top-level key. Write sharding instead.")
        return targets.build("strategy", settings, sharding=resolved(cfg.sharding))
    settings = {name: value for name, value in settings.items() if name not in SHARDED_ONLY}
    if is_single(cfg) and cfg.trainer.accelerator == "cuda":
        devices = resolved(cfg.trainer)["devices"]
        settings["device"] = str(torch.device("cuda", 0 if devices == 1 else devices[0]))
    return _require_kind("strategy", targets.build("strategy", settings), Strategy)  # type: ignore[type-abstract]


def build_loggers(cfg: DictConfig) -> list[Logger]:
    if cfg.logger.get("tensorboard"):
        require("tensorboard", "logger")
    return _build_named("logger", cfg.logger)


def _build_named(section: str, node: DictConfig) -> list[Any]:
    entries = resolved(node).items()
    return [targets.build(f"{section}.{name}", entry) for name, entry in entries if entry]


def _built(key: str, value: Tree) -> Tree:
    return mapped(value, dict, lambda one: targets.build(key, one) if "_target_" in one else one)


def _require_kind(key: str, built: object, kind: type[T]) -> T:
    if not isinstance(built, kind):
        raise ConfigError(
            f"{key}._target_: {type(built).__name__} is not a {kind.__name__}. "
            f"Derive it from the {kind.__name__} of lightning.pytorch."
        )
    return built
