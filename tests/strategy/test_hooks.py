"""Gradient hooks fire as under DDP, whenever they were registered."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook

from tests.models import Stack, squared, vectors
from tests.strategy.test_layouts import MLP
from tests.training import Task, batches, quiet_trainer, train


class Hooked(Task):
    def __init__(self, early):
        super().__init__(Stack(), squared)
        self.net.blocks[0].unused = nn.Parameter(torch.ones(2))
        self.heard = {name: [] for name in ("all", "any", "before", "after", "unused", "removed")}
        self.early = early
        if early:
            self.register()

    def on_train_start(self):
        if not self.early and not self.heard["all"]:
            self.register()

    def register(self):
        blocks, heard = self.net.blocks, self.heard
        weights = [blocks[0].up.weight, blocks[2].down.bias, blocks[0].unused]
        register_multi_grad_hook(weights, lambda found: self.note("all", found))
        register_multi_grad_hook(weights, lambda found: self.note("any", []), mode="any")
        weight = blocks[1].up.weight
        self.nodes = [weight.expand_as(weight).grad_fn.next_functions[0][0]]
        self.nodes.append(get_gradient_edge(blocks[0].unused).node)
        self.nodes[0].register_prehook(lambda found: self.note("before", found) or (found[0] * 2,))
        self.nodes[0].register_hook(lambda _, found: self.note("after", found, weight))
        self.nodes[1].register_hook(lambda *_: heard["unused"].append(1))
        self.handle = self.nodes[0].register_hook(lambda *_: heard["removed"].append(1))

    def note(self, name, gradients, weight=None):
        assert weight is None or weight.grad is not None
        self.heard[name].append([None if g is None else g.clone() for g in gradients])

    def on_train_batch_end(self, *_):
        self.handle.remove()


def hear_what_they_hear_under_ddp(early, sharding):
    results = []
    for strategy, second in [
        ("ddp_find_unused_parameters_true",) * 2,
        (sharding, {"units": "net"}),
    ]:
        tensor = sharding.get("mesh", {}).get("tensor", 1)
        module = train(lambda: Hooked(early), vectors, strategy, tensor=tensor)
        if dist.get_backend() == "gloo" and not sharding:  # Lightning moves DDP's off the card
            quiet_trainer(second).fit(module, batches(vectors, 1))
        results.append(module.heard)
    assert len(results[0]["all"]) >= 3 and len(results[0]["removed"]) == 1
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize("sharding", [{}, {"mesh": {"tensor": 2}, "rules": MLP}])
def test_multi_grad_hooks_and_hooks_on_the_node_fire(ranks, sharding):
    ranks(2, hear_what_they_hear_under_ddp, False, sharding)


@pytest.mark.ranks("gloo", "native")  # moving a weight to a card drops its node under DDP
def test_they_fire_too_if_registered_before_sharding(ranks):
    ranks(2, hear_what_they_hear_under_ddp, True, {})
