"""A small job with every kind of state, and ways to run it."""

import resource
from contextlib import contextmanager

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from shardtrain import ShardingError, full_state_dict
from shardtrain.checkpoint.reader import Reader
from tests.models import Block
from tests.training import quiet_trainer

WORDS = 11


class Net(nn.Module):
    """Has tied, scalar, frozen, unused and late-used weights, and a buffer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 6)
        self.blocks = nn.ModuleList(Block(6, 12) for _ in range(2))
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.late = nn.Linear(6, 6)
        self.unused = nn.Linear(2, 3)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(6, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids):
        self.calls += self.training
        x = self.frozen(self.embed(ids)) * self.scale
        for block in self.blocks:
            x = block(x)
        return x


class Job(pl.LightningModule):
    def __init__(self, optimizer="AdamW", seed=0):
        super().__init__()
        self.save_hyperparameters({"optimizer": optimizer, "seed": seed})
        torch.manual_seed(seed)
        self.net = Net()

    def training_step(self, batch, batch_idx):
        x = self.net(batch)
        logits = self.net.head(self.net.late(x) if self.global_step >= 3 else x)
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch.roll(1, 1).flatten())

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim == 2]},
            {"params": [], "lr": 0.5},
            {"params": [p for p in self.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        kind = self.hparams.optimizer
        # A large eps keeps Adam from magnifying rounding errors.
        options = {"SGD": {"momentum": 0.9}, "Adafactor": {}}.get(kind, {"eps": 1e-2})
        optimizer = getattr(torch.optim, kind)(groups, lr=0.05, weight_decay=0.1, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        """Two steps an epoch, each over the same 12 samples however many ranks share them."""
        where = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None)
        rank, ranks = (where["rank"], where["num_replicas"]) if where else (0, 1)
        ids = torch.randint(WORDS, (2, 12, 5), generator=torch.Generator().manual_seed(1))
        return DataLoader(list(ids[:, rank::ranks]), batch_size=None)


def single_trainer(**arguments):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(
        accelerator="cpu", devices=1, **{"enable_checkpointing": False, **quiet, **arguments}
    )


def _limit(steps):
    """By epochs where possible: with `max_steps`, resuming an ordinary file repeats a batch."""
    return {"max_steps": steps, "max_epochs": -1} if steps % 2 else {"max_epochs": steps // 2}


def unsharded(steps, module=None, save_to=None, ckpt_path=None, **arguments):
    """The reference: one plain process that sees every sample."""
    module, trainer = module or Job(), single_trainer(**_limit(steps) | arguments)
    trainer.fit(module, ckpt_path=ckpt_path)
    if save_to:
        trainer.save_checkpoint(save_to)
    return module.state_dict()


def fit(steps, sharding=None, *, save_to=None, ckpt_path=None, job=None, **arguments):
    """Run on ranks. Returns the whole weights."""
    module = Job(**job or {})
    trainer = quiet_trainer(sharding, **_limit(steps), **arguments)
    trainer.fit(module, ckpt_path=ckpt_path)
    if save_to:
        trainer.save_checkpoint(save_to)
    return full_state_dict(module)


def assert_close(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)


def error_of(function, *args, **kwargs):
    """Run on ranks, to see that each of them raises."""
    with pytest.raises(ShardingError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


@contextmanager
def full_disk(on_rank):
    """The kernel refuses this rank's writes beyond the first kilobytes of a file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == on_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def stored_weights(path):
    with Reader(path) as reader:
        weights = reader.value("state_dict", lambda stored, like: reader.whole(stored))
        return reader.value("global_step"), weights


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
