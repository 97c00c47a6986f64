"""What Lightning's checkpoint callbacks do by themselves, sent through the strategy for one run."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from shardtrain.checkpoint import find
from shardtrain.comm.world import World
from shardtrain.patching import patched
from shardtrain.strategy import internals
from shardtrain.strategy.packages import instances, is_a

Link = Callable[[str, str], None]
Pending = Callable[[], Mapping[str, bool]]


def redirect(
    run: ExitStack, trainer: pl.Trainer, world: World, link: Link, pending: Pending
) -> None:
    for callback in callbacks(trainer):
        # Lightning removes the old link first, and would not wait for a save in the background.
        run.enter_context(
            internals.link_checkpoint.patched(callback, lambda _, *paths: link(*paths))
        )
        exists = partial(_exists, callback.file_exists, pending)
        run.enter_context(patched(callback, "file_exists", exists))
    for saver in trainer.checkpoint_callbacks:
        if is_a(saver, OnExceptionCheckpoint) or getattr(saver, "save_on_exception", False):
            save = partial(_if_all_ranks_stop, saver.on_exception, world)
            run.enter_context(patched(saver, "on_exception", save))


def callbacks(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    return instances(trainer.checkpoint_callbacks, ModelCheckpoint)


def newest(trainer: pl.Trainer) -> str | None:
    """What `ckpt_path="last"` means: of the callbacks' checkpoints, the last that can resume."""
    urls = [one.ckpt_path for one in instances(trainer.checkpoint_callbacks, OnExceptionCheckpoint)]
    for callback in callbacks(trainer):
        folder = internals.checkpoint_folder(callback, trainer)
        found = find.checkpoints_in(folder, callback.FILE_EXTENSION)
        lasts = [name for name in found if re.match(callback.CHECKPOINT_NAME_LAST, name)]
        urls += [found[name] for name in lasts]
        if lasts or callback.save_last:
            # Not other files, such as exports, nor another callback's bare weights.
            urls += [url for name, url in found.items() if name not in lasts and find.resumes(url)]
    return find.newest_of(urls)


def _if_all_ranks_stop(
    save: Callable[..., None], world: World, trainer: object, module: object, error: BaseException
) -> None:
    """A save needs every rank. To try with fewer would hide the exception behind another."""
    world.abandon(error)
    if world.failed:
        rank_zero_warn("Nothing is saved on this exception: not all ranks stopped at one point.")
    else:
        save(trainer, module, error)


def _exists(
    exists: Callable[..., bool], pending: Pending, filepath: str, trainer: pl.Trainer
) -> bool:
    """A name is taken from the moment its save begins."""
    expected, on_disk = pending(), exists(filepath, trainer)
    return trainer.strategy.broadcast(expected.get(filepath, on_disk)) if expected else on_disk
