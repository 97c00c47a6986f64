"""What people ordinarily do in a LightningModule gives DDP's weights."""

import copy
import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from shardtrain import ShardingError
from tests import models
from tests.models import Block, Stack, labelled_loss, squared, tokens, vectors
from tests.training import Task, assert_equals_ddp, train

HABITS = {}


def habit(make=None, *, batch=vectors, **arguments):
    def add(make):
        HABITS[make.__name__] = (make, batch, arguments)
        return make

    return add(make) if make else add


class Plain(Task):
    block = Block

    def __init__(self):
        super().__init__(Stack(self.block), squared)

    def step_loss(self, batch):
        return squared(self.net, batch)


def with_block(block, **arguments):
    def make():
        return Task(Stack(block), squared)

    make.__name__ = block.__name__
    habit(make, **arguments)
    return block


# Reading


@habit
class PenaltyOverAllParameters(Plain):
    def training_step(self, batch, batch_idx):
        return self.step_loss(batch) + 0.1 * sum(p.square().sum() for p in self.parameters())


@habit
class WeightsUsedDirectly(Plain):
    def training_step(self, batch, batch_idx):
        hidden = F.linear(batch, self.net.blocks[1].up.weight) @ self.net.blocks[0].down.weight.T
        return self.step_loss(hidden) + (hidden @ self.net.head.weight.T).square().mean()


@habit
class SubmodulesCalledTwiceAndFromHooks(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        with torch.no_grad():
            self.offset = self.net(batch).mean() + self.net.blocks[1].up(batch).mean()

    def training_step(self, batch, batch_idx):
        block = self.net.blocks[1]
        return self.step_loss(block(block(batch))) * self.step_loss(batch + self.offset)


@with_block
class Parametrized(Block):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.up)
        parametrizations.spectral_norm(self.down)
        self.turn = parametrizations.orthogonal(nn.Linear(6, 6))

    def forward(self, x):
        return self.turn(super().forward(x))


@habit
class TensorHooks(Plain):
    def __init__(self):
        super().__init__()
        self.net.blocks[0].up.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        self.net.blocks[0].unused = nn.Parameter(torch.ones(2))
        self.net.blocks[0].unused.register_hook(lambda gradient: gradient * 2)

    def on_train_start(self):
        self.net.head.weight.register_hook(lambda gradient: gradient / gradient.norm())

    def training_step(self, batch, batch_idx):
        return self.step_loss(batch) + self.step_loss(batch * 2)


@habit
class GradientPenaltyOnInputs(Plain):
    def training_step(self, batch, batch_idx):
        batch = batch.clone().requires_grad_()
        output = self.net(batch)
        (slope,) = torch.autograd.grad(output.sum(), batch, create_graph=True)
        return output.square().mean() + slope.square().sum() / 4


@habit
class GradientPenaltyOnWeights(Plain):
    def training_step(self, batch, batch_idx):
        loss = self.step_loss(batch)
        slopes = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        return loss + 0.1 * sum(slope.square().sum() for slope in slopes)


@habit
class FunctionalCall(Plain):
    def training_step(self, batch, batch_idx):
        weights = dict(self.net.named_parameters())
        slopes = torch.autograd.grad(
            self.step_loss(batch), list(weights.values()), create_graph=True
        )
        adapted = {name: p - 0.1 * g for (name, p), g in zip(weights.items(), slopes, strict=True)}
        return torch.func.functional_call(self.net, adapted, batch.flip(1)).square().mean()


@dataclass
class Output:
    hidden: torch.Tensor
    extras: dict


@habit
class BlocksThatReturnObjects(Plain):
    class block(Block):
        def forward(self, x):
            self.side_loss = self.up(x).square().mean()
            return Output(super().forward(x), {"row": self.down.weight[0], "bias": self.up.bias})

    def training_step(self, x, batch_idx):
        loss = 0
        for block in self.net.blocks:
            output = block(x)
            x = output.hidden
            loss = loss + block.side_loss + (output.extras["row"] * output.extras["bias"]).sum()
        return (loss + x.square().mean()) / 3


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


@with_block
class OwnAutogradFunction(Block):
    def forward(self, x):
        return x + Multiply.apply(Multiply.apply(x, self.up.weight).tanh(), self.down.weight)


@habit
class InferenceModeInsideTheStep(Plain):
    def training_step(self, batch, batch_idx):
        with torch.inference_mode():
            target = self.net(batch * 2)
        return (self.net(batch) - target.clone() - 1).square().mean()


