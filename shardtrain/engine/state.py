"""A sharded module's weights as an ordinary state dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.tensor.shard import LocalShard
from shardtrain.tensor.sharded import Sharded, whole_value


@torch.no_grad()
def full_state_dict(module: nn.Module, rank0_only: bool = False) -> dict[str, Any]:
    """Whole, plain CPU tensors under the unsharded names, with rank 0's buffers.

    Every rank must call this. With `rank0_only`, the others get an empty dict and keep no memory.
    """
    state = module.state_dict()
    world = next(
        (value.shard.world for value in state.values() if isinstance(value, Sharded)), None
    )
    wanted = world is None or not rank0_only or world.mesh.rank(world.coords[0]) == 0
    plain = {
        name: value.cpu()
        for name, value in state.items()
        if isinstance(value, Tensor) and not isinstance(value, Sharded)
    }
    state.update(whole_state(state, wanted=wanted))
    if world is not None:
        shared = world.broadcast_object(list(plain.values()), "sharing buffers")
        plain = dict(zip(plain, world.split(shared)[0], strict=True))
    state.update({name: value.clone() for name, value in plain.items()})
    return state if wanted else {}


def whole_state(state: Mapping[str, Any], *, wanted: bool) -> dict[str, Tensor]:
    """Its sharded tensors, whole and on the CPU, or empty on a rank that only helps to gather."""
    shards = {name: value.shard for name, value in state.items() if isinstance(value, Sharded)}
    copies: dict[LocalShard, Tensor] = {}  # tied weights stay one tensor
    for name, shard in shards.items():
        if shard not in copies:
            whole = shard.world.split(whole_value(state[name]))[0]
            copies[shard] = whole.to("cpu", copy=True) if wanted else whole.new_empty(0)
    return {name: copies[shard] for name, shard in shards.items()}
