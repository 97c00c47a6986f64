"""Optimizer state by parameter name, where torch keeps it by position."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from shardtrain import _torch
from shardtrain.checkpoint.format import State
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.tensor import subclasses
from shardtrain.tensor.shard import local_part
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Path, rebuild

# The state that torch's optimizers keep as one number, even for a parameter that is one too.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def by_name(optimizer: Optimizer, module: nn.Module) -> State:
    state = rebuild(optimizer.state_dict(), lambda value, path: subclasses.taken_apart(value))
    if not _is_usual(state):
        return state
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    keys = {
        number: names.get(id(parameter), number)
        for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True)
        for number, parameter in zip(saved["params"], group["params"], strict=True)
    }
    return _rekeyed(state, keys)


def by_position(state: State) -> State:
    if not _is_usual(state):
        return state
    keys = [key for group in state["param_groups"] for key in group["params"]]
    return _rekeyed(state, {key: number for number, key in enumerate(keys)})


def restore(optimizer: Optimizer, state: State, module: nn.Module, world: World) -> None:
    """Load state that is keyed by name or by position, and whole or sharded."""
    parameters: dict[object, Tensor] = {}
    if _is_usual(state):
        state = {**state, "param_groups": _in_present_order(state, optimizer, module)}
        for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
            parameters.update(zip(saved["params"], group["params"], strict=True))

    def place(value: object, path: Path) -> object:
        if not isinstance(value, Tensor) or isinstance(value, Sharded):
            return value
        if _torch.is_made_of_tensors(value):  # its first step shards what is inside
            return subclasses.with_inner(value, lambda inner: inner.to(world.device, copy=True))
        parameter = parameters.get(path[1]) if len(path) == 3 and path[0] == "state" else None
        fits = isinstance(parameter, Sharded) and value.shape == parameter.shape
        if fits and (value.ndim or path[2] not in _COUNTERS):
            shard = parameter.shard  # type: ignore[union-attr]
            return Sharded(shard.for_state(local_part(value, shard.layout, world)))
        return world.own(value.clone())  # it may lie in a mapped file

    def assemble(value: object, path: Path) -> object:
        if (whole := subclasses.put_together(value)) is value:
            return value
        return subclasses.with_inner(whole, lambda inner: inner.to(world.device))

    optimizer.load_state_dict(by_position(rebuild(rebuild(state, place), assemble)))


def _is_usual(state: State) -> bool:
    return "state" in state and "param_groups" in state


def _rekeyed(state: State, keys: Mapping[object, object]) -> State:
    return {
        **state,
        "state": {keys.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [
            {**group, "params": [keys[key] for key in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def _in_present_order(state: State, optimizer: Optimizer, module: nn.Module) -> list[State]:
    """Keys that name no parameter, being numbers or since renamed, fill the gaps in order."""
    kind, saved_groups = type(optimizer).__name__, state["param_groups"]
    advice = "Configure the optimizer as it was, or load only the weights."
    if len(saved_groups) != len(optimizer.param_groups):
        raise ShardingError(
            f"The checkpoint's optimizer has {len(saved_groups)} parameter groups, and this {kind}"
            f" has {len(optimizer.param_groups)}. {advice}"
        )
    known = dict(module.named_parameters(remove_duplicate=False))
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    groups = []
    for number, (saved, group) in enumerate(zip(saved_groups, optimizer.param_groups, strict=True)):
        keys = {id(known[key]): key for key in saved["params"] if key in known}
        unknown = [key for key in saved["params"] if key not in known]
        present = [id(parameter) for parameter in group["params"]]
        if len(present) != len(saved["params"]) or keys.keys() - set(present):
            differing = [names.get(key, "?") for key in keys.keys() ^ set(present)]
            raise ShardingError(
                f"Group {number} of {kind} has {len(present)} parameters, and the checkpoint's has"
                f" {len(saved['params'])}. They differ in {', '.join(sorted(differing)[:10])}."
                f" {advice}"
            )
        order = [keys[key] if key in keys else unknown.pop(0) for key in present]
        own_names = {key: group[key] for key in group.keys() & {"param_names"}}
        groups.append({**saved, **own_names, "params": order})
    return groups
