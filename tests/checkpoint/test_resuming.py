"""Stopping anywhere and resuming gives the bits of an unbroken run."""

import random
import warnings

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from shardtrain import full_state_dict
from shardtrain.tasks.stream import SampleStream
from tests.training import quiet_trainer

SAMPLES, STEPS = 12, 7  # three steps an epoch on two ranks


class Augmented(Dataset):
    def __init__(self, noise=1.0):
        self.noise = noise

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.rand()
        return index, torch.full((4,), index / SAMPLES) + self.noise * noise


class Unsized(IterableDataset):
    def __init__(self, rank):
        self.rank, self.next = rank, 0

    def __iter__(self):
        while self.next < SAMPLES // 2:
            self.next += 1
            yield Augmented()[self.next * 2 - 2 + self.rank]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Stream(SampleStream):
    def datasets(self):
        return Augmented(0), Augmented(0)


WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}
LOADERS = {
    "distributed": lambda rank: StatefulDataLoader(Augmented(), batch_size=2, shuffle=True),
    "own generator": lambda rank: StatefulDataLoader(Augmented(), batch_size=4, shuffle=True),
    "stateful sampler": lambda rank: StatefulDataLoader(
        Augmented(), batch_size=2, sampler=StatefulDistributedSampler(Augmented())
    ),
    "workers": lambda rank: StatefulDataLoader(Augmented(), batch_size=2, shuffle=True, **WORKERS),
    "lasting workers": lambda rank: StatefulDataLoader(
        Augmented(), batch_size=2, persistent_workers=True, **WORKERS | {"num_workers": 2}
    ),
    "unsized, with workers": lambda rank: StatefulDataLoader(Unsized(rank), 2, **WORKERS),
    "weighted": lambda rank: StatefulDataLoader(
        Augmented(), batch_size=2, sampler=WeightedRandomSampler([1.0] * SAMPLES, SAMPLES)
    ),
    "plain with a generator": lambda rank: DataLoader(
        Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(rank)
    ),
    "unsized": lambda rank: StatefulDataLoader(Unsized(rank), batch_size=2),
    "plain": lambda rank: DataLoader(Augmented(), batch_size=2, shuffle=True),
}


