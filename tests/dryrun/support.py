"""Small jobs, and dry runs of them."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from shardtrain import dry_run
from tests import models
from tests.training import Task

SPLIT_MLP = {
    "mesh": {"tensor": 2},
    "rules": {
        "mlp_in": {"match": "*.up", "parallel": "colwise"},
        "mlp_out": {"match": "*.down", "parallel": "rowwise"},
    },
}


def loader(make_batch=models.vectors, count=12):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return DataLoader([make_batch() for _ in range(count)], batch_size=None)


def stack(block=models.Block, optimizer=None):
    return Task(models.Stack(block, depth=2), models.squared, optimizer)


def numerics(make_module=stack, sharding=None, world_size=2, steps=2, **arguments):
    if "datamodule" not in arguments:
        arguments.setdefault("train_dataloaders", loader())
    check = {"stages": ["numerics"], "steps": steps, **arguments.pop("check", {})}
    return dry_run(make_module, sharding=sharding, world_size=world_size, check=check, **arguments)


def facts(report, stage="numerics"):
    return report.to_dict()["stages"][stage]


def doubts(report, stage="numerics"):
    return [text for text in report.unchecked if text.startswith(stage)]


def assert_passes(report):
    """Without any reservation."""
    assert (report.problems, doubts(report), report.ok) == ([], [], True), (
        report.problems or doubts(report)
    )


def assert_caught(report, *words):
    assert report.exit_status == 1 and not report.ok, report.problems or report.unchecked
    for word in words:
        assert word in report.problems[0], report.problems


class Stepping(Task):
    """Its training step is `step(module, batch)`."""

    def __init__(self, step, **attributes):
        super().__init__(models.Stack(depth=2), None)
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)


def block_with(middle):
    """A block that applies `middle()` between its two layers."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.middle, self.down = nn.Linear(6, 10), middle(), nn.Linear(10, 6)

        def forward(self, x):
            return x + self.down(self.middle(self.up(x)))

    return Block
