"""Collectives that Lightning makes without asking the strategy, and that do not scale."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.trainer.connectors import data_connector

from shardtrain.comm.world import World
from shardtrain.patching import patched


@contextmanager
def replaced(trainer: Any, world: World) -> Iterator[None]:
    prepare_data = trainer._data_connector.prepare_data

    def prepare_with_our_barrier() -> None:
        with patched(data_connector, "_InfiniteBarrier", partial(_then_meet, world)):
            prepare_data()

    with (
        # It makes a Gloo group, which connects every rank to every other.
        patched(trainer._data_connector, "prepare_data", prepare_with_our_barrier),
        # It waits for the device before every batch. SaveOnSignal handles SIGTERM.
        patched(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
    ):
        yield


@contextmanager
def _then_meet(world: World) -> Iterator[None]:
    yield
    with world.without_timeout():
        world.barrier("waiting for prepare_data")
