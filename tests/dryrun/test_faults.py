"""Faults planted in jobs and in the runtime. Each is caught, and located."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from shardtrain.comm.simulated import SimulatedWorld
from shardtrain.comm.world import Pending
from shardtrain.engine import engine, placing
from shardtrain.parallel.data.bucket import Bucket
from shardtrain.parallel.tensor import layers
from shardtrain.strategy.strategy import ShardedStrategy
from shardtrain.tensor.ops import reductions
from tests import models
from tests.dryrun.support import (
    SPLIT_MLP,
    Stepping,
    assert_caught,
    assert_passes,
    block_with,
    loader,
    numerics,
    stack,
)
from tests.training import Task


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


@pytest.fixture
def unreduced(monkeypatch):
    def own_part(self, whole, axis, sizes):
        return Pending.done(self.each(lambda at, own: own.chunk(2)[at.shard] * 2, whole))

    monkeypatch.setattr(SimulatedWorld, "_reduce_scatter", own_part)


def test_a_gradient_that_is_not_reduced(unreduced):
    assert_caught(numerics(), "In batch 1, the gradient of net.head.bias on rank 1", "%")


@pytest.mark.parametrize("count", [1, 6])
def test_a_gradient_that_is_not_reduced_when_every_rank_loads_the_same_data(unreduced, count):
    report = numerics(train_dataloaders=loader(count=count), use_distributed_sampler=False)
    assert_caught(report, "the gradient of net.head.bias")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_gradient_that_is_half_a_percent_too_large_under_adam(monkeypatch, precision):
    reduce = Bucket.reduce

    def inflated(self, *args):
        parts = yield from reduce(self, *args)
        return [part * 1.005 for part in parts] if self.label == "net.blocks.0" else parts

    monkeypatch.setattr(Bucket, "reduce", inflated)
    report = numerics(lambda: stack(optimizer=adam), steps=1, precision=precision)
    assert_caught(report, "the gradient of net.blocks.0.", "by 0.4")


def test_a_clipping_norm_of_the_local_shards(monkeypatch):
    def local(tensors, reducer):
        return tensors[0].shard.world.each(
            lambda at, parts: torch.stack([reducer.of_shard(part) for part in parts]),
            [tensor.shard.local for tensor in tensors],
        )

    monkeypatch.setattr(reductions, "_reduce", local)
    assert_caught(numerics(gradient_clip_val=0.01), "after clipping", "how gradients are clipped")


def test_a_broken_tie(monkeypatch):
    def untying(module, plan, world, **options):
        sharded, node = placing.place_parameter(module, plan, world, **options)
        for name in plan.names[1:]:
            copy = nn.Parameter(sharded.detach().clone())
            module.get_submodule(name.rpartition(".")[0]).weight = copy
        return sharded, node

    def tied():
        task = stack()
        task.net.blocks[1].up.weight = task.net.blocks[0].up.weight
        return task

    assert_passes(numerics(tied))
    monkeypatch.setattr(engine, "place_parameter", untying)
    assert_caught(numerics(tied), "the gradient of net.blocks.1.up.weight")


def test_replicas_that_drift_apart(monkeypatch):
    monkeypatch.setattr(
        SimulatedWorld, "_all_reduce", lambda self, tensor, *_: Pending.done(tensor)
    )
    report = numerics(sharding={"mesh": {"replicate": 2}}, world_size=4)
    assert_caught(report, "net.head.bias on rank 3 differs between its replicas")


def test_buffers_that_are_not_broadcast(monkeypatch):
    def step(module, batch):
        module.seen += batch.mean()
        return (module.net(batch) - module.seen).square().mean()

    def make():
        return Stepping(step, seen=nn.Buffer(torch.zeros(())))

    assert_passes(numerics(make))
    monkeypatch.setattr(engine.Engine, "share_buffers", lambda self: None)
    assert_caught(numerics(make), "In batch 2, the loss on rank 1")


def test_a_row_split_that_is_not_summed(monkeypatch):
    monkeypatch.setattr(layers, "reduce_from_tp", lambda tensor, world, name: tensor)
    report = numerics(sharding=SPLIT_MLP)
    assert_caught(report, "the output of net.blocks.0.down on rank 0", "rules.mlp_out")


def test_a_checkpoint_that_loses_the_optimizer_state(monkeypatch):
    monkeypatch.setattr(ShardedStrategy, "load_optimizer_state_dict", lambda *_: None)
    assert_caught(numerics(), "does not bring back", "momentum_buffer of net.")


def test_a_fused_layer_that_is_split_as_one():
    class Gate(nn.Module):
        def forward(self, x):
            value, gate = x.chunk(2, -1)
            return value * gate.sigmoid()

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.gate, self.down = nn.Linear(6, 8), Gate(), nn.Linear(4, 6)

        def forward(self, x):
            return x + self.down(self.gate(self.up(x)))

    def fused(parts):
        rule = {"match": "*.up", "parallel": "colwise", "fused": parts}
        return {**SPLIT_MLP, "rules": {**SPLIT_MLP["rules"], "mlp_in": rule}}

    report = numerics(lambda: stack(Block), fused([1]))
    assert_caught(report, "the output of net.blocks.0.down", "rules.mlp_in (colwise)")
    assert_passes(numerics(lambda: stack(Block), fused([1, 1])))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_softmax_over_a_split_dimension(precision):
    report = numerics(
        lambda: stack(block_with(lambda: nn.Softmax(-1))), SPLIT_MLP, precision=precision
    )
    assert_caught(report, "the output of net.blocks.0.down", "rules.mlp_in")


def test_a_split_that_breaks_a_reshape():
    def heads():
        return nn.Sequential(nn.Unflatten(-1, (2, 5)), nn.Flatten(-2))

    report = numerics(lambda: stack(block_with(heads)), SPLIT_MLP)
    assert_caught(report, "sharded it fails in net.blocks.0.middle", "rules.mlp_in")


def test_a_whole_weight_within_a_split_that_is_not_marked_partial():
    class Scaled(models.Block):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return x + self.down(torch.tanh(self.scale * self.up(x)))

    assert_caught(
        numerics(lambda: stack(Scaled), SPLIT_MLP), "net.blocks.1.scale", "parallel: partial"
    )


def test_dropout_of_a_whole_activation_within_a_split():
    class Interleaved(models.Block):
        def forward(self, x):
            hidden = self.up(self.norm(x))
            return F.dropout(x, 0.5) + self.down(hidden)

    assert_caught(numerics(lambda: stack(Interleaved), SPLIT_MLP), "net.blocks.0", "drift apart")


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(0.01 * parameter.grad / parameter.grad.square().sum().sqrt())
        return loss


def test_an_optimizer_that_is_wrongly_declared_elementwise(monkeypatch):
    monkeypatch.setattr(torch.optim, "Normalised", Normalised, raising=False)
    assert_passes(numerics(lambda: stack(optimizer=Normalised)))
    sharding = {"elementwise_optimizers": ["torch.optim.Normalised"]}
    report = numerics(lambda: stack(optimizer=Normalised), sharding)
    assert_caught(report, "the update of net.", "sharding.elementwise_optimizers")


def test_a_sum_over_all_ranks_that_counts_tensor_peers_twice():
    def step(module, batch):
        count = torch.tensor(float(len(batch)))
        dist.all_reduce(count)
        return module.net(batch).square().sum() / count

    assert_caught(
        numerics(lambda: Stepping(step), SPLIT_MLP, 4), "the loss", "once for each that reads it"
    )


class Data(pl.LightningDataModule):
    def __init__(self, make_loader):
        super().__init__()
        self.make_loader = make_loader

    def train_dataloader(self):
        return self.make_loader(self.trainer)


def test_data_that_is_split_by_the_global_rank():
    samples = list(torch.randn(32, 6))
    data = Data(lambda trainer: DataLoader(samples, 2, sampler=DistributedSampler(samples)))
    assert_caught(numerics(sharding=SPLIT_MLP, datamodule=data), "peers got different batches")


def test_training_loaders_of_unequal_length():
    data = Data(lambda trainer: loader(count=5 + trainer.global_rank))
    assert_caught(numerics(datamodule=data, use_distributed_sampler=False), "5, 6")


def test_a_batch_that_only_one_rank_chokes_on():
    def make():
        return Task(nn.Embedding(5, 3), models.squared)

    ids = DataLoader([torch.tensor([1, 2]), torch.tensor([1, 9])] * 3, batch_size=None)
    report = numerics(make, train_dataloaders=ids)
    assert_caught(report, "fails even unsharded", "IndexError at tests/models.py")


def test_a_loss_that_is_not_a_number():
    report = numerics(lambda: Stepping(lambda module, batch: module.net(batch).log().mean()))
    assert_caught(report, "not finite in batch 1")


def test_a_refused_optimizer():
    assert_caught(numerics(lambda: stack(optimizer=torch.optim.LBFGS)), "LBFGS cannot train")
