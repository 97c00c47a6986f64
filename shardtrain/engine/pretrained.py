"""`save_pretrained` of a sharded module: all ranks gather, and one writes each folder."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from shardtrain.comm.tags import Saving
from shardtrain.comm.world import World
from shardtrain.engine.state import shards_in, whole_state
from shardtrain.errors import ShardingError
from shardtrain.parallel.data.units import gathered
from shardtrain.tensor.shard import Function
from shardtrain.tensor.sharded import Sharded

_METHOD = "save_pretrained"


def attach(module: nn.Module) -> None:
    """The libraries write on one rank, or on all at once, and know nothing of collectives."""
    for inner in module.modules():
        if callable(getattr(type(inner), _METHOD, None)) and _METHOD not in vars(inner):
            vars(inner)[_METHOD] = _SavePretrained(inner)


def detach(module: nn.Module) -> None:
    if isinstance(vars(module).get(_METHOD), _SavePretrained):
        del vars(module)[_METHOD]


class _SavePretrained:
    """Stands in one module's `save_pretrained`, and calls it with whole weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @property
    def _save(self) -> Function:
        return getattr(type(self._module), _METHOD).__get__(self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._save)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.__signature__.bind(*args, **kwargs)
        given = call.arguments.get("state_dict", kwargs.get("state_dict"))
        state = self._module.state_dict() if given is None else given
        shards = [shard for value in state.values() for shard in shards_in(value)]
        if not shards:
            return self._save(*args, **kwargs)
        world, needed = shards[0].world, _needed(self._module, state)
        # Inside `gathered`, one rank may save alone.
        alone = all(shard.is_inside_unit and shard.layout.cut is None for shard in shards)
        writes = alone or _is_first_to_ask(world, call)
        whole = {**state, **whole_state(needed, wanted=writes)}
        if given is not None:
            named = call.arguments if "state_dict" in call.arguments else _rest(call)
            named["state_dict"] = whole
        if alone:
            return self._save_from(whole, call)
        # peft computes a prompt adapter's weights by running its encoder.
        with gathered(getattr(self._module, "prompt_encoder", nn.Module())):
            return _on_writers(world, lambda: self._save_from(whole, call) if writes else None)

    def _save_from(self, state: dict[str, Any], call: inspect.BoundArguments) -> Any:
        vars(self._module)["state_dict"] = lambda *args, **kwargs: dict(state)
        try:
            return self._save(*call.args, **call.kwargs)
        finally:
            del vars(self._module)["state_dict"]


def _rest(call: inspect.BoundArguments) -> Any:
    """What the call's `**kwargs` holds."""
    return call.arguments[list(call.signature.parameters)[-1]]


def _needed(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """peft saves only its adapters, and the base may be too large to gather."""
    if not isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ())):
        return state
    adapters = {name for adapter in module.peft_config for name in state if adapter in name}  # type: ignore[union-attr]
    parameters = dict(module.named_parameters(remove_duplicate=False))  # no quantised one's scales
    embeddings = set()
    for end in ("input", "output"):
        with suppress(AttributeError, NotImplementedError):  # the model has none
            layer = getattr(module, f"get_{end}_embeddings")()
            embeddings |= {p.shard for p in layer.parameters() if isinstance(p, Sharded)}
    return {
        name: value
        for name, value in state.items()
        if name in adapters
        or (isinstance(value, Tensor) and value.ndim < 2 and name in parameters)
        or getattr(value, "shard", None) in embeddings
    }


def _is_first_to_ask(world: World, call: inspect.BoundArguments) -> bool:
    folder = os.path.abspath(next(iter(call.arguments.values())))
    asked = folder if call.arguments.get("is_main_process", True) else None
    folders = world.gather_objects(asked, Saving("starting save_pretrained"))
    return asked is not None and folders.index(asked) == world.mesh.rank(world.coords[0])


def _on_writers(world: World, write: Callable[[], Any]) -> Any:
    """The files are there when this returns on any rank, or else all raise."""
    try:
        result, failure = write(), None
    except Exception as error:
        result, failure = None, error
    with world.without_timeout():
        failures = world.gather_objects(failure and repr(failure), "ending save_pretrained")
    if failure is not None:
        raise failure
    for rank, other in enumerate(failures):
        if other is not None:
            raise ShardingError(f"save_pretrained failed on rank {rank}: {other}")
    return result
