"""Data loaders whose lengths differ between ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn

from shardtrain.comm.tags import EndOfData
from shardtrain.comm.world import World
from shardtrain.errors import OutOfStepError
from shardtrain.runtime.units import gathered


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


class Evaluation:
    """Lets ranks evaluate unequal numbers of batches, as Lightning's own samplers give `predict`.

    Owns the `gathered` context, which all ranks enter once they know that the numbers differ.
    """

    def __init__(self) -> None:
        self._gathered: ExitStack | None = None

    def watched(self, loader: Any, module: pl.LightningModule, world: World) -> Any:
        """A rank with an empty loader would skip the loop, and with it the others' collectives."""
        length = sized_len(loader)
        unsized, empty, full = world.any_rank(
            [length is None, length == 0, length != 0], "looking for empty loaders"
        )
        if not (unsized or (empty and full)) or world.mesh.size("data") == 1:
            return loader
        return _Stream(loader, partial(self._compare, module, world))

    def start(self, module: pl.LightningModule, world: World, always_gathered: bool) -> None:
        loop = module.trainer._active_loop
        assert loop is not None
        if always_gathered:
            self._gather(module)
        elif len(set(world.gather_objects(str(loop.max_batches), "counting batches"))) > 1:
            self._gather_unasked(module)

    def end(self) -> None:
        if self._gathered is not None:
            self._gathered.close()
            self._gathered = None

    def _compare(self, module: pl.LightningModule, world: World, has_batch: bool) -> None:
        """Ranks fetch at the same points until the first of their streams ends."""
        if self._gathered is None and all(
            world.any_rank([has_batch, not has_batch], "fetching a batch to evaluate")
        ):
            self._gather_unasked(module)

    def _gather_unasked(self, module: pl.LightningModule) -> None:
        rank_zero_warn(
            "Ranks have unequal numbers of batches to evaluate, so each holds the whole model"
            " meanwhile. If that is too large, make the numbers equal; else set"
            " sharding.gather_for_eval to true to say so."
        )
        self._gather(module)

    def _gather(self, module: pl.LightningModule) -> None:
        if self._gathered is None:
            self._gathered = ExitStack()
            self._gathered.enter_context(gathered(module))


class _Stream:
    """The loader in all but its length, and it reports whether each fetch has found a batch."""

    def __init__(self, loader: Any, report: Callable[[bool], None]) -> None:
        vars(self).update(_loader=loader, _report=report)

    def __iter__(self) -> Iterator[Any]:
        return self._reporting(iter(self._loader))

    def _reporting(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._report(True)
            yield batch
        self._report(False)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "__len__":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)
