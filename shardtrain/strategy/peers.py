"""Keeps tensor peers acting as one data rank: one batch, one random stream, one count."""

import os
import random
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from shardtrain.comm.step_exchange import StepExchange
from shardtrain.comm.tags import NewShapes
from shardtrain.comm.world import Counts, World
from shardtrain.errors import ShardingError


class TensorPeers:
    """Owns the random state that the peers last had in common. Every batch starts from one state.

    A steady training step needs no exchange for that. Each peer sees for itself that nothing has
    been drawn since the last step, and the step's own exchange shows that all had the same batch.
    """

    def __init__(self, world: World, exchange: StepExchange) -> None:
        self._world, self._exchange = world, exchange
        self._shapes: list[Any] | None = None  # of the last training batch
        self._batches = 0  # a digest of those that have not been compared
        self._rewound = False
        # Simulated ranks cannot decide apart, and their exchanges cost nothing.
        self._always_meet = len(world.coords) > 1
        self._adopt(world.broadcast_object(self._state(), "sharing random generators", 0, "tensor"))
        exchange.participants.append(self)

    def start_batch(self, batch: Any, *, training: bool) -> None:
        """Called before the batch moves to the device, so that the host need not wait for it."""
        world = self._world
        self._exchange.settle()
        leaves: list[Any] = []
        apply_to_collection(
            batch, (Tensor, np.ndarray, str, bytes, int, float), leaves.append, allow_frozen=True
        )
        own = world.each(_digest, leaves), self._state()
        if self._always_meet or not training:
            self._compare(world.gather_objects(own, "comparing batches", "tensor"))
        elif (shapes := [getattr(leaf, "shape", None) for leaf in leaves]) != self._shapes:
            # At once: a collective of tensors that differ in size would crash or hang.
            self._shapes, tag = shapes, NewShapes("starting a batch of new shapes")
            self._compare(world.gather_objects(own, tag, "tensor"))
        else:
            world.agree("starting a batch of the last one's shapes", "tensor")
            self._start_steadily(own)

    def _start_steadily(self, own: tuple[int, Any]) -> None:
        digest, state = own
        drew = _digest_of_state(None, state) != _digest_of_state(None, self._common)
        if found := self._world.gather_if_all_ask(own if drew else None, "tensor"):
            self._compare(found)
            return
        self._batches = hash((self._batches, digest))
        if drew:  # and a peer that did not has gone ahead already
            self._adopt(self._common)
            self._rewound = True

    def _compare(self, found: list[Any]) -> None:
        world, digests = self._world, [digest for digest, _ in found]
        if any(world.split(world.each(lambda at, digests: len(set(digests)) > 1, digests))):
            raise ShardingError(NewShapes.cure)
        self._adopt(found[0][1])

    def counts(self) -> Counts:
        world, self._common = self._world, self._state()
        batches, self._batches = self._batches, 0
        return {
            "batches": world.imbalance(batches),
            "generators": world.imbalance(world.each(_digest_of_state, self._common)),
            "rewound": self._rewound,
        }

    def settle(self, totals: Counts) -> None:
        if totals.get("batches"):
            raise ShardingError(NewShapes.cure)
        # Peers that draw apart must meet, or one would be rewound to the same numbers every time.
        self._always_meet |= bool(totals.get("generators") or totals.get("rewound"))

    def _state(self) -> tuple[Any, "_Others"]:
        return self._world.random_state(), _Others(random.getstate(), np.random.get_state())

    def _adopt(self, state: tuple[Any, "_Others"]) -> None:
        self._common = torch_state, others = state
        self._world.set_random_state(torch_state)
        random.setstate(others.python)
        np.random.set_state(others.numpy)


@dataclass(eq=False)
class _Others:
    """The generators beside torch's, which simulated ranks share."""

    python: Any
    numpy: Any


def _digest_of_state(at: object, state: tuple[Any, _Others]) -> int:
    torch_state, others = state
    _, keys, *rest = others.numpy
    return _digest(at, [*torch_state, hash(others.python[1]), others.python[2], keys, rest])


def _digest(at: object, leaves: list[Any]) -> int:
    digest = 0
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            dense = leaf.detach().to_dense().cpu().contiguous()
            leaf = dense.view(-1).view(torch.uint8).numpy() if dense.numel() else b""
        elif isinstance(leaf, np.ndarray):
            leaf = repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes()
        else:
            leaf = repr(leaf).encode()
        digest = zlib.crc32(leaf, digest)
    return digest


def seed_workers_by_data_rank(loader: Any, data_rank: int) -> None:
    """`seed_everything(workers=True)` would seed them by the global rank."""
    if int(os.environ.get("PL_SEED_WORKERS", 0)) and getattr(loader, "worker_init_fn", 0) is None:
        loader.worker_init_fn = partial(pl_worker_init_function, rank=data_rank)


def count_samples_once(holders: Iterable[Any], tensor_size: int) -> None:
    """Make these modules' and callbacks' torchmetrics listen to one peer of each set."""
    modules = [
        value
        for holder in holders
        for value in (holder, *vars(holder).values())
        if isinstance(value, nn.Module)
    ]
    for metric in (inner for module in modules for inner in module.modules()):
        if isinstance(metric, Metric) and metric.process_group is None:
            ours = getattr(metric.dist_sync_fn, "func", None) is _from_first_peers
            if ours or metric.dist_sync_fn is None:
                metric.dist_sync_fn = (
                    partial(_from_first_peers, tensor_size) if tensor_size > 1 else None
                )


def _from_first_peers(tensor_size: int, tensor: Tensor, group: Any = None) -> list[Tensor]:
    return gather_all_tensors(tensor, group)[::tensor_size]
