"""Calls a block as one graph: dynamo captures and guards it, and its lowering is compiled."""

import logging
import threading
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import count
from types import FunctionType
from typing import Any, NamedTuple, cast
from weakref import ref

import torch
from torch import Tensor, fx, nn

from shardtrain import _torch, trees
from shardtrain.comm.real import RealWorld
from shardtrain.engine.graphs import experts, recorders
from shardtrain.engine.graphs.collectives import Caller, NotOneGraph
from shardtrain.engine.graphs.lowering import Lowering, Positions, Role, restored, unwrapped
from shardtrain.engine.graphs.stand_ins import forward_to, stand_in_for
from shardtrain.parallel.data.gather import call_gathered
from shardtrain.parallel.tensor.layers import TPStyle
from shardtrain.parallel.tensor.region import TPRegion
from shardtrain.patching import patched, swapped
from shardtrain.plan.plan import ParameterPlan
from shardtrain.tensor import registry
from shardtrain.tensor.activation import Activation
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.tensor.sharded import Sharded

log = logging.getLogger(__name__)
Slot = tuple[dict[str, Any], str, Sharded]
_NOT_COMPILED: tuple[type[Exception], ...] = (NotOneGraph, *_torch.compiler_errors())
_STYLES = ("colwise", "rowwise", "vocab", "partial")


class _Call(NamedTuple):
    """What a captured graph needs besides the tensors that dynamo gives it."""

    caller: Caller
    meant: dict[int, tuple[Tensor, ParameterPlan | None]]  # by the id of what dynamo sees
    region: TPRegion | None
    regathers: bool
    stance: AbstractContextManager[object]


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()
_numbers = count()


class OneGraph:
    """Owns what is known of one block's chances to be one graph."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._caller: Caller | None = None
        # A recompute must go as its forward did, so only a block that never was one is given up.
        self._has_been_one: dict[Hashable, bool] = {}

    def __call__(self, forward: Function, slots: Sequence[Slot], args: Args, kwargs: Kwargs) -> Any:
        """NotImplemented if it cannot be one. Nothing has run then."""
        weights = list({id(weight): weight for _, _, weight in slots}.values())
        shards = list(trees.leaves((args, kwargs), Activation))
        styles = (weight.shard.style for weight in weights)
        region = next((style.region for style in styles if isinstance(style, TPStyle)), None)
        occasion = self._module.training, torch.is_grad_enabled()
        if self._has_been_one.get(occasion) is False:
            return NotImplemented
        members = experts.members_of(self._module)
        inside = {id(slot.tensor) for member in members for slot in member.weights}
        if not _may_be_one([w for w in weights if id(w) not in inside], shards, region):
            return NotImplemented
        world = weights[0].shard.world if weights else shards[0].state.split.world
        if not isinstance(world, RealWorld):
            return NotImplemented
        if self._caller is None or self._caller.world is not world:
            self._caller = Caller(_name_of(self._module, weights), world)
        # Inside a checkpoint nothing is saved anyway.
        regathers = not _torch.saved_tensor_hooks_in_force() and _torch.saved_tensor_hooks_allowed()
        call = _Call(self._caller, {}, region, regathers, _torch.present_compiler_stance()())

        def run(values: list[Tensor]) -> Any:
            given = [*zip(weights, values, strict=True), *((shard, shard) for shard in shards)]
            capture = _capturing(cast(Hashable, type(self._module)), occasion)
            with experts.marked(members):
                return _on_stand_ins(call, given, slots, partial(capture, forward), (args, kwargs))

        try:
            with recorders.postponed(self._module):
                output = call_gathered(run, (weights,), {}, sliced=True) if weights else run([])
        except _NOT_COMPILED as error:
            log.info("sharding.compile: %s is not one graph: %s", self._caller.name, error)
            self._has_been_one.setdefault(occasion, False)
            return NotImplemented
        self._has_been_one[occasion] = True
        return output


def _name_of(module: nn.Module, weights: list[Sharded]) -> str:
    for own, weight in module.named_parameters():
        if weights and weight is weights[0]:
            return weights[0].shard.name.removesuffix(f".{own}")
    return type(module).__name__


def _may_be_one(weights: list[Sharded], shards: list[Activation], region: TPRegion | None) -> bool:
    plans = (weight.shard.plan for weight in weights)
    return (
        not (_torch.is_transforming() or registry.users_handlers())
        and not (region and region.is_open)
        and all(isinstance(shard, SequenceShard) for shard in shards)
        and all(
            plan is not None
            and not (plan.lookup or plan.is_head)
            and (plan.style is None or plan.style.kind in _STYLES)
            for plan in plans
        )
    )


def _on_stand_ins(
    call: _Call,
    given: list[tuple[Tensor, Tensor]],
    slots: Sequence[Slot],
    capture: Function,
    arguments: tuple[Args, Kwargs],
) -> Any:
    """`given` has each weight and shard, with its value."""
    seen: dict[int, Tensor] = {}
    stand_ins: dict[int, tuple[ref[Tensor], Tensor]] = {}
    for tensor, value in {id(tensor): (tensor, value) for tensor, value in given}.values():
        plan = tensor.shard.plan if isinstance(tensor, Sharded) else None
        if plan is None or plan.layout.cut is not None:
            seen[id(tensor)] = stand_in_for(tensor)
            stand_ins[id(seen[id(tensor)])] = ref(seen[id(tensor)]), tensor
        call.meant[id(seen.setdefault(id(tensor), value))] = value, plan
    arguments = trees.mapped(arguments, Activation, lambda shard: seen[id(shard)])
    with (
        swapped([(table, name, seen[id(weight)]) for table, name, weight in slots]),
        patched(_running, "call", call),
        torch.compiler.set_stance("default"),  # a backend that is forced is for the lowering
    ):
        output = capture(*arguments)
    output = trees.mapped(output, Tensor, lambda t: stand_ins.get(id(t), (t, t))[1], trees.records)
    del arguments
    seen.clear()
    for reference, tensor in stand_ins.values():
        if (escaped := reference()) is not None:
            forward_to(escaped, tensor)
    return output


@cache
def _capturing(kind: Hashable, occasion: Hashable) -> Function:
    """Each has its own allowance of graphs, so that `generate` cannot use up that of training."""

    def capture(forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # stand-ins have no values
            raise NotOneGraph("the compiler is turned off")
        return forward(*args, **kwargs)

    return _compiled_apart(capture, backend=_captured)


def _compiled_apart(function: Any, **options: Any) -> Function:
    """Dynamo allows each code object only a few graphs, and notes changing sizes by its name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    own = FunctionType(code, globals(), closure=function.__closure__)
    return cast(Function, torch.compile(own, fullgraph=True, **options))


