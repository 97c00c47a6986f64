"""Puts expert parallelism in place of the forwards of a model's experts."""

from typing import Any

import torch
from torch import nn

from shardtrain.comm.world import World
from shardtrain.engine.forwards import Forward
from shardtrain.parallel.expert.experts import Experts
from shardtrain.parallel.expert.listed import ListedExperts
from shardtrain.parallel.expert.stacked import StackedExperts
from shardtrain.plan.plan import ExpertsPlan


def distribute_experts(root: nn.Module, plan: ExpertsPlan, world: World) -> Experts:
    module = root.get_submodule(plan.name)
    if plan.caller is None:
        return _Stacked(module, StackedExperts(module, plan, world)).experts
    experts = ListedExperts(module, plan, world)
    for name in plan.members:
        _Member(root.get_submodule(name), experts)
    _Caller(root.get_submodule(plan.caller), experts)
    return experts


class _Stacked(Forward):
    def __init__(self, module: nn.Module, experts: StackedExperts) -> None:
        super().__init__(module)
        self.experts, experts.entrance = experts, self

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.experts(self.inner, args, kwargs)


class _Member(Forward):
    def __init__(self, module: nn.Module, experts: ListedExperts) -> None:
        super().__init__(module)
        self._experts, self._number = experts, len(experts.members)
        experts.members.append((module, self._own_forward))

    def _own_forward(self, tensor: torch.Tensor) -> Any:
        return self.inner(tensor)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._experts.call(self._number, args, kwargs)


class _Caller(Forward):
    def __init__(self, module: nn.Module, experts: ListedExperts) -> None:
        super().__init__(module)
        self._experts = experts

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._experts.around(self.inner, args, kwargs, self.module)
