"""Keeps context and tensor peers acting as one data rank: one batch, one random stream."""

import os
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch import Tensor
from torch.utils.data import DataLoader

from shardtrain import generators, trees
from shardtrain.comm.step_exchange import StepExchange
from shardtrain.comm.tags import NewShapes
from shardtrain.comm.world import Counts, World
from shardtrain.errors import ShardingError

COMPARED = (Tensor, np.ndarray, str, bytes, int, float)


@dataclass(eq=False)
class _OtherGenerators:
    """The generators beside torch's, which simulated ranks share."""

    python: generators.State
    numpy: generators.State


_RandomState = tuple[generators.State, _OtherGenerators]


class BatchSync:
    """Owns the random state that the peers last had in common, from which each batch starts.

    A steady training step needs no exchange for that. Each rank sees for itself that nothing has
    been drawn since the last step, and the step's own exchange shows that all had the same batch.
    """

    def __init__(self, world: World, exchange: StepExchange) -> None:
        self._world, self._exchange = world, exchange
        self._shapes: list[object] | None = None  # of the last training batch
        self._batches = 0  # a digest of those that have not been compared
        self._rewound = False
        # Simulated ranks cannot decide apart, and their exchanges cost nothing.
        self._always_meet = len(world.coords) > 1
        self._adopt(
            world.broadcast_object(random_state_of(world), "sharing random generators", 0, "peers")
        )
        exchange.participants.append(self)

    def start_batch(self, batch: object, *, training: bool) -> None:
        """Called before the batch moves to the device, so that the host need not wait for it."""
        world = self._world
        self._exchange.settle()
        leaves: list[object] = list(trees.leaves(batch, COMPARED, trees.records))
        own = world.each(digest_of, leaves), random_state_of(world)
        if self._always_meet or not training:
            self._compare(world.gather_objects(own, "comparing batches", "peers"))
        elif (shapes := [getattr(leaf, "shape", None) for leaf in leaves]) != self._shapes:
            # At once: a collective of tensors that differ in size would crash or hang.
            self._shapes, tag = shapes, NewShapes("starting a batch of new shapes")
            self._compare(world.gather_objects(own, tag, "peers"))
        else:
            world.agree("starting a batch of the last one's shapes", "peers")
            self._start_steadily(own)

    def _start_steadily(self, own: tuple[int, _RandomState]) -> None:
        digest, state = own
        drew = digest_of_state(None, state) != digest_of_state(None, self._common)
        if found := self._world.gather_if_all_ask(own if drew else None, "peers"):
            self._compare(found)
            return
        self._batches = hash((self._batches, digest))
        if drew:  # and a rank that did not has gone ahead already
            self._adopt(self._common)
            self._rewound = True

    def _compare(self, found: list[tuple[int, _RandomState]]) -> None:
        world, digests = self._world, [digest for digest, _ in found]
        if any(world.split(world.each(lambda at, digests: len(set(digests)) > 1, digests))):
            raise ShardingError(NewShapes.cure)
        self._adopt(found[0][1])

    def counts(self) -> Counts:
        world = self._world
        self._common = random_state_of(world)
        batches, self._batches = self._batches, 0
        return {
            "batches": world.imbalance(batches),
            "generators": world.imbalance(world.each(digest_of_state, self._common)),
            "rewound": self._rewound,
        }

    def settle(self, totals: Counts) -> None:
        if totals.get("batches"):
            raise ShardingError(NewShapes.cure)
        # Ranks that draw apart must meet, or one would be rewound to the same numbers every time.
        self._always_meet |= bool(totals.get("generators") or totals.get("rewound"))

    def _adopt(self, state: _RandomState) -> None:
        self._common = state
        set_random_state(self._world, state)


def random_state_of(world: World) -> _RandomState:
    return world.random_state(), _OtherGenerators(*generators.states_of(generators.BESIDE_TORCH))


def set_random_state(world: World, state: _RandomState) -> None:
    torch_state, others = state
    world.set_random_state(torch_state)
    generators.set_states(generators.BESIDE_TORCH, (others.python, others.numpy))


def digest_of_state(at: object, state: _RandomState) -> int:
    torch_state, others = state
    _, keys, *rest = others.numpy
    return digest_of(at, [*torch_state, hash(others.python[1]), others.python[2], keys, rest])


def digest_of(at: object, leaves: list[Any]) -> int:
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


def seed_workers_by_data_rank(loader: object, data_rank: int) -> None:
    """`seed_everything(workers=True)` would seed them by the global rank."""
    if int(os.environ.get("PL_SEED_WORKERS", 0)) and getattr(loader, "worker_init_fn", 0) is None:
        cast(DataLoader, loader).worker_init_fn = partial(pl_worker_init_function, rank=data_rank)
