"""Where in `fit` a checkpoint was saved, and going on from exactly there.

Lightning guesses the place from its counters. It counts an epoch that `max_steps` cut short as
done, opens loaders before their sampler knows the epoch, and gives every rank rank 0's loader
state. A loop state records the place instead, and steers the loops through their first turn.
"""

from collections.abc import Callable
from typing import Any, cast

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from shardtrain import generators
from shardtrain.checkpoint.load import Loaded
from shardtrain.comm.world import World
from shardtrain.strategy import data_position, internals, model_checkpoint
from shardtrain.strategy.internals import Checkpoint, DataFetcher

# Plain data, of which each rank has its own. "after" is what had just ended: a "batch", a
# "validation", a "run" that stopped inside an epoch, an "epoch", or None inside a batch.
LoopState = dict[str, Any]


def take(trainer: pl.Trainer, world: World) -> LoopState:
    loop = trainer.fit_loop
    if (fetcher := internals.fetcher.get(trainer)) is None:
        return {}
    after, epochs = _just_ended(trainer), cast(Any, loop.epoch_progress.current).processed
    return {
        "after": after,
        "batches": loop.epoch_loop.batch_progress.total.ready,
        "epoch": epochs - (after == "run"),
        "accumulating": after in ("batch", "validation") and internals.is_accumulating(trainer),
        "reloaded": internals.last_reload_epoch.get(trainer),
        "data": data_position.take(fetcher),
        **_generators(world),
    }


def _generators(world: World) -> LoopState:
    python, numpy = map(generators.plain, generators.states_of(generators.BESIDE_TORCH))
    return {"torch": world.random_state(), "python": python, "numpy": numpy}


def _just_ended(trainer: pl.Trainer) -> str | None:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    loop = trainer.fit_loop.epoch_loop
    batches: Any = loop.batch_progress.current
    if epochs.processed >= epochs.started:
        stopped = trainer.should_stop or trainer.global_step >= trainer.max_steps > 0
        cut_short = stopped and batches.ready and not internals.has_read_epoch(trainer)
        return "run" if cut_short else "epoch"
    if batches.ready > batches.processed:
        return None
    return "batch" if batches.processed > batches.completed else "validation"


def resumption(trainer: pl.Trainer, world: World, loaded: Loaded) -> "Resumption | None":
    if not loaded.header:
        rank_zero_warn(
            "Resuming without: each rank's random generators and data position, which an ordinary"
            " checkpoint does not hold."
        )
    if not (loaded.kept and loaded.kept[0] and "loops" in loaded.checkpoint):
        return None
    resumption = Resumption(trainer, world, loaded)
    resumption.correct(loaded.checkpoint)
    return resumption


