"""Keeps tensor peers acting as one data rank: one batch, one random stream, one count."""

import os
import random
import zlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from shardtrain.comm.world import World
from shardtrain.errors import ShardingError


def share_random_state(world: World) -> None:
    """Adopt the first peer's generators, whatever the others were seeded with or have drawn."""
    own = world.random_state(), random.getstate(), np.random.get_state()
    doing = "sharing random generators"
    torch_state = world.broadcast_object(own[0], doing, axis="tensor")
    python_state, numpy_state = world.broadcast_object({"state": own[1:]}, doing, axis="tensor")[
        "state"
    ]
    world.set_random_state(torch_state)
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def check_same_batch(batch: Any, world: World) -> None:
    """Called before the batch moves to the device, so that the host need not wait for it."""
    leaves: list[Any] = []
    apply_to_collection(
        batch, (Tensor, np.ndarray, str, bytes, int, float), leaves.append, allow_frozen=True
    )
    digests = world.gather_objects(world.each(_digest, leaves), "comparing batches", "tensor")
    if any(world.split(world.each(lambda at, digests: len(set(digests)) > 1, digests))):
        raise ShardingError(
            "Tensor-parallel peers got different batches, but they compute one batch together."
            " Split data by trainer.distributed_sampler_kwargs['rank'] and ['num_replicas'], not by"
            " the global rank, and draw random numbers from the global generators of torch, numpy"
            " or random, or from ones seeded by that data rank."
        )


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
