"""Saving and loading for a Trainer."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from shardtrain import _torch
from shardtrain.checkpoint import find, folder, format, frozen, huggingface, pickles
from shardtrain.checkpoint.background import Background
from shardtrain.checkpoint.load import load
from shardtrain.checkpoint.save import save, together
from shardtrain.checkpoint.snapshot import Snapshot, take_snapshot
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.patching import patched
from shardtrain.strategy import internals, loop_state, model_checkpoint, packages
from shardtrain.strategy.hyperparameters import without_sharded_hyperparameters
from shardtrain.strategy.internals import Checkpoint
from shardtrain.strategy.ranks import MeshStrategy


class Checkpointer:
    """Owns a strategy's saves in the background, and the loop state that a resumed run awaits."""

    def __init__(self, ranks: MeshStrategy, async_save: bool, trainable_only: bool) -> None:
        self._ranks, self._async_save, self._trainable_only = ranks, async_save, trainable_only
        self._background: Background | None = None
        self._background_step = 0
        self._last_saved: str | None = None
        self._initial: tuple[pl.LightningModule, frozen.Checksums] | None = None
        self._left_out: Mapping[str, int] = {}  # by the checkpoint that is being loaded
        self._resumption: loop_state.Resumption | None = None
        self._final_loop_state: loop_state.LoopState | None = None  # teardown forgets the loaders'
        self._is_running = False

    @property
    def _module(self) -> pl.LightningModule:
        assert self._ranks.lightning_module is not None
        return self._ranks.lightning_module

    def note_initial_weights(self) -> None:
        is_new = self._initial is None or self._initial[0] is not self._module
        if self._trainable_only and is_new and not _torch.is_faking():
            self._initial = self._module, frozen.checksums(self._module, self._ranks.world)

    def save(self, checkpoint: Checkpoint, url: str) -> None:
        trainer, world = self._module.trainer, self._ranks.world
        # Saves of one step, such as the best and the last, queue up. Others would pile up copies.
        if trainer.global_step != self._background_step:
            self.finish_saving()
        # WeightAveraging loads both of its state dicts strictly.
        initial = None if "current_model_state" in checkpoint else self._initial
        left_out = frozen.unchanged(self._module, world, initial[1]) if initial else {}
        take = partial(self._take_snapshot, without_sharded_hyperparameters(checkpoint), left_out)
        snapshot = together(world, "preparing a checkpoint", take)
        job = partial(save, snapshot, url, self._ranks.global_rank)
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
        return self._async_save and self._is_running and not self._module.trainer.interrupted

    def _take_snapshot(self, checkpoint: Checkpoint, left_out: Mapping[str, int]) -> Snapshot:
        module, world = self._module, self._ranks.world
        notes = {"mesh": asdict(world.mesh), "frozen": left_out}
        if self._ranks.is_global_zero:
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
        return self._final_loop_state or loop_state.take(self._module.trainer, self._ranks.world)

    def finish_saving(self) -> None:
        if self._background is not None:
            self._background.join()
            self.check_on_saving()

    def check_on_saving(self) -> None:
        """Raise if a save in the background has failed."""
        background, self._background = self._background, None
        if background is not None and not background.poll():
            self._background = background

    @property
    def pending(self) -> Mapping[str, bool]:
        return {} if self._background is None else self._background.expected

    def _after_saves(self, change: Callable[[], None]) -> None:
        """Change files on rank 0 alone, once earlier saves have succeeded."""
        if self._ranks.is_global_zero and self._background is not None:
            self._background.submit(lambda ranks: change())
        elif self._ranks.is_global_zero:
            change()

    def link(self, filepath: str, linkpath: str) -> None:
        self._after_saves(partial(folder.link, filepath, linkpath))
        self._ranks.barrier("linking a checkpoint")

    def remove(self, url: str) -> None:
        """No collective: ranks may disagree on what to remove, if a metric is in the names."""
        if self._last_saved not in (None, url):
            # ModelCheckpoint removes a checkpoint before it moves its `last` link away from it.
            for callback in model_checkpoint.callbacks(self._module.trainer):
                link = callback.last_model_path
                self._after_saves(partial(folder.relink, link, url, str(self._last_saved)))
        self._after_saves(partial(folder.remove, url))
        if self._background is not None:
            self._background.expected[url] = False

    def load(self, url: str, weights_only: bool | None) -> Checkpoint:
        module, trainer, world = self._module, self._module.trainer, self._ranks.world
        # Each rank has its own idea of the "best" path if the metric in it is not synchronised.
        url = world.broadcast_object(url, "choosing a checkpoint")
        resuming, trusted = trainer.state.fn == TrainerFn.FITTING, pickles.trusts(weights_only)
        read = partial(load, url, module, world, trusted=trusted, resuming=resuming)
        loaded = together(world, "loading a checkpoint", read)
        self._left_out = loaded.header.get("frozen", {})
        # Lightning's tuners also load checkpoints, in the middle of a run.
        if resuming and not self._is_running:
            self._resumption = loop_state.resumption(trainer, world, loaded)
        return loaded.checkpoint

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        weights = checkpoint[format.WEIGHTS]
        load_weights(self._module, self._ranks.world, weights, self._left_out, strict=strict)

    @contextmanager
    def run(self, trainer: pl.Trainer) -> Iterator[None]:
        """Around a fit, validate, test or predict."""
        plugin = internals.checkpoint_plugin.get(trainer)
        if plugin is not None and type(plugin) not in packages.either(TorchCheckpointIO):
            raise ShardingError(
                f"plugins: {type(plugin).__name__} writes one file from one rank, and"
                " a sharded checkpoint is a folder that all ranks write. Remove it: the strategy"
                " has async_save, and takes fsspec URLs."
            )
        with patched(self, "_is_running", True):
            yield

    def begin_training(self) -> None:
        self._final_loop_state = None
        if self._resumption is not None and not self._resumption.has_begun:
            self._resumption.on_train_start()

    def end_training(self) -> None:
        self._final_loop_state = self._loop_state()
        self.finish_saving()

    def teardown(self) -> None:
        """No collective: it may follow an exception on this rank alone."""
        if self._resumption is not None:
            self._resumption.end()
            if not self._resumption.has_begun:
                self._final_loop_state = self._resumption.unused()
        self._resumption = None
        background, self._background = self._background, None
        if background is not None and (error := background.join()):
            if not self._module.trainer.interrupted:
                raise error
            rank_zero_warn(str(error))  # raising would hide what stopped the run


def load_weights(
    module: nn.Module,
    world: World,
    weights: Checkpoint,
    frozen_sums: Mapping[str, int],
    *,
    strict: bool,
) -> None:
    """The module must already hold the frozen weights that the checkpoint has only checksums of."""
    left_out = {name: sums for name, sums in frozen_sums.items() if name not in weights}
    frozen.require_same(module, world, left_out)
    try:
        missing, extra = module.load_state_dict(weights, strict=False) or ([], [])
    except RuntimeError:
        if misshapen := find.misshapen(weights, module.state_dict()):
            raise _misfit(find.describe([], [], misshapen)) from None
        raise
    missing = [name for name in missing if name not in left_out]
    if strict and (missing or extra):
        raise _misfit(find.describe(missing, extra, []))


def _misfit(problems: list[str]) -> ShardingError:
    advice = "Build the model that it was saved from."
    return ShardingError("\n".join(["The checkpoint does not fit the model.", *problems, advice]))
