"""Two things that ModelCheckpoint does to files itself, sent through the strategy for one run."""

from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint


def attach(trainer: pl.Trainer) -> None:
    for callback in callbacks(trainer):
        vars(callback).update(_link_checkpoint=_link, file_exists=partial(_exists, callback))


def detach(trainer: pl.Trainer) -> None:
    for callback in callbacks(trainer):
        for name in ("_link_checkpoint", "file_exists"):
            vars(callback).pop(name, None)


def callbacks(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    return [one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)]


def _link(trainer: Any, filepath: str, linkpath: str) -> None:
    """Lightning removes the old link first, and would not wait for a save in the background."""
    trainer.strategy.link_checkpoint(filepath, linkpath)


def _exists(callback: ModelCheckpoint, filepath: str, trainer: Any) -> bool:
    """A name is taken from the moment its save begins."""
    pending = trainer.strategy.pending_checkpoints()
    on_disk = type(callback).file_exists(callback, filepath, trainer)
    return bool(trainer.strategy.broadcast(pending.get(filepath, on_disk))) if pending else on_disk
