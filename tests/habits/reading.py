"""Ways to read a parameter."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from tests.habits.catalogue import Plain, habit, with_block
from tests.models import Block, Stack, squared
from tests.training import Task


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
        hidden = Multiply.apply(self.norm(x), self.up.weight) + self.up.bias
        return x + Multiply.apply(hidden.tanh(), self.down.weight) + self.down.bias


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
