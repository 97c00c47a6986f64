"""Collectives that Lightning makes without asking the strategy, and that do not scale."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning.pytorch import Trainer

from shardtrain.comm.world import World
from shardtrain.strategy import internals


def replace(run: ExitStack, trainer: Trainer, world: World) -> None:
    prepare_data = internals.prepare_data.get(trainer)

    def prepare_with_our_barrier() -> None:
        with internals.prepare_data_barrier.patched(trainer, partial(_then_meet, world)):
            prepare_data()

    # It makes a Gloo group, which connects every rank to every other.
    run.enter_context(internals.prepare_data.patched(trainer, prepare_with_our_barrier))
    # It waits for the device before every batch. SaveOnSignal handles SIGTERM.
    run.enter_context(internals.broadcast_sigterm.patched(trainer, lambda: None))


@contextmanager
def _then_meet(world: World) -> Iterator[None]:
    yield
    with world.without_timeout():
        world.barrier("waiting for prepare_data")
