"""Tensor peers act as one data rank."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shardtrain import ShardingError, full_state_dict
from tests.models import Block, Stack, squared, vectors
from tests.ranks import expect_a_stuck_collective
from tests.strategy.test_layouts import MLP
from tests.training import Task, batches, quiet_trainer, train

SHARDING = {"mesh": {"tensor": 2}, "rules": MLP}


def noise():
    return torch.rand(6) + random.random() + np.random.rand()


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return noise() + index


class Stream(IterableDataset):
    def __iter__(self):
        return (noise() for _ in range(4))


class Recorder(Task):
    def __init__(self):
        super().__init__(Stack(), squared)
        self.batches, self.total = [], torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        self.total.update(len(batch))
        self.log(
            "samples",
            float(len(batch)),
            on_step=False,
            on_epoch=True,
            reduce_fx="sum",
            sync_dist=True,
        )
        return squared(self.net, batch / 10)


def batches_seen(dataset, workers):
    pl.seed_everything(dist.get_rank(), workers=True, verbose=False)
    sampling = {"shuffle": True} if dataset is Augmented else {}
    module, loader = (
        Recorder(),
        DataLoader(
            dataset(),
            2,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            **sampling,
        ),
    )
    pl.seed_everything(0, workers=True, verbose=False)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(dist.get_rank())
    trainer = quiet_trainer(SHARDING, use_distributed_sampler=True)
    trainer.fit(module, loader)
    counts = trainer.callback_metrics["samples"].item(), module.total.compute().item()
    return torch.cat(module.batches), counts, module.all_gather(torch.tensor(1)).sum().item()


@pytest.mark.parametrize(("dataset", "workers"), [(Augmented, 0), (Augmented, 1), (Stream, 0)])
def test_tensor_ranks_get_one_batch_and_each_sample_counts_once(ranks, dataset, workers):
    seen, counts, data_ranks = zip(*ranks(4, batches_seen, dataset, workers), strict=True)
    assert torch.equal(seen[0], seen[1]) and torch.equal(seen[2], seen[3])
    assert not torch.equal(seen[0], seen[2])
    assert set(counts) == {(8, 8)} and set(data_ranks) == {2}


class Measured(Task):
    """Has metrics with each kind of state, and computes none of them."""

    def __init__(self):
        super().__init__(Stack(), squared)
        self.sum, self.max = torchmetrics.SumMetric(), torchmetrics.MaxMetric()
        self.cat, self.own = torchmetrics.CatMetric(), torchmetrics.SumMetric(sync_on_compute=False)
        self.curve = torchmetrics.classification.MulticlassAveragePrecision(6)  # integers, and 2-D
        self.stacked = torchmetrics.PearsonCorrCoef()

    def measure(self, batch):
        for metric in (self.sum, self.max, self.cat, self.own):
            metric.update(batch[:, 0])
        self.curve.update(batch.softmax(1), batch.roll(1, 0).argmax(1))
        self.stacked.update(batch[:, 0], batch[:, 1])

    def test_step(self, batch):
        self.measure(batch)


def metrics_count_samples_once(runs):
    module, expected, own = Measured(), Measured(), Measured()
    for _ in range(runs):
        quiet_trainer(SHARDING).test(
            module, batches(vectors, 3, dist.get_rank() // 2), verbose=False
        )
        for data_rank in range(2):
            for batch in batches(vectors, 3, data_rank):
                expected.measure(batch)
        for batch in batches(vectors, 3, dist.get_rank() // 2):
            own.measure(batch)
    for name in ("sum", "max", "cat", "curve", "stacked", "own"):
        metric, reference = getattr(module, name), getattr(own if name == "own" else expected, name)
        reference.sync_on_compute = reference._to_sync = False
        found, wanted = (one.compute().cpu().flatten().sort().values for one in (metric, reference))
        torch.testing.assert_close(found, wanted, msg=lambda text, name=name: f"{name}: {text}")
    assert all(
        getattr(module, name).dist_sync_fn is None for name in ("sum", "max", "cat", "curve")
    )


@pytest.mark.parametrize("runs", [1, 2])
def test_metrics_are_their_own_again_after_a_run_and_count_each_sample_once(ranks, runs):
    ranks(4, metrics_count_samples_once, runs)


def different_batches_are_refused():
    with pytest.raises(ShardingError, match="peers got different batches"):
        train(Recorder, vectors, SHARDING)


def test_tensor_ranks_with_different_batches_get_an_error(ranks):
    ranks(2, different_batches_are_refused)


def a_later_batch_differs(rows):
    data = list(batches(vectors, 8, data_rank=0))
    data[5] = data[5][:rows] + 1 if dist.get_rank() else data[5]
    module = Recorder()
    expect_a_stuck_collective()
    with pytest.raises(ShardingError, match="peers got different batches"):
        quiet_trainer(SHARDING).fit(module, DataLoader(data, None))
    return len(module.batches)


@pytest.mark.parametrize(("rows", "steps_begun"), [(4, 6), (3, 5)])
def test_a_later_batch_that_differs_is_an_error_in_its_own_step(ranks, rows, steps_begun):
    assert ranks.alone(2, a_later_batch_differs, rows)[1] == steps_begun


class Drawing(Task):
    """Draws in every step, and on the given ranks also at `when` of steps 4 and 6."""

    def __init__(self, who=(), when=None):
        super().__init__(Stack(), None)
        self.who, self.when, self.noises = who, when, []

    def perhaps_draw(self, when, batch_idx):
        if when == self.when and batch_idx in (4, 6) and dist.get_rank() in self.who:
            noise()

    def training_step(self, batch, batch_idx):
        self.noises.append(noise())
        self.perhaps_draw("inside", batch_idx)
        return squared(self.net, batch * self.noises[-1].to(self.device) / 3)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.perhaps_draw("between", batch_idx)


def noises(who, when, strategy=SHARDING):
    random.seed(0), np.random.seed(0)
    return torch.stack(
        train(lambda: Drawing(who, when), vectors, strategy, tensor=2, steps=9).noises
    )


@pytest.mark.parametrize("when", ["between", "inside"])
@pytest.mark.parametrize("who", [(0,), (1,), (0, 1)])
def test_tensor_ranks_draw_alike_in_every_step_whoever_else_draws(ranks, who, when):
    first, second = ranks(2, noises, who, when)
    assert torch.equal(first, second) and len(first.unique(dim=0)) == 9
    if len(who) == 2:
        assert torch.equal(first, ranks(2, noises, who, when, "ddp_find_unused_parameters_true")[0])


class Dropping(Block):
    def __init__(self):
        super().__init__(hidden=64)
        self.dropout, self.masks = nn.Dropout(0.5), []

    def forward(self, x):
        heads = self.dropout(self.up(self.norm(x)))
        output = self.dropout(self.down(heads.tanh()))
        self.masks.append((heads == 0, output == 0))
        return x + output


def masks_and_weights(recompute):
    def loss(net, batch):
        return squared(net, batch)

    class Drifting(Task):
        def on_train_batch_end(self, *args):
            torch.rand(1 + dist.get_rank())

    sharding = {**SHARDING, "activation_checkpointing": recompute}
    module = train(lambda: Drifting(Stack(Dropping), loss), vectors, sharding, tensor=2)
    masks = [pair for block in module.net.blocks for pair in block.masks]
    own = [p.shard.local.clone() for p in module.parameters() if p.shard.layout.cut is None]
    return masks, own, full_state_dict(module)


def test_dropout_differs_between_heads_and_replicas_stay_equal_to_the_bit(ranks):
    (masks, own, state), (peers_masks, peers_own, _) = ranks(2, masks_and_weights, False)
    for (heads, output), (peers_heads, peers_output) in zip(masks, peers_masks, strict=True):
        assert torch.equal(output, peers_output) and not torch.equal(heads, peers_heads)
    assert len({tuple(heads.flatten().tolist()) for heads, _ in masks}) == len(masks) == 9
    torch.testing.assert_close(own, peers_own, rtol=0, atol=0)
    torch.testing.assert_close(ranks(2, masks_and_weights, True)[0][2], state, rtol=0, atol=1e-6)
