"""The part of the strategy that saves and loads."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from typing_extensions import override

from shardtrain import _torch
from shardtrain.checkpoint import find, folder, format, frozen, optimizers
from shardtrain.checkpoint.background import Background
from shardtrain.checkpoint.load import load
from shardtrain.checkpoint.save import save, together
from shardtrain.checkpoint.snapshot import take_snapshot
from shardtrain.errors import ShardingError
from shardtrain.strategy.ranks import MeshStrategy


class CheckpointingStrategy(MeshStrategy):
    """Loads in Lightning's usual order, before `setup`, by sharding the module early.

    With `restore_checkpoint_after_setup`, Lightning would drop `weights_only`, and callbacks would
    get their state only after `on_fit_start`.
    """

    _async_save = False
    _save_trainable_only = False
    _background: Background | None = None
    _background_step = 0
    _last_saved: str | None = None
    _initial: tuple[pl.LightningModule, frozen.Checksums] | None = None
    _left_out: Mapping[str, int] = {}  # by the checkpoint that is being loaded

    @property
    @abstractmethod
    def _module(self) -> pl.LightningModule: ...

    @abstractmethod
    def _shard(self, trainer: pl.Trainer) -> None: ...

    def _note_initial_weights(self) -> None:
        is_new = self._initial is None or self._initial[0] is not self._module
        if self._save_trainable_only and is_new and not _torch.is_faking():
            self._initial = self._module, frozen.checksums(self._module, self.world)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer.optimizer
        return optimizers.by_name(optimizer, self._module)

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise ShardingError(
                "save_checkpoint: storage_options are not supported. Put a filesystem's settings"
                " into the URL, or into fsspec's config."
            )
        trainer, world, url = self._module.trainer, self.world, os.fspath(filepath)
        # Saves of one step, such as the best and the last, queue up. Others would pile up copies.
        if trainer.global_step != self._background_step:
            self.finish_saving()
        notes: dict[str, Any] = {"mesh": vars(world.mesh)}
        if self._initial is not None:
            notes["frozen"] = left_out = frozen.unchanged(self._module, world, self._initial[1])
            kept = {k: v for k, v in checkpoint[format.WEIGHTS].items() if k not in left_out}
            checkpoint = {**checkpoint, format.WEIGHTS: kept}
        snapshot = together(
            world, "preparing a checkpoint", lambda: take_snapshot(checkpoint, world, notes, {})
        )
        job = partial(save, snapshot, url, self.global_rank)
        if self._async_save and trainer.state.status == "running":
            snapshot.detach()
            self._background = self._background or Background(world, self._timeout)
            self._background_step = trainer.global_step
            self._background.submit(job)
        else:
            job(world)
        self._last_saved = url

    def finish_saving(self) -> None:
        """Wait until every checkpoint is on the disk. Every rank must call this."""
        if self._background is not None:
            self._background.join()
            self._check_on_saving()

    def _check_on_saving(self) -> None:
        background, self._background = self._background, None
        if background is not None and not background.poll():
            self._background = background

    def _after_saves(self, change: Callable[[], None]) -> None:
        """Change files on rank 0 alone, once earlier saves have succeeded."""
        if self.is_global_zero and self._background is not None:
            self._background.submit(lambda ranks: change())
        elif self.is_global_zero:
            change()

    @override
    def remove_checkpoint(self, filepath: _PATH) -> None:
        self._after_saves(partial(folder.remove, filepath, successor=self._last_saved))

    @override
    def load_checkpoint(
        self, checkpoint_path: _PATH, weights_only: bool | None = None
    ) -> dict[str, Any]:
        module, world = self._module, self.world
        self.finish_saving()
        self._shard(module.trainer)
        # Each rank has its own idea of the "best" path if the metric in it is not synchronised.
        url = world.broadcast_object(os.fspath(checkpoint_path), "choosing a checkpoint")
        skip = () if module.trainer.state.fn == TrainerFn.FITTING else ("optimizer_states",)
        read = partial(load, url, module, trusted=weights_only is False, skip=skip)
        loaded = together(world, "loading a checkpoint", read)
        self._left_out = loaded.header.get("frozen", {})
        return loaded.checkpoint

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, weights = self._module, checkpoint[format.WEIGHTS]
        left_out = {name: sums for name, sums in self._left_out.items() if name not in weights}
        frozen.require_same(module, self.world, left_out)
        try:
            missing, extra = module.load_state_dict(weights, strict=False) or ([], [])
        except RuntimeError:
            if misshapen := find.misshapen(weights, module.state_dict()):
                raise _misfit(find.describe([], [], misshapen)) from None
            raise
        missing = [name for name in missing if name not in left_out]
        if strict and (missing or extra):
            raise _misfit(find.describe(missing, extra, []))

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizers.restore(optimizer, state, self._module, self.world)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._check_on_saving()

    @override
    def on_train_end(self) -> None:
        self.finish_saving()

    def _stop_saving(self) -> None:
        """For `teardown`, which may follow an exception on this rank alone."""
        background, self._background = self._background, None
        if background is not None and (error := background.join()):
            raise error


def _misfit(problems: list[str]) -> ShardingError:
    advice = "Build the model that it was saved from."
    return ShardingError("\n".join(["The checkpoint does not fit the model.", *problems, advice]))
