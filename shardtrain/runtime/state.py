"""A sharded module's weights as an ordinary state dict."""

from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.tensor.reading import whole_value
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.store import Store


@torch.no_grad()
def full_state_dict(module: nn.Module, rank0_only: bool = False) -> dict[str, Any]:
    """Whole, plain CPU tensors under the unsharded names, with rank 0's buffers.

    Every rank must call this. With `rank0_only`, the others get an empty dict and keep no memory.
    """
    state = module.state_dict()
    world = next(
        (value.store.world for value in state.values() if isinstance(value, Sharded)), None
    )
    wanted = world is None or not rank0_only or world.mesh.rank(world.positions[0]) == 0
    copies: dict[Store, Tensor] = {}  # tied weights stay one tensor
    plain = {
        name: value.cpu()
        for name, value in state.items()
        if isinstance(value, Tensor) and not isinstance(value, Sharded)
    }
    for name, value in state.items():
        if isinstance(value, Sharded):
            store = value.store
            if store not in copies:
                whole = store.world.split(whole_value(value))[0]
                copies[store] = whole.to("cpu", copy=True) if wanted else whole.new_empty(0)
            state[name] = copies[store]
    if world is not None:
        plain = dict(
            zip(
                plain,
                world.split(world.broadcast_object(list(plain.values()), "sharing buffers"))[0],
                strict=True,
            )
        )
    state.update({name: value.clone() for name, value in plain.items()})
    return state if wanted else {}
