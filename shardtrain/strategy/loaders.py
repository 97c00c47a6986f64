"""Data loaders whose lengths differ between ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import cast

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn

from shardtrain.comm.tags import EndOfData
from shardtrain.comm.world import World
from shardtrain.errors import OutOfStepError
from shardtrain.parallel.data.units import gathered
from shardtrain.patching import patched
from shardtrain.strategy import internals


class BatchCountCheck:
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


class UnevenEvaluation:
    """Lets ranks evaluate unequal numbers of batches, as Lightning's own samplers give `predict`.

    Owns the `gathered` context, which all ranks enter once they know that the numbers differ.
    """

    def __init__(self) -> None:
        self._gathered: ExitStack | None = None

    def watch_streams(self, run: ExitStack, module: pl.LightningModule, world: World) -> None:
        trainer = module.trainer
        validation = trainer.fit_loop.epoch_loop.val_loop
        for loop in (validation, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            reset = partial(self._open_loaders, loop, loop.reset, module, world)
            run.enter_context(patched(loop, "reset", reset))

    def _open_loaders(
        self, loop: object, reset: Callable[[], None], module: pl.LightningModule, world: World
    ) -> None:
        """Only the loop's own iterators report: the user may read the same loaders on one rank."""
        combined = internals.loaders_of_loop.get(loop)
        report = partial(self._compare, module, world)
        loaders = combined.flattened
        lengths = [sized_len(loader) for loader in loaders]
        streams = world.any_rank([length is None for length in lengths], "looking for streams")
        watched = [
            _Reporting(loader, report) if is_stream and world.mesh.size("data") > 1 else loader
            for loader, is_stream in zip(loaders, streams, strict=True)
        ]
        with internals.flattened_loaders.patched(combined, watched):
            reset()

    def start(self, module: pl.LightningModule, world: World, always_gathered: bool) -> None:
        loop = internals.active_loop.get(module.trainer)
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


def even_if_empty(loader: object, world: World) -> object:
    """A rank with an empty loader would skip the loop, and with it the others' collectives."""
    length = sized_len(loader)
    some_empty = all(world.any_rank([length == 0, length != 0], "looking for empty loaders"))
    return _Unsized(cast(Iterable[object], loader)) if some_empty else loader


class _Unsized:
    """A loader with its length hidden."""

    def __init__(self, loader: Iterable[object]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[object]:
        return iter(self._loader)

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)


class _Reporting(_Unsized):
    """Says of each fetch whether it has found a batch."""

    def __init__(self, loader: Iterable[object], report: Callable[[bool], None]) -> None:
        super().__init__(loader)
        self._report = report

    def __iter__(self) -> Iterator[object]:
        return self._reporting(super().__iter__())

    def _reporting(self, batches: Iterator[object]) -> Iterator[object]:
        for batch in batches:
            self._report(True)
            yield batch
        self._report(False)
