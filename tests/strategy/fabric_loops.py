"""Hand-written loops that know nothing of their strategy, and a way to run them on each."""

import copy
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn

from shardtrain import FabricStrategy, full_state_dict
from tests.models import Block, Stack, squared
from tests.training import noting, own_device, sgd

STEPS = 3
SPLIT = {
    "mesh": {"tensor": 2},
    "rules": {
        "up": {"match": "blocks.*.up", "parallel": "colwise"},
        "down": {"match": "blocks.*.down", "parallel": "rowwise"},
    },
}


class Critic(nn.Module):
    """Has buffers, and shares the name `head` with `Stack`, but no blocks."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.norm(self.first(x))))


class Data(NamedTuple):
    """Batches that differ by step and by data rank."""

    rank: int
    device: torch.device

    def of_rank(self, rank, step):
        return torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * rank + step))

    def __call__(self, step):
        return self.of_rank(self.rank, step).to(self.device)


@contextmanager
def launched(strategy=None, **arguments):
    if strategy is None or isinstance(strategy, dict):
        strategy = FabricStrategy(strategy)
    size = dist.get_world_size()
    fabric = Fabric(strategy=strategy, accelerator=own_device().type, devices=size, **arguments)
    fabric.launch()
    try:
        yield fabric
    finally:
        if isinstance(fabric.strategy, FabricStrategy):
            fabric.strategy.teardown()


def ddp():
    return DDPStrategy(find_unused_parameters=True)


def weights_after(loop, strategy, tensor=1, arguments=dict):
    """Ranks build from different seeds. Repeating a batch on a tensor group changes no average."""
    with launched(strategy, **arguments()) as fabric:
        torch.manual_seed(fabric.global_rank)
        models = loop(fabric, Data(fabric.global_rank // tensor, fabric.device))
        return fabric.broadcast([full_state_dict(model) for model in models])


def assert_equals_ddp(loop, *shardings, atol=1e-5, arguments=dict):
    """`arguments()` are Fabric's. A loop returns the models that it has trained."""
    tensor = (shardings[0] or {}).get("mesh", {}).get("tensor", 1)
    expected = weights_after(loop, ddp(), tensor, arguments)
    torch.manual_seed(0)
    moved = (expected[0]["head.bias"] - Stack().head.bias).abs().max()
    assert 20 * atol < moved < 1, "the first model is no Stack from seed 0 that has been trained"
    for sharding in shardings:
        found = weights_after(loop, sharding, tensor, arguments)
        with noting(f"with sharding {sharding}"):
            torch.testing.assert_close(found, expected, rtol=0, atol=atol)


def train(fabric, model, optimizer, data, steps=range(STEPS), **clipping):
    for step in steps:
        optimizer.zero_grad()
        fabric.backward(squared(model, data(step)))
        if clipping:
            fabric.clip_gradients(model, optimizer, **clipping)
        optimizer.step()
    return [model]


def set_up(fabric, make_optimizer=sgd):
    model = Stack()
    return fabric.setup(model, make_optimizer(model.parameters()))


def together(fabric, data):
    return train(fabric, *set_up(fabric), data)


def model_first(fabric, data):
    model = fabric.setup_module(Stack())
    return train(fabric, model, fabric.setup_optimizers(sgd(model.parameters())), data)


def optimizer_first(fabric, data):
    """Adagrad makes its state at once, in the unsharded shapes."""
    with fabric.init_module():
        model = Stack()
    adagrad = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.5)
    optimizer = fabric.setup_optimizers(adagrad)
    return train(fabric, fabric.setup_module(model), optimizer, data)


def optimizer_never_set_up(fabric, data):
    model = Stack()
    optimizer = sgd(model.parameters())
    return train(fabric, fabric.setup(model), optimizer, data)


def clipped_by_norm(fabric, data):
    return train(fabric, *set_up(fabric), data, max_norm=0.2)


def clipped_by_value(fabric, data):
    return train(fabric, *set_up(fabric), data, clip_val=0.03)


def accumulating(fabric, data):
    model, optimizer = set_up(fabric)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for step in range(3 * STEPS):
        with fabric.no_backward_sync(model, enabled=step % 3 < 2):
            squared(model, data(step)).backward()
        if step % 3 == 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return [model]


def adversarial(fabric, data):
    generator, for_generator = set_up(fabric)
    critic = Critic()
    critic, for_critic = fabric.setup(critic, sgd(critic.parameters()))
    for step in range(STEPS):
        fake, real = generator(data(step)), data(step + 50)[:, :3]
        for_critic.zero_grad()
        fabric.backward(F.softplus(-critic(real)).mean())
        fabric.backward(F.softplus(critic(fake.detach())).mean())
        for_critic.step()
        for_generator.zero_grad()
        fabric.backward(F.softplus(-critic(fake)).mean())
        for_generator.step()
    return [generator, critic]


def one_optimizer_for_two(fabric, data):
    body, critic = Stack(), Critic()
    body, optimizer = fabric.setup(body, sgd([*body.parameters(), *critic.parameters()]))
    critic = fabric.setup(critic)
    train(fabric, nn.Sequential(body, critic), optimizer, data, max_norm=0.5)
    return [body, critic]


def distilling(fabric, data):
    """One teacher is set up, one is only built, and one is a copy of the student."""
    student, optimizer = set_up(fabric)
    large = fabric.setup(Stack(depth=4)).requires_grad_(False)
    torch.manual_seed(7)
    with fabric.init_module():
        small = Stack(depth=1).requires_grad_(False)
    average = copy.deepcopy(student.module)
    for step in range(STEPS):
        batch = data(step)
        with torch.no_grad():
            target = large(batch) + small(batch) + average(batch)
        fabric.backward(F.mse_loss(student(batch), target))
        optimizer.step()
        optimizer.zero_grad()
        for old, new in zip(average.parameters(), student.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)
    return [student, average]


class Scorer(Stack):
    def score(self, x):
        return self.blocks[0](x @ self.first.weight).sum(1) * self.head.bias.sum()


def by_another_method(fabric, data):
    model = Scorer(Block)
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    model.mark_forward_method("score")
    train(fabric, lambda x: model.score(x) / 9, optimizer, data)
    return [model]
