"""Ways to optimize."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from tests import models
from tests.habits.catalogue import Plain, habit
from tests.models import Block, Stack, labelled_loss, tokens
from tests.training import Task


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
