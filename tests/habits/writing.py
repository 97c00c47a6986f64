"""Ways to write a parameter or its gradient."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.utilities import grad_norm
from torch import nn

from tests.habits.catalogue import Plain, habit, with_block
from tests.models import Block


@with_block
class StatisticsAsParameters(Block):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(6), requires_grad=False)
        self.variance = nn.Parameter(torch.ones(6), requires_grad=False)

    def forward(self, x):
        F.batch_norm(
            torch.arange(24.0, device=x.device).view(4, 6), self.mean, self.variance, training=True
        )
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