def _captured(graph: fx.GraphModule, examples: Sequence[object]) -> Function:
    compiled: dict[Hashable, tuple[Lowering, Function]] = {}

    def with_handlers(*inputs: Any) -> list[Any]:
        with _torch.with_function_handlers():  # dynamo turns them off around its graphs
            return run(*inputs)

    def run(*inputs: Any) -> list[Any]:
        call = cast(_Call, _running.call)
        world, audit = call.caller.world, call.region.audit if call.region else None
        values, splits, roles = [], [], list[Role]()
        for given in inputs:
            value, plan = call.meant.get(id(given), (given, None))
            value, own = unwrapped(value)
            if isinstance(value, Sharded | Activation):
                raise NotOneGraph("it reads a sharded tensor that is not its own")
            values.append(value)
            splits += own
            roles.append(plan or tuple(Positions(s.axis, s.dim, s.outer, s.inner) for s in own))
        place = world.mesh, world.coords[0]
        key = *map(_without_name, roles), place, audit is None, call.regathers
        if key not in compiled:
            lowering = Lowering(graph, roles, place, audit, regathers=call.regathers)
            compiled[key] = lowering, _compile(lowering)
        lowering, function = compiled[key]
        with call.stance, experts.running(lowering.sites):
            outputs = function(call.caller.handle, [split.length for split in splits], *values)
        assert lowering.origins is not None
        pairs = zip(outputs, lowering.origins, strict=True)
        return [restored(output, origins, splits) for output, origins in pairs]

    return with_handlers


def _without_name(role: Role) -> Hashable:
    if isinstance(role, ParameterPlan):
        return role.layout.shape, role.layout.cut, role.style
    return role


def _compile(lowering: Lowering) -> Function:
    @torch.compiler.allow_in_graph
    def lowered(*arguments: Any) -> Any:
        return lowering(*arguments)

    def block(*arguments: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise NotOneGraph("the compiler is turned off")
        return lowered(*arguments)

    return _compiled_apart(block)
