"""What Lightning's checkpoint callbacks do by themselves, sent through the strategy for one run."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from shardtrain.checkpoint import find


def attach(trainer: pl.Trainer) -> None:
    for callback in callbacks(trainer):
        vars(callback).update(_link_checkpoint=_link, file_exists=partial(_exists, callback))
    for saver in _saving_on_exception(trainer):
        vars(saver)["on_exception"] = partial(_if_all_ranks_stop, saver)


def detach(trainer: pl.Trainer) -> None:
    for callback in (*callbacks(trainer), *_saving_on_exception(trainer)):
        for name in ("_link_checkpoint", "file_exists", "on_exception"):
            vars(callback).pop(name, None)


def callbacks(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    return [one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)]


def newest(trainer: pl.Trainer) -> str | None:
    """What `ckpt_path="last"` means: of the callbacks' checkpoints, the last that can resume."""
    urls = [
        one.ckpt_path
        for one in trainer.checkpoint_callbacks
        if isinstance(one, OnExceptionCheckpoint)
    ]
    for callback in callbacks(trainer):
        folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)  # type: ignore[attr-defined]
        found = find.checkpoints_in(folder, callback.FILE_EXTENSION)
        lasts = [name for name in found if re.match(callback.CHECKPOINT_NAME_LAST, name)]
        urls += [found[name] for name in lasts]
        if lasts or callback.save_last:
            # Not other files, such as exports, nor another callback's bare weights.
            urls += [url for name, url in found.items() if name not in lasts and find.resumes(url)]
    return find.newest_of(urls)


def _saving_on_exception(trainer: pl.Trainer) -> list[Any]:
    return [
        callback
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, OnExceptionCheckpoint)
        or getattr(callback, "save_on_exception", False)
    ]


def _if_all_ranks_stop(callback: Any, trainer: Any, module: Any, exception: BaseException) -> None:
    """A save needs every rank. To try with fewer would hide the exception behind another."""
    world = trainer.strategy.world
    world.abandon(exception)
    if world.failed:
        rank_zero_warn("Nothing is saved on this exception: not all ranks stopped at one point.")
    else:
        save: Callable[..., None] = type(callback).on_exception
        save(callback, trainer, module, exception)


def _link(trainer: Any, filepath: str, linkpath: str) -> None:
    """Lightning removes the old link first, and would not wait for a save in the background."""
    trainer.strategy.link_checkpoint(filepath, linkpath)


def _exists(callback: ModelCheckpoint, filepath: str, trainer: Any) -> bool:
    """A name is taken from the moment its save begins."""
    pending = trainer.strategy.pending_checkpoints()
    on_disk = type(callback).file_exists(callback, filepath, trainer)
    return bool(trainer.strategy.broadcast(pending.get(filepath, on_disk))) if pending else on_disk