class Noisy(pl.LightningModule):
    def __init__(self, loader):
        super().__init__()
        self.loader, self.seen = loader, []
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    def on_train_start(self):
        if self.trainer.checkpoint_callback:
            self.trainer.save_checkpoint(f"{self.trainer.checkpoint_callback.dirpath}/0.ckpt")

    def training_step(self, batch, batch_idx):
        logged_as = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.seen.append(
            (self.global_step, logged_as, self.current_epoch, batch_idx, batch[0].tolist())
        )
        return self.net(batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        torch.rand(1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train_dataloader(self):
        return LOADERS[self.loader](self.global_rank)

    def val_dataloader(self):
        return DataLoader(Augmented(), batch_size=6)


def run(loader, steps=STEPS, *, ckpt_path=None, save_to=None, **arguments):
    """A resumed run starts from other seeds."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(torch.distributed.get_rank() + (10 if ckpt_path else 0))
    module = Noisy(loader)
    if loader.startswith(("unsized", "stream")):
        arguments = {"check_val_every_n_epoch": None, **arguments}
    options = {
        "max_epochs": -1,
        "val_check_interval": 2,
        "enable_checkpointing": "callbacks" in arguments,
    }
    options["use_distributed_sampler"] = "generator" not in loader
    trainer = quiet_trainer(None, max_steps=steps, **{**options, **arguments})
    data = Stream(batch_size=2, seed=0) if loader == "stream" else None
    torch.distributed.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    if save_to:
        trainer.save_checkpoint(save_to)
    # Left to the garbage collector, each worker takes five seconds to end.
    iterator = getattr(trainer.train_dataloader, "_iterator", None)
    getattr(iterator, "_shutdown_workers", lambda: None)()
    lost = [str(one.message) for one in caught if "Resuming without" in str(one.message)]
    return full_state_dict(module), module.seen, lost


def assert_resumes_exactly(loader, path, unbroken, **arguments):
    weights, seen, lost = run(loader, ckpt_path=path, **arguments)
    assert seen == [batch for batch in unbroken[1] if batch[0] >= int(path.stem)], path
    torch.testing.assert_close(weights, unbroken[0], rtol=0, atol=0, msg=str(path))
    assert lost == []


def keep_all(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)


def resume_from_each_hook(loader, folder, **arguments):
    savers = [
        keep_all(folder / "batch", every_n_train_steps=1),
        keep_all(
            folder / "validation", every_n_epochs=1, save_on_train_epoch_end=False, mode="max"
        ),
        keep_all(folder / "epoch", every_n_epochs=1, save_on_train_epoch_end=True),
    ]
    unbroken = run(loader, callbacks=savers, **arguments)
    paths = [path for path in sorted(folder.glob("*/*.ckpt")) if int(path.stem) in (0, 2, 3)]
    assert {path.parent.name for path in paths} == {"batch", "validation", "epoch"}
    for path in paths:
        assert_resumes_exactly(loader, path, unbroken, **arguments)


@pytest.mark.parametrize(
    ("loader", "arguments"),
    [
        ("distributed", {}),
        ("distributed", {"val_check_interval": 1.0, "accumulate_grad_batches": 2}),
        ("own generator", {"val_check_interval": 1.0, "max_epochs": 3, "steps": -1}),
        ("stateful sampler", {}),
        ("unsized", {}),
        ("stream", {}),
    ],
)
def test_a_checkpoint_from_any_hook_resumes_bit_for_bit(ranks, tmp_path, loader, arguments):
    ranks(2, resume_from_each_hook, loader, tmp_path, **arguments)


def stop_and_go(loader, folder, stops):
    unbroken, path, seen = run(loader), None, []
    for steps in stops:
        weights, more, lost = run(loader, steps, ckpt_path=path, save_to=folder / "a.ckpt")
        path, seen = folder / "a.ckpt", seen + more
        assert lost == []
    assert seen == unbroken[1], (seen, unbroken[1])
    torch.testing.assert_close(weights, unbroken[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    "loader",
    [
        "distributed",
        "weighted",
        "workers",
        "lasting workers",
        "unsized",
        "unsized, with workers",
        "stream",
    ],
)
def test_a_run_that_max_steps_stops_again_and_again_goes_on_in_its_epoch(ranks, tmp_path, loader):
    ranks(2, stop_and_go, loader, tmp_path, [3, 4, 4, STEPS])


@pytest.mark.parametrize("loader", ["plain", "plain with a generator"])
def test_a_loader_without_state_resumes_exactly_between_epochs(ranks, tmp_path, loader):
    ranks(2, stop_and_go, loader, tmp_path, [3, STEPS])


def test_the_built_in_data_goes_on_with_the_next_sample_on_other_ranks(ranks, tmp_path):
    def samples(results):
        steps = zip(*(seen for _, seen, _ in results), strict=True)
        return [
            sample
            for step in steps
            for row in zip(*(b[-1] for b in step), strict=True)
            for sample in row
        ]

    path = tmp_path / "a.ckpt"
    before = samples(ranks(2, run, "stream", 2, save_to=path))
    after = samples(ranks(3, run, "stream", 6, ckpt_path=path))
    assert before + after == samples(ranks(1, run, "stream", 16))


def test_what_cannot_be_restored_is_said(ranks, tmp_path):
    def lost(size, loader):
        ranks(2, run, loader, 1, save_to=tmp_path / "a.ckpt")
        (message,) = ranks(size, run, loader, 2, ckpt_path=tmp_path / "a.ckpt")[0][2]
        return message

    assert "position in the epoch's data" in lost(2, "plain")
    assert "random generators" in (message := lost(3, "distributed"))
    assert "data loaders' state" in message
    assert "samples will repeat" not in lost(3, "stream")
