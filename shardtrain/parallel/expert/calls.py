"""A call of stacked experts, on the side that sends tokens and adds up what comes back."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.plan.plan import ExpertsPlan
from shardtrain.tensor.activation import plain
from shardtrain.tensor.sequence.collectives import collective
from shardtrain.tensor.sequence.rules import aligned
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.shard import Args, Function, Kwargs


class Convention(NamedTuple):
    """How a model calls its experts. Arguments are known by position or by name."""

    keys: list[int | str]  # of the tokens, the ids and the weights
    constants: dict[Any, Any]
    positional: int
    ndim: int
    id_type: torch.dtype

    def call(
        self, plan: ExpertsPlan, forward: Function, tokens: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        """On rows, with as many dimensions as the model's own call had."""
        leading = (None,) * (self.ndim - 2)
        tensors = tokens[leading], ids.to(self.id_type)[leading], weights[leading]
        given: dict[Any, Any] = self.constants | dict(zip(self.keys, tensors, strict=True))
        output = forward(*[given.pop(n) for n in range(self.positional)], **given)
        if not isinstance(output, Tensor) or output.shape[:-1] != tensors[0].shape[:-1]:
            raise unfit(plan, "does not return one row for each token")
        return output.flatten(0, -2)


# Of tokens and ids: each token's result for each of its choices.
Fetch = Callable[[Convention, Tensor, Tensor], Tensor]


def mix(
    plan: ExpertsPlan, world: World, fetch: Fetch, forward: Function, args: Args, kwargs: Kwargs
) -> Tensor:
    """What `forward` would return with all experts."""
    convention, (tokens, ids, weights) = _understood(plan, forward, args, kwargs)

    def weighed(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        results = fetch(convention, tokens, ids)
        return (results * weights.unsqueeze(-1)).sum(1).to(results.dtype)

    rows = (tensor.flatten(0, -2) for tensor in (tokens, ids.long(), weights))
    output = _of_positions(weighed, world, plan.cut.tensor_ranks > 1, *rows)
    return output.reshape(*tokens.shape[:-1], output.shape[-1])


def unfit(plan: ExpertsPlan, fault: str) -> ShardingError:
    key = f"rules.{plan.rule}" if plan.rule else "mesh"
    return ShardingError(
        f"sharding.{key}: {plan.name} {fault}. Stacked experts take tokens [..., width],"
        " the ids [..., k] of their experts and their weights [..., k], and return the weighted"
        " sum of what each expert makes of each token by itself. Put them in such a module or"
        " in a ModuleList, or give them parallel: none."
    )


def _understood(
    plan: ExpertsPlan, forward: Function, args: Args, kwargs: Kwargs
) -> tuple[Convention, Args]:
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    keys = [key for key, value in given.items() if isinstance(value, Tensor)]
    if kwargs:
        places = {name: n for n, name in enumerate(inspect.signature(forward).parameters)}
        keys.sort(key=lambda key: key if isinstance(key, int) else places.get(key, len(places)))
    floats = [key for key in keys if given[key].is_floating_point()]
    keys = [*floats[:1], *(key for key in keys if key not in floats), *floats[1:]]
    tensors = tuple(map(given.pop, keys))
    if not (
        (len(keys), len(floats)) == (3, 2)
        and tensors[0].ndim > 1
        and tensors[0].shape[:-1] == tensors[1].shape[:-1]
        and tensors[1].shape == tensors[2].shape
        and tensors[1].dtype != torch.bool
    ):
        got = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors)
        raise unfit(plan, f"is called with {got or 'no tensor'}")
    return Convention(keys, given, len(args), tensors[0].ndim, tensors[1].dtype), tensors


def _of_positions(send: Function, world: World, is_cut: bool, *inputs: Tensor) -> Tensor:
    """Context peers send their own positions. Tensor peers send all, to different experts."""
    tokens = inputs[0]
    if not isinstance(tokens, SequenceShard) or tokens.state.split.dim != 0:
        if not is_cut:
            return cast(Tensor, send(*map(plain, inputs)))
        shared = (collective("share", plain(t), world, "tensor") for t in inputs)
        return collective("sum", send(*shared), world, "tensor")
    split = tokens.state.split
    own = [aligned(tensor, split, 2) for tensor in inputs]
    if split.axis == "context":
        return SequenceShard.of(_of_positions(send, world, is_cut, *own), split)
    if not is_cut:
        return SequenceShard.of(split.take(send(*map(split.join, own))), split)
    output = send(*(split.unstacked(split.run("gather", t)) for t in own))
    return SequenceShard.of(split.run("scatter", split.stacked(output)), split)