@habit
def tied_scalar_frozen_and_unused_weights():
    class Odd(Block):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(0.5))
            self.unused = nn.Parameter(torch.ones(3))
            self.empty = nn.Parameter(torch.ones(0, 3))
            self.count = nn.Parameter(torch.tensor([2]), requires_grad=False)
            self.wide = nn.Parameter(torch.rand(6, dtype=torch.float64))
            self.up.weight.requires_grad_(False)

        def forward(self, x):
            return (super().forward(x) * self.gain * self.count * self.wide).float()

    net = Stack(Odd)
    net.blocks[2].down.weight = net.blocks[0].down.weight
    net.blocks[1].requires_grad_(False)
    return Task(net, squared)


@with_block
class EachRankUsesOtherWeights(Block):
    def forward(self, x):
        uses = [lambda: x, lambda: self.norm(x), lambda: self.down(self.up(x)) + x]
        self.calls = getattr(self, "calls", 0) + 1
        return uses[(dist.get_rank() + self.calls) % 3]()


@habit
class OnlyOneRankUsesTheRootsWeights(Plain):
    def training_step(self, x, batch_idx):
        for block in self.net.blocks:
            x = block(x)
        return (self.net.head(x) if dist.get_rank() == batch_idx else x).square().mean()


@with_block
class OwnCheckpointing(Block):
    def forward(self, x):
        hidden = checkpoint(
            lambda x: self.up(self.norm(x) * (1 + self.norm.bias)), x, use_reentrant=False
        )
        return x + checkpoint(
            lambda x: Multiply.apply(x.tanh(), self.down.weight), hidden, use_reentrant=False
        )


@with_block
class OneRankDropsItsResult(Block):
    def forward(self, x):
        output = super().forward(x)
        return output if dist.get_rank() else x * 1


@habit
class OneRankSkipsFrozenWeights(Plain):
    class block(Block):
        def forward(self, x):
            return Output(super().forward(x) if dist.get_rank() else x * 1, {})

    def training_step(self, x, batch_idx):
        self.net.blocks[1].requires_grad_(False)
        x = self.net.first(x)
        for block in self.net.blocks:
            x = block(x).hidden
        return x.square().mean()


@habit
class FunctionTransforms(Plain):
    def training_step(self, batch, batch_idx):
        jacobian = torch.func.jacrev(self.net)(batch[0])
        return torch.func.vmap(self.net)(batch).square().mean() + jacobian.square().mean()


# Writing


@with_block
class StatisticsAsParameters(Block):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(6), requires_grad=False)
        self.variance = nn.Parameter(torch.ones(6), requires_grad=False)

    def forward(self, x):
        F.batch_norm(torch.arange(24.0).view(4, 6), self.mean, self.variance, training=True)
        return super().forward(x)


@habit
class ReducesGradientsByHand(Plain):
    def on_after_backward(self):
        dist.all_reduce(self.net.head.weight.grad, async_op=True).wait()
        self.trainer.strategy.reduce(self.net.first.weight.grad, reduce_op="sum")


