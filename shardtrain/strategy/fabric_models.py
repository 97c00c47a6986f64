"""The models of a hand-written loop, each with its engine."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from shardtrain.comm.world import World
from shardtrain.engine.engine import Engine, engine_of, shard_model
from shardtrain.errors import ShardingError
from shardtrain.init.starting import refuse_unfilled
from shardtrain.plan.config import ShardingConfig
from shardtrain.strategy import internals
from shardtrain.strategy.fabric_batches import Batches
from shardtrain.strategy.fabric_plans import Planner
from shardtrain.tensor import activation
from shardtrain.tensor.sharded import Sharded


class Models:
    """Knows each model and optimizer by a name that all ranks share, and keeps none alive."""

    def __init__(self, config: ShardingConfig) -> None:
        self.batches = Batches()
        self._planner = Planner(config)
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._adapted: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()
        self._robbed: WeakKeyDictionary[Engine, str] = WeakKeyDictionary()
        self._started: WeakSet[Engine] = WeakSet()
        self._count = 0

    def _name(self, one: object) -> str:
        self._count += 1
        return f"{type(one).__name__} (number {self._count} to be set up)"

    def add(self, module: nn.Module, world: World, autocast_dtype: torch.dtype | None) -> "Forward":
        plan = self._planner.plan(module, world.mesh, autocast_dtype)
        name, own = self._name(module), set(map(id, module.parameters()))
        for other in self._names:
            shares = other is not module and not own.isdisjoint(map(id, other.parameters()))
            if shares and (earlier := engine_of(other)):
                self._robbed[earlier] = name
        engine, self._names[module] = shard_model(module, plan, world), name
        if engine not in self._started:
            self._started.add(engine)
            engine.start_run(training=True)
            self.batches.add(engine.exchange, world)
        return Forward(module, self)

    def run(self, module: nn.Module, call: Callable[[], object], inputs: object) -> object:
        engine = engine_of(module)
        if engine is None:  # a copy, or by now a part of a larger model
            return call()
        if engine in self._robbed:
            raise ShardingError(
                f"{self._names[module]} shares parameters with {self._robbed[engine]}, which has"
                " sharded them anew. Make both the children of one module, and set up only that."
            )
        if training := torch.is_grad_enabled():
            self._planner.refuse_misfits()
        refuse_unfilled(module)
        self.batches.before_forward(inputs, training=training)
        return engine.forward(call, self._names[module])

    def adapt(self, optimizer: Optimizer) -> str:
        """Returns its name. Its parameters are sharded in place, so it may be older than that."""
        if optimizer not in self._adapted:
            if strays := unsharded_parameters(optimizer):
                raise ShardingError(
                    f"{type(optimizer).__name__} holds {len(strays)} parameter(s) of no model that"
                    f" has been set up, such as one of shape {list(strays[0].shape)}, so ranks"
                    " would train them apart. Put each into a module, and set that up."
                )
            first = next(id(p) for group in optimizer.param_groups for p in group["params"])
            holders = (one for one in self._names if first in map(id, one.parameters()))
            # A copy's parameters have no engine of their own, and any engine can adapt for them.
            next(filter(None, map(engine_of, (*holders, *self._names)))).adapt(optimizer)
            self._adapted[optimizer] = self._name(optimizer)
        return self._adapted[optimizer]

    def end_training(self) -> None:
        for engine in self._started:
            engine.end_training()

    def __deepcopy__(self, memo: dict[int, object]) -> "Models":
        return self


activation.blind_hooks.add(internals.is_fabrics_own_hook)


def unsharded_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = optimizer.param_groups
    return [p for group in groups for p in group["params"] if not isinstance(p, Sharded)]


class Forward(nn.Module):
    """Stands where DDP's wrapper does, so Fabric sends steps and marked methods through it."""

    def __init__(self, module: nn.Module, models: Models) -> None:
        super().__init__()
        self.module, self._models = module, models

    @torch.compiler.disable
    def forward(self, *args: object, **kwargs: object) -> object:
        return self._models.run(self.module, partial(self.module, *args, **kwargs), (args, kwargs))


def unwrapped(value: object) -> object:
    return value.module if isinstance(value, Forward) else value