class Resumption:
    """Steers the loops to the place that a loaded loop state records."""

    def __init__(self, trainer: pl.Trainer, world: World, loaded: Loaded) -> None:
        self._trainer, self._world = trainer, world
        self._states: list[LoopState] = loaded.kept
        self._own = loaded.is_own
        self.state = loaded.kept[0]
        self._position = self.state["data"] if self._own else None
        self._replaced: list[tuple[object, str]] = []
        self.has_begun = False

    def correct(self, checkpoint: Checkpoint) -> None:
        """Set the counters to one of two states: between epochs, or between batches."""
        state, after = checkpoint["loops"]["fit_loop"], self.state["after"]
        state["state_dict"].pop("combined_loader", None)  # rank 0's
        if after is not None:
            done = self.state["epoch"]
            begun = done + (after != "epoch")
            counts = {"ready": begun, "started": begun, "processed": done, "completed": done}
            state["epoch_progress"] = {"total": counts, "current": dict(counts)}
            for scope in ("total", "current"):
                batches = state["epoch_loop.batch_progress"][scope]
                batches["completed"] = batches["processed"]
        self._tell_losses(checkpoint)

    def _tell_losses(self, checkpoint: Checkpoint) -> None:
        state, losses = self.state, []
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        inside_epoch = state["after"] != "epoch" and not progress["is_last_batch"]
        has_own_position = type(self._trainer.datamodule).__qualname__ in checkpoint  # type: ignore[attr-defined]
        if not self._own:
            losses.append("each rank's random generators (the number of data ranks has changed)")
        position = state["data"] or {"states": [], "ahead": None}
        if position["states"] and not self._own:
            losses.append("the data loaders' state (for the same reason), so samples will repeat")
        elif inside_epoch and position["ahead"] is None and not has_own_position:
            losses.append(
                "the position in the epoch's data, so samples will repeat (use torchdata's"
                " StatefulDataLoader)"
            )
        if position.get("lasting_workers"):
            losses.append("persistent loader workers' generators (use StatefulDataLoader)")
        if state["after"] is None:
            losses.append("the batch that was under way")
        if state["accumulating"]:
            losses.append("the gradients accumulated since the last optimizer step")
        if losses:
            rank_zero_warn(f"Resuming without: {'; '.join(losses)}.")

    def unused(self) -> LoopState:
        """The loop state for a checkpoint that is saved before training has moved on."""
        if self._own:
            return self.state
        return {**self.state, **_generators(self._world), "data": None}

    def on_train_start(self) -> None:
        trainer, after = self._trainer, self.state["after"]
        loop = trainer.fit_loop
        if loop.epoch_loop.batch_progress.total.ready != self.state["batches"]:
            self.has_begun = True  # the user's `on_load_checkpoint` has reset the loops
            return
        for callback in model_checkpoint.callbacks(trainer):
            if internals.steps_between_saves.get(callback):
                # Or it saves this step again, half-way through the next one's accumulation.
                internals.last_step_saved.set(callback, trainer.global_step)
        internals.last_reload_epoch.set(trainer, self.state["reloaded"])
        if after == "epoch":
            for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                each.on_iteration_done()
            # Lightning opens the loaders anew for every epoch but the first.
            prepare = data_position.close_epoch if self.state["epoch"] else data_position.reopen
            prepare(cast(DataFetcher, internals.fetcher.get(trainer)), self._position)
            self._restore_generators()
            self.has_begun = True
        else:
            self._once(loop.epoch_loop, "on_run_start", self._reenter_epoch)
            if after is not None:
                self._once(loop.epoch_loop, "reset", lambda: None)

    def _reenter_epoch(self, fetcher: DataFetcher) -> None:
        trainer, after = self._trainer, self.state["after"]
        loop = trainer.fit_loop.epoch_loop
        is_over = after is not None and loop.batch_progress.is_last_batch
        (data_position.close_epoch if is_over else data_position.reopen)(fetcher, self._position)
        loop.on_run_start(fetcher)
        self._restore_generators()
        self.has_begun = True
        if after is None:
            return
        loop.on_iteration_done()
        loop.val_loop.on_iteration_done()
        if after == "batch" and internals.should_validate(trainer, fetcher):
            trainer.validating = True
            loop.val_loop.run()
            trainer.training = True
        has_stepped = loop.batch_progress.current.ready and not internals.is_accumulating(trainer)
        if after != "run" and has_stepped:
            internals.logged_steps.set(trainer, internals.logged_steps.get(trainer) + 1)
        if not is_over:
            internals.is_restarting.set(trainer, False)  # so that plateau schedulers see this epoch
        elif after == "batch":
            # As in Lightning, the hooks that end an epoch do not run without any of its batches.
            self._once(trainer.fit_loop, "on_advance_end", self._count_epoch)

    def _count_epoch(self) -> None:
        self._trainer.fit_loop.epoch_progress.increment_processed()
        self._trainer.fit_loop.epoch_progress.increment_completed()

    def _restore_generators(self) -> None:
        if not self._own:
            return
        world = self._world
        states = dict(zip(world.coords, (state["torch"] for state in self._states), strict=True))
        on_device = self.state["torch"][1] if world.device.type == "cuda" else None
        world.set_random_state((world.each(lambda at: states[at][0]), on_device))
        generators.set_states(generators.BESIDE_TORCH, (self.state["python"], self.state["numpy"]))

    def _once(self, loop: object, name: str, replacement: Callable[..., None]) -> None:
        def call(*args: object) -> None:
            delattr(loop, name)
            replacement(*args)

        setattr(loop, name, call)
        self._replaced.append((loop, name))

    def end(self) -> None:
        for loop, name in self._replaced:
            vars(loop).pop(name, None)
