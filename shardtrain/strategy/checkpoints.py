"""The part of the strategy that saves and loads."""

import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from typing_extensions import override

from shardtrain import _torch
from shardtrain.checkpoint import find, folder, format, frozen, huggingface, optimizers, pickles
from shardtrain.checkpoint.background import Background
from shardtrain.checkpoint.load import load
from shardtrain.checkpoint.save import save, together
from shardtrain.checkpoint.snapshot import Snapshot, take_snapshot
from shardtrain.errors import ShardingError
from shardtrain.strategy import data_position, loop_state, model_checkpoint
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
    _resumption: loop_state.Resumption | None = None
    _final_loop_state: loop_state.LoopState | None = None  # teardown forgets the loaders' state
    _is_set_up = False

    @property
    @abstractmethod
    def _module(self) -> pl.LightningModule: ...

    @abstractmethod
    def _shard(self, trainer: pl.Trainer) -> None: ...

    @property
    def _first_rank(self) -> int:
        """Of those that this process plays."""
        return self.global_rank if self._world is None else self.mesh.rank(self.world.coords[0])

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
        if self._world is None:
            raise ShardingError(
                "save_checkpoint needs the ranks to be up. Call it during or after fit, validate,"
                " test or predict."
            )
        trainer, world, url = self._module.trainer, self.world, os.fspath(filepath)
        # Saves of one step, such as the best and the last, queue up. Others would pile up copies.
        if trainer.global_step != self._background_step:
            self.finish_saving()
        # WeightAveraging loads both of its state dicts strictly.
        initial = None if "current_model_state" in checkpoint else self._initial
        left_out = frozen.unchanged(self._module, world, initial[1]) if initial else {}
        take = partial(self._take_snapshot, checkpoint, left_out)
        snapshot = together(world, "preparing a checkpoint", take)
        job = partial(save, snapshot, url, self._first_rank)
        if self._saves_in_background:
            self._background = self._background or Background(world)
            self._background_step = trainer.global_step
            self._background.submit(job)
            self._background.expected[url] = True
        else:
            self.finish_saving()
            job(world)
        self._last_saved = url

    @property
    def _saves_in_background(self) -> bool:
        """Only while a run goes on that will wait for it."""
        return self._async_save and self._is_set_up and not self._module.trainer.interrupted

    def _take_snapshot(self, checkpoint: dict[str, Any], left_out: Mapping[str, int]) -> Snapshot:
        module, world = self._module, self.world
        notes = {"mesh": asdict(world.mesh), "frozen": left_out}
        if self._first_rank == 0:
            notes["transformers"] = huggingface.describe(module)
        if left_out:
            weights = copy.copy(checkpoint[format.WEIGHTS])
            for name in left_out:
                weights.pop(name, None)
            checkpoint = {**checkpoint, format.WEIGHTS: weights}
        snapshot = take_snapshot(checkpoint, world, notes, self._loop_state())
        if self._last_saved is None and (reason := snapshot.distrust()):
            rank_zero_warn(f"This checkpoint will not load by default. {reason}")
        if self._saves_in_background:
            snapshot.detach()
        return snapshot

    def _loop_state(self) -> loop_state.LoopState:
        if self._resumption is not None and not self._resumption.has_begun:
            return self._resumption.unused()
        return self._final_loop_state or loop_state.take(self._module.trainer, self.world)

    def finish_saving(self) -> None:
        """Wait until every checkpoint is on the disk. Every rank must call this."""
        if self._background is not None:
            self._background.join()
            self._check_on_saving()

    def _check_on_saving(self) -> None:
        background, self._background = self._background, None
        if background is not None and not background.poll():
            self._background = background

    def pending_checkpoints(self) -> Mapping[str, bool]:
        """For each path that is yet to be written or removed, whether it will then exist."""
        return {} if self._background is None else self._background.expected

    def _after_saves(self, change: Callable[[], None]) -> None:
        """Change files on rank 0 alone, once earlier saves have succeeded."""
        if self._first_rank == 0 and self._background is not None:
            self._background.submit(lambda ranks: change())
        elif self._first_rank == 0:
            change()

    def link_checkpoint(self, filepath: str, linkpath: str) -> None:
        self._after_saves(partial(folder.link, filepath, linkpath))
        self.barrier("linking a checkpoint")

    @override
    def remove_checkpoint(self, filepath: _PATH) -> None:
        """No collective: ranks may disagree on what to remove, if a metric is in the names."""
        url = os.fspath(filepath)
        if self.lightning_module is not None and self._last_saved not in (None, url):
            # ModelCheckpoint removes a checkpoint before it moves its `last` link away from it.
            for callback in model_checkpoint.callbacks(self._module.trainer):
                link = callback.last_model_path
                self._after_saves(partial(folder.relink, link, url, str(self._last_saved)))
        self._after_saves(partial(folder.remove, url))
        if self._background is not None:
            self._background.expected[url] = False

    @override
    def load_checkpoint(
        self, checkpoint_path: _PATH, weights_only: bool | None = None
    ) -> dict[str, Any]:
        module, trainer, world = self._module, self._module.trainer, self.world
        self.finish_saving()
        self._shard(trainer)
        # Each rank has its own idea of the "best" path if the metric in it is not synchronised.
        url = world.broadcast_object(os.fspath(checkpoint_path), "choosing a checkpoint")
        resuming, trusted = trainer.state.fn == TrainerFn.FITTING, pickles.trusts(weights_only)
        read = partial(load, url, module, world, trusted=trusted, resuming=resuming)
        loaded = together(world, "loading a checkpoint", read)
        self._left_out = loaded.header.get("frozen", {})
        # Lightning's tuners also load checkpoints, in the middle of a run.
        if resuming and not self._is_set_up:
            self._resumption = loop_state.resumption(trainer, world, loaded)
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
    def process_dataloader(self, dataloader: object) -> object:
        data_position.watch(dataloader)
        return dataloader

    @override
    def on_train_start(self) -> None:
        self._final_loop_state = None
        if self._resumption is not None and not self._resumption.has_begun:
            self._resumption.on_train_start()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._check_on_saving()

    @override
    def on_train_end(self) -> None:
        self._final_loop_state = self._loop_state()
        self.finish_saving()

    def _start_checkpointing(self, trainer: pl.Trainer) -> None:
        if self._checkpoint_io is not None and type(self._checkpoint_io) is not TorchCheckpointIO:
            raise ShardingError(
                f"plugins: {type(self._checkpoint_io).__name__} writes one file from one rank, and"
                " a sharded checkpoint is a folder that all ranks write. Remove it: the strategy"
                " has async_save, and takes fsspec URLs."
            )
        self._is_set_up = True
        model_checkpoint.attach(trainer)

    def _stop_checkpointing(self) -> None:
        """For `teardown`, which may follow an exception on this rank alone."""
        if self._resumption is not None:
            self._resumption.end()
            if not self._resumption.has_begun:
                self._final_loop_state = self._resumption.unused()
        was_set_up, self._is_set_up, self._resumption = self._is_set_up, False, None
        if was_set_up:
            model_checkpoint.detach(self._module.trainer)
        background, self._background = self._background, None
        if background is not None and (error := background.join()):
            if not self._module.trainer.interrupted:
                raise error
            rank_zero_warn(str(error))  # raising would hide what stopped the run


def _misfit(problems: list[str]) -> ShardingError:
    advice = "Build the model that it was saved from."
    return ShardingError("\n".join(["The checkpoint does not fit the model.", *problems, advice]))
