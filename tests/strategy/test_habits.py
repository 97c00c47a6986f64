"""What people ordinarily do in a LightningModule gives DDP's weights."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import ShardingError
from tests.habits import HABITS, Plain
from tests.habits.reading import FunctionalCall, GradientPenaltyOnWeights
from tests.models import Block, vectors
from tests.training import assert_equals_ddp, train


def equals_ddp(name, *shardings):
    make, batch, arguments = HABITS[name]
    assert_equals_ddp(make, batch, *shardings, **arguments)


@pytest.mark.parametrize("name", HABITS)
def test_habit_equals_ddp(ranks, name):
    ranks(2, equals_ddp, name, None, {"reshard_after_forward": False, "defer_reduce": True})


class ChangesBetweenPasses(Plain):
    class block(Block):
        scale = 1.0

        def forward(self, x):
            x = F.dropout(x, 0.3, self.training)
            return super().forward(x * self.scale * random.uniform(0.5, 1.5))

    def training_step(self, batch, batch_idx):
        random.seed(batch_idx)
        loss = self.eval().step_loss(batch)
        for block in self.train().net.blocks:
            block.scale *= 0.8
        return loss + self.step_loss(batch)


def checkpointing_equals_ddp(make):
    assert_equals_ddp(make, vectors, {"activation_checkpointing": True})


@pytest.mark.parametrize("make", [ChangesBetweenPasses, FunctionalCall, GradientPenaltyOnWeights])
def test_a_recompute_sees_what_its_forward_saw(ranks, make):
    ranks(2, checkpointing_equals_ddp, make)


class KeepsItsOwnGradients(Plain):
    def training_step(self, batch, batch_idx):
        weight = self.net.blocks[0].up.weight
        (own,) = torch.autograd.grad(self.step_loss(batch), weight)
        torch.zeros_like(weight).add_(own.square())
        return self.step_loss(batch)


class DropsItsOwnWeights(Plain):
    class block(Block):
        def forward(self, x):
            self.up.weight.data.mul_(torch.rand(10, 6, device=x.device) > 0.3)
            return super().forward(x)


class Marked(nn.Parameter):
    pass


class MarksAParameter(Plain):
    def __init__(self):
        super().__init__()
        self.net.head.weight = Marked(self.net.head.weight.data)


with_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="gone in torch 2.16")


class ScriptsALayer(Plain):
    def __init__(self):
        super().__init__()
        self.net.head = torch.jit.script(self.net.head)


def is_refused(make, sharding, message):
    with pytest.raises(ShardingError, match=message):
        train(make, vectors, sharding)


@pytest.mark.parametrize(
    ("make", "sharding", "message"),
    [
        (KeepsItsOwnGradients, None, "different values into net.blocks.0.up.weight"),
        (DropsItsOwnWeights, None, "different values into net.blocks.0.up.weight"),
        (DropsItsOwnWeights, {"activation_checkpointing": True}, "written during a forward"),
        (MarksAParameter, None, "net.head.weight is a Marked"),
        pytest.param(ScriptsALayer, None, "net.head is TorchScript", marks=with_torchscript),
    ],
)
def test_what_cannot_equal_ddp_is_refused(ranks, make, sharding, message):
    ranks(2, is_refused, make, sharding, message)
