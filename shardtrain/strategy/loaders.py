"""Data loaders whose lengths differ between ranks."""

from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len

from shardtrain.comm.world import World
from shardtrain.errors import OutOfStepError


def check_equal_lengths(trainer: pl.Trainer, world: World) -> None:
    """Called before each training step, since every step needs every rank."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if progress.current.ready == 1:
        counts = world.gather_objects(trainer.num_training_batches, "counting training batches")
        if len(set(counts)) > 1:
            first_ranks = {count: counts.index(count) for count in counts}
            found = ", ".join(f"rank {rank} has {count}" for count, rank in first_ranks.items())
            raise OutOfStepError(
                f"The ranks' training loaders have unequal numbers of batches: {found}. Make them"
                " equal, or set limit_train_batches to the smallest."
            )
    # A loader with no length shows its end only one batch ahead.
    if trainer.is_last_batch and trainer.num_training_batches == float("inf"):
        world.agree(f"starting the last of its training loader's {progress.current.ready} batches")
    else:
        world.agree("starting a training batch, with more to come")


def even_if_empty(loader: Any, world: World) -> Any:
    """A rank with an empty evaluation loader would skip the loop, and the others' collectives."""
    length = sized_len(loader)
    flags = world.any_rank([length == 0, length != 0], "looking for empty loaders")
    return _Unsized(loader) if all(flags) else loader


class _Unsized:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