@habit
class SetsABufferBeforeTheFirstStep(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def on_train_start(self):
        self.mean += dist.get_rank()

    def training_step(self, batch, batch_idx):
        return self.step_loss(batch - self.mean)


@habit(accumulate_grad_batches=3, steps=6)
class DropsABatchFromTheWindow(Plain):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 0:
            self.zero_grad()


@habit
class MomentumEncoder(Plain):
    def __init__(self):
        super().__init__()
        self.keys = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        for key, query in zip(self.keys.parameters(), self.net.parameters(), strict=True):
            key.data = key.data * 0.7 + query.data * 0.1
            key.data.add_(query.data, alpha=0.2)
        return (self.net(batch) - self.keys(batch * 2)).square().mean()


@with_block
class WritesDuringTheForward(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.3, 0.3)
        self.down.weight.data[0] *= 0.9
        self.norm.weight.data = self.norm.weight.data * 1.01
        with torch.no_grad():
            self.up.bias[1:3] = 0.1
        output = super().forward(x)
        self.down.weight.data.mul_(0.95)
        return output


@with_block
class SwapsWeightsForTheForward(Block):
    def forward(self, x):
        kept = self.up.weight.data
        self.up.weight.data = kept.sign() * 0.2
        output = super().forward(x)
        self.up.weight.data = kept
        return output


@habit
class WritesBetweenSteps(Plain):
    def on_train_start(self):
        self.saved = copy.deepcopy(self.net.blocks[2].state_dict())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for p in self.parameters():
            p.data.mul_(0.9)
        weight = self.net.blocks[0].up.weight
        weight.data = F.normalize(weight.data)
        weight.data.view(-1)[::3] = 0
        if batch_idx == 1:
            self.net.blocks[2].load_state_dict(self.saved)


@habit
class EditsGradients(Plain):
    def on_after_backward(self):
        self.net.first.weight.grad.mul_(2)
        self.net.first.bias.grad = None
        self.net.head.weight.grad[0] = 0
        up = self.net.blocks[1].up
        up.weight.grad = up.weight.grad.sign() / 10
        up.bias.grad += 0.1 * up.bias.data

    def on_before_optimizer_step(self, optimizer):
        norms = grad_norm(self, 2)
        self.log_dict(norms)
        total = nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        nn.utils.clip_grad_value_(self.parameters(), 0.1)
        self.net.head.bias.grad.mul_(total + norms["grad_2.0_norm_total"])


# Training


@habit(accumulate_grad_batches=2, gradient_clip_val=0.2, steps=5)
class GroupsSchedulersAndAccumulation(Plain):
    def configure_optimizers(self):
        norms = {p for m in self.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
        named = [(name, p) for name, p in self.named_parameters() if p not in norms]
        groups = [
            {"params": [p for p in self.parameters() if p in norms], "lr": 0.3},
            {"params": [p for _, p in named if p.ndim == 2], "weight_decay": 0.2},
            {"params": [p for name, p in named if name.endswith("bias")], "momentum": 0.5},
        ]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@habit(steps=4)
class Unfreezing(Plain):
    def setup(self, stage):
        # DDP never averages a parameter that was frozen when it started.
        self.net.blocks[0].requires_grad_(isinstance(self.trainer.strategy, DDPStrategy))

    def configure_optimizers(self):
        self.net.blocks[0].requires_grad_(False)
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad])

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            self.net.blocks[0].requires_grad_(True)
            self.net.blocks[1].up.requires_grad_(False)
            self.optimizers().add_param_group({"params": self.net.blocks[0].parameters()})


@habit
class ParameterListCachedInInit(Plain):
    def __init__(self):
        super().__init__()
        self.cached = list(self.parameters())

    def configure_optimizers(self):
        return self.make_optimizer(self.cached)


@habit
class Adversarial(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = Stack(partial(Block, width=3), width=3)

    def configure_optimizers(self):
        return [self.make_optimizer(net.parameters()) for net in (self.net, self.critic)]

    def training_step(self, batch, batch_idx):
        losses = [
            lambda: F.softplus(-self.critic(self.net(batch))).mean(),
            lambda: F.softplus(
                self.critic(self.net(batch).detach()) - self.critic(batch[:, :3])
            ).mean(),
        ]
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)


@habit
class TwoBackwardsThroughOneGraph(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        output, optimizer = self.net(batch), self.optimizers()
        optimizer.zero_grad(set_to_none=False)
        self.manual_backward(output.square().mean(), retain_graph=True)
        self.manual_backward(output.sin().mean())
        optimizer.step()


@habit
class Teacher(Plain):
    def on_train_start(self):
        self.copies = [copy.deepcopy(self.net).requires_grad_(False)]

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - self.copies[0](batch * 2)).square().mean()

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        for slow, fast in zip(self.copies[0].parameters(), self.net.parameters(), strict=True):
            slow.data = slow.data * 0.5 + fast.data * 0.5


@habit(batch=tokens)
def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return Task(peft.get_peft_model(models.llama(), config), labelled_loss)


@habit
class StepWrappedOnTheInstance(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        inner = optimizer.step

        def step(closure):
            loss = inner(closure)
            self.net.head.weight.data.clamp_(-0.2, 0.2)
            return loss

        optimizer.step = step
        return optimizer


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
            self.up.weight.data.mul_(torch.rand(10, 6) > 0.3)
            return super().forward(x)


class Marked(nn.Parameter):
    pass


class MarksAParameter(Plain):
    def __init__(self):
        super().__init__()
        self.net.head.weight = Marked(self.net.head.weight.data)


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
        (ScriptsALayer, None, "net.head is TorchScript"),
    ],
)
def test_what_cannot_equal_ddp_is_refused(ranks, make, sharding, message):
    ranks(2, is_refused, make, sharding, message)
