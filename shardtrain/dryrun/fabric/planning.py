"""The plan of the models that a script sets up before it first uses one."""

from typing import Any

import torch
from torch import nn
from typing_extensions import override

from shardtrain.checkpoint.format import State
from shardtrain.dryrun.fabric.script import FabricJob
from shardtrain.dryrun.fabric.watching import Watched, joined
from shardtrain.dryrun.in_process import OneRank, one_rank_of
from shardtrain.engine.optimizers import elementwise_classes
from shardtrain.errors import ConfigError
from shardtrain.plan.plan import Plan
from shardtrain.strategy.fabric_models import Forward
from shardtrain.strategy.fabric_plans import Planner
from shardtrain.strategy.ranks import AUTOCAST_DTYPES


class _Planning(OneRank, Watched):
    """Shards nothing, and stops before anything needs a weight."""

    def __init__(self, job: FabricJob) -> None:
        super().__init__(job, steps=0)
        self.plans: list[Plan] = []
        self._planner = Planner(self.config)

    @override
    def wrap(self, module: nn.Module) -> nn.Module:
        return Forward(module, self._models)

    @override
    def on_model(self, module: nn.Module) -> None:
        dtype = AUTOCAST_DTYPES.get(self.precision.precision)
        self.plans.append(self._planner.plan(module, self.mesh, dtype))

    @override
    def on_forward(self, module: nn.Module) -> None:
        if torch.is_grad_enabled():
            self._planner.refuse_misfits()
        self.stop()

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> None:
        self.stop()  # its closure has the first forward

    @override
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> State:
        if self.models:
            self.stop()
        return super().load_checkpoint(*args, **kwargs)


def plan_of(job: FabricJob) -> Plan:
    elementwise_classes(job.config.options.elementwise_optimizers)
    with one_rank_of(job.mesh, 0) as world:
        (strategy := _Planning(job).in_world(world)).run()
    if not strategy.plans:
        raise ConfigError(
            f"{job.script.path} sets up no model. Call fabric.setup(model) before the loop."
        )
    return joined(dict(zip(strategy.models, strategy.plans, strict=True)))
