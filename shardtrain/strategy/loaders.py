"""Data loaders whose lengths differ between ranks."""

from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn

from shardtrain.comm.tags import EndOfData
from shardtrain.comm.world import World
from shardtrain.errors import OutOfStepError


class TrainingLoaders:
    """Owns the number of batches that the ranks have found equal."""

    def __init__(self) -> None:
        self._count: float | None = None

    def check_equal_lengths(self, trainer: pl.Trainer, world: World) -> None:
        """Called before each training step, since every step needs every rank."""
        if trainer.num_training_batches != self._count:
            self._count = trainer.num_training_batches
            counts = world.gather_objects(self._count, EndOfData("counting training batches"))
            if len(set(counts)) > 1:
                first_ranks = {count: counts.index(count) for count in counts}
                found = ", ".join(f"rank {rank} has {count}" for count, rank in first_ranks.items())
                raise OutOfStepError(
                    f"The ranks' training loaders have unequal numbers of batches: {found}. Make"
                    " them equal, or set limit_train_batches to the smallest."
                )
        # A loader with no length shows its end only one batch ahead.
        if trainer.is_last_batch and self._count == float("inf"):
            count = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            world.agree(EndOfData(f"starting the last of its training loader's {count} batches"))
        else:
            world.agree("starting a training batch, with more to come")


class EvaluationLoaders:
    """Unequal ones are common, since Lightning does not pad the samples that it predicts."""

    def __init__(self) -> None:
        self._some_were_empty = False

    def even_if_empty(self, loader: Any, world: World) -> Any:
        """A rank with an empty loader would skip the loop, and with it the others' collectives."""
        length = sized_len(loader)
        if not all(world.any_rank([length == 0, length != 0], "looking for empty loaders")):
            return loader
        self._some_were_empty = True
        return _Unsized(loader)

    def are_unequal(self, trainer: pl.Trainer, world: World) -> bool:
        """As far as can be known before the loop that is starting."""
        assert trainer._active_loop is not None
        own = str(trainer._active_loop.max_batches)
        counts = world.gather_objects(own, "counting evaluation batches")
        unequal = self._some_were_empty or len(set(counts)) > 1
        if unequal:
            rank_zero_warn(
                "Ranks have unequal numbers of batches to evaluate, so each holds the whole model"
                " meanwhile. If that is too large, make the numbers equal; else set"
                " sharding.gather_for_eval to true to say so."
            )
        return unequal


class _Unsized:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
