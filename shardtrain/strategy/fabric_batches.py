"""Finds the batches of a hand-written loop, which the ranks of a tensor group must have alike."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import wrapt
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import DataLoader

from shardtrain.comm.step_exchange import StepExchange
from shardtrain.comm.world import World
from shardtrain.strategy.batch_sync import BatchSync


class Batches:
    """Owns the one `BatchSync` of all models, and knows whether batches come from a loader.

    A loader's batch is compared on the host. In a loop without one, the models' inputs are.
    """

    def __init__(self) -> None:
        self._sync: BatchSync | None = None
        self._from_loader = self._trained = False
        self._stepped: set[str] = set()  # optimizers, since a loader's last batch

    def add(self, exchange: StepExchange, world: World) -> None:
        if world.mesh.size("peers") > 1:
            # Any model's backward may be the one that ends a batch.
            self._sync = self._sync or BatchSync(world, StepExchange(world))
            exchange.participants.append(self._sync)

    def watched(self, loader: DataLoader[Any], data_rank: int) -> DataLoader[Any]:
        # Fabric has seeded the workers by the global rank.
        if getattr(loader.worker_init_fn, "func", None) is pl_worker_init_function:
            loader.worker_init_fn = partial(pl_worker_init_function, rank=data_rank)
        return cast(DataLoader[Any], _WatchedLoader(loader, self))

    def served(self, loader: DataLoader[Any]) -> Iterator[object]:
        if self._sync is not None:  # opening a loader draws the seed of its order and its workers
            self._sync.start_batch((), training=False)
        for batch in loader:
            self._start(batch)
            self._from_loader, self._stepped = True, set()
            yield batch

    def before_forward(self, inputs: object, *, training: bool) -> None:
        if not self._from_loader:
            self._start(inputs)
        self._trained |= training

    def after_step(self, optimizer: str) -> None:
        """Several optimizers may step on one batch, but one that steps again has had another."""
        self._from_loader &= optimizer not in self._stepped
        self._stepped.add(optimizer)

    def _start(self, batch: object) -> None:
        """Whether a backward will follow is not known yet, so go by the last batch."""
        training, self._trained = self._trained, False
        if self._sync is not None:
            self._sync.start_batch(batch, training=training)


class _WatchedLoader(wrapt.ObjectProxy):
    """The user's loader in every other way, with its sampler and its state."""

    def __init__(self, loader: DataLoader[Any], batches: Batches) -> None:
        super().__init__(loader)
        self._self_batches = batches  # wrapt keeps names with this start on the proxy

    def __iter__(self) -> Iterator[object]:
        return self._self_batches.served(self.__wrapped__)
