"""A sharded module's weights as an ordinary state dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain import formats
from shardtrain.tensor import subclasses
from shardtrain.tensor.shard import LocalShard
from shardtrain.tensor.sharded import Sharded, whole_value


@torch.no_grad()
def full_state_dict(module: nn.Module, rank0_only: bool = False) -> dict[str, Any]:
    """Whole, plain CPU tensors under the unsharded names, with rank 0's buffers.

    Every rank must call this. With `rank0_only`, the others get an empty dict and keep no memory.
    """
    state = module.state_dict()
    world = next((shard.world for value in state.values() for shard in shards_in(value)), None)
    wanted = world is None or not rank0_only or world.mesh.rank(world.coords[0]) == 0
    plain = {
        name: value.cpu()
        for name, value in state.items()
        if isinstance(value, Tensor) and not shards_in(value)
    }
    state.update(whole_state(state, wanted=wanted))
    if world is not None:
        shared = world.broadcast_object(list(plain.values()), "sharing buffers")
        plain = dict(zip(plain, world.split(shared)[0], strict=True))
    state.update({name: value.clone() for name, value in plain.items()})
    return state if wanted else {}


def whole_state(state: Mapping[str, Any], *, wanted: bool) -> dict[str, Tensor]:
    """Its sharded tensors, whole and on the CPU, or empty on a rank that only helps to gather."""
    copies: dict[LocalShard, Tensor] = {}  # tied weights stay one tensor

    def copy_of(tensor: Any) -> Tensor:
        if (shard := tensor.shard) not in copies:
            whole = shard.world.split(whole_value(tensor))[0]
            copies[shard] = whole.to("cpu", copy=True) if wanted else whole.new_empty(0)
        return copies[shard]

    def whole(value: Any) -> Tensor:
        inner = list(map(copy_of, subclasses.inner_tensors(value)))
        return subclasses.with_inner(value, copy_of) if wanted else inner[0]

    return {name: whole(value) for name, value in state.items() if shards_in(value)}


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters under all their names, with a quantised one's parts in its place."""
    parameters: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    is_packed = any(formats.LAYER_ATTRIBUTE in vars(layer) for layer in module.modules())
    if is_packed or any(map(formats.is_quantised, parameters.values())):
        from shardtrain.engine.quantised.weights import with_parts

        return with_parts(module)
    return parameters


def shards_in(value: object) -> list[LocalShard]:
    """A quantised weight may wrap several."""
    return [own.shard for own in subclasses.inner_tensors(value) if isinstance(own, Sharded)]
