"""A recompute draws its forward's random numbers, whatever holds the inputs and the generator."""

import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.models import Block, Stack, vectors
from tests.training import Task, assert_equals_ddp


@dataclass
class Boxed:
    x: torch.Tensor


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Dropping(Block):
    def forward(self, box):
        return type(box)(x=box.x + self.down(F.dropout(self.up(box.x), 0.5)))


class WithOwnGenerators(Block):
    def __init__(self):
        super().__init__()
        self.python, self.numpy = random.Random(1), np.random.default_rng(2)

    def forward(self, box):
        box.generator = getattr(box, "generator", None) or torch.Generator(box.x.device)
        mask = torch.rand(4, 10, generator=box.generator, device=box.x.device) > 0.5
        hidden = self.up(box.x) * mask * (self.python.random() + self.numpy.random())
        return SimpleNamespace(x=box.x + self.down(hidden), generator=box.generator)


def through_boxes(holder, net, x):
    box = holder(x=net.first(x))
    for block in net.blocks:
        box = block(box)
    return net.head(box.x).float().square().mean()


def noisy(holder, block=Dropping):
    return lambda: Task(Stack(block), partial(through_boxes, holder))


def equals_ddp(holder, block, precision):
    sharding = {"activation_checkpointing": True}
    assert_equals_ddp(noisy(holder, block), vectors, sharding, precision=precision)


@pytest.mark.parametrize(
    ("holder", "block", "precision"),
    [
        (Boxed, Dropping, "32-true"),
        (Slotted, Dropping, "bf16-mixed"),
        (SimpleNamespace, WithOwnGenerators, "32-true"),
    ],
)
def test_checkpointed_blocks_end_on_ddps_weights(ranks, holder, block, precision):
    ranks(2, equals_ddp, holder, block, precision)
