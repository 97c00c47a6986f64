"""A small model in two stages, and steps that do whatever a test says."""

import lightning.pytorch as pl
from torch import nn

from tests.models import Block
from tests.training import sgd

TWO = {"mesh": {"pipeline": 2}}
INTERLEAVED = {"pipeline": {"schedule": "interleaved"}}
WINDOWS = {"steps": 7, "accumulate_grad_batches": 3}  # the last one is cut short


class Stepping(pl.LightningModule):
    """Its training step is `step(module, batch)`."""

    def __init__(self, step, block=Block, depth=4, **attributes):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(6, 3)
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value() if callable(value) else value)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return sgd(p for p in self.parameters() if p.requires_grad)


def squared(module, x):
    return module(x).square().mean()
