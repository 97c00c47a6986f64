"""Applies a plan to a module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn

from shardtrain.comm.world import World
from shardtrain.engine import pretrained
from shardtrain.engine.forwards import Checkpointed, Compiled, restore_forward
from shardtrain.engine.placing import place_parameter, refuse_unshardable
from shardtrain.errors import ConfigError
from shardtrain.init.starting import replayable, starting
from shardtrain.parallel.data.buffers import Buffers
from shardtrain.parallel.data.scheduler import UnshardScheduler
from shardtrain.parallel.data.units import Unit, detach_units
from shardtrain.parallel.lookup import tables as tables  # registers its operations
from shardtrain.parallel.tensor.layers import sum_gradient_in_region
from shardtrain.plan.plan import ROOT, Plan, UnitPlan
from shardtrain.plan.summary import fingerprint
from shardtrain.tensor.refusals import refuse
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.write_check import WriteCheck

_ATTRIBUTE = "_sharded_model"


def shard_model(module: nn.Module, plan: Plan, world: World) -> "ShardedModel":
    """Shard the module in place. If it already is, only a different plan moves any weights."""
    _check_same_plan(plan, world)
    model = vars(module).get(_ATTRIBUTE)
    with starting(module):
        if model is None or not model.still_follows(module, plan, world):
            refuse_unshardable(module, world)
            world.attached(WriteCheck).clear()  # of an earlier model, perhaps one that failed
            for inner in module.modules():
                _undo(inner)
            model = vars(module)[_ATTRIBUTE] = ShardedModel(module, plan, world)
        model.buffers.place()
    world.attached(UnshardScheduler).reduction.start_model(plan.options.reduce_dtype)
    return model


class ShardedModel:
    def __init__(self, module: nn.Module, plan: Plan, world: World) -> None:
        self.plan = plan
        self.world = world
        self.buffers = Buffers(module, world, shared=plan.options.broadcast_buffers)
        self._parameters: list[Sharded] = []
        self._hooked_nodes: list[Any] = []
        self._replayable = replayable(module, world)
        self._root, *_ = [self._make_unit(module, unit) for unit in plan.units]
        for name, attribute, value in plan.divided:
            owner = module.get_submodule(name)
            vars(owner).setdefault("_undivided", {})[attribute] = getattr(owner, attribute)
            setattr(owner, attribute, value)
        for name in plan.compiled:
            Compiled(module.get_submodule(name))
        for name in plan.checkpointed:
            Checkpointed(module.get_submodule(name), world.device)
        pretrained.attach(module)

    def _make_unit(self, module: nn.Module, plan: UnitPlan) -> Unit:
        for parameter in plan.parameters:
            replay = parameter.name in self._replayable
            placed, node = place_parameter(module, parameter, self.world, replay=replay)
            self._parameters.append(placed)
            self._hooked_nodes += [node] if node else []
            if parameter.style is not None and parameter.style.kind == "partial":
                sum_gradient_in_region(self._parameters[-1].shard)
        compiled = tuple(f"{name}." if name else "" for name in self.plan.compiled)
        unit = Unit(
            " + ".join(plan.modules) or "the root unit",
            [parameter.name for parameter in plan.parameters if not parameter.lookup],
            self.world,
            keep=not self.plan.options.reshard_after_forward,
            # Compiled code may use a weight in ways that autocast would not round for.
            exact=any(parameter.name.startswith(compiled) for parameter in plan.parameters),
        )
        names = list(plan.modules)
        if plan.name == ROOT:
            # Hooks call `self.net(x)` or `self.net.generate()` outside of any step.
            others = {name for other in self.plan.units for name in other.modules}
            names += [
                name
                for name, child in module.named_children()
                if name not in others and any(True for _ in child.parameters())
            ]
        for name in names:
            unit.attach(module.get_submodule(name))
        _ = unit.group  # moves the shards into their buffers now, while memory is free
        return unit

    def still_follows(self, module: nn.Module, plan: Plan, world: World) -> bool:
        """False if anything was added, replaced or planned anew, here or under another parent."""
        return (
            world is self.world
            and plan == self.plan
            and all(
                module.get_parameter(planned.name) is parameter and parameter.shard.plan is planned
                for planned, parameter in zip(self.plan.parameters, self._parameters, strict=True)
            )
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the module runs by its own hooks, and is planned anew if it is ever trained."""
        return

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse("pickle", "the module")

    @contextmanager
    def step(self, *, backward_follows: bool = False) -> Iterator[None]:
        """Keep the root unit gathered."""
        try:
            self._root.enter()
            yield
        finally:
            self._root.leave(backward_follows=backward_follows)

    def before_backward(self, loss: Any) -> Any:
        """Make the loss's backward reach the root unit, whichever weights this rank has used."""
        visit = self._root.group.visit
        return loss if visit is None else visit.join(loss)


def _undo(module: nn.Module) -> None:
    detach_units(module)
    restore_forward(module)
    pretrained.detach(module)
    vars(module).pop(_ATTRIBUTE, None)
    for attribute, value in vars(module).pop("_undivided", {}).items():
        setattr(module, attribute, value)


def _check_same_plan(plan: Plan, world: World) -> None:
    prints = world.gather_objects(fingerprint(plan), "comparing plans")
    if different := [rank for rank, other in enumerate(prints) if other != prints[0]]:
        raise ConfigError(
            f"sharding: rank {different[0]} resolved another plan than rank 0. Every rank needs the"
            " same sharding config, precision and model, with the same parameters frozen."
        )
