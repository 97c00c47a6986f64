"""ZeRO-3, by counting live bytes. Sizes are in units of one block's weights."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from shardtrain.engine.optimizers import adapt_optimizer, elementwise_classes
from tests.habits.reading import OwnAutogradFunction
from tests.memory import LiveBytes
from tests.models import Block, Stack, squared
from tests.ranks import on_cpu_ranks
from tests.simulation import shard
from tests.training import Task, world_of

DEPTH, WIDTH = 12, 200
UNIT = 2 * WIDTH * WIDTH * 4

pytestmark = on_cpu_ranks


class Transposing(Block):
    def forward(self, x):
        return x + (x @ self.up.weight.T).tanh() @ self.down.weight.t()


class Reentrant(Block):
    def __call__(self, x):
        return checkpoint(super().__call__, x, use_reentrant=True)


class Recomputed(Block):
    def __call__(self, x):
        return checkpoint(super().__call__, x, use_reentrant=False)


def measure(block, sharding, forwards=1):
    world, sharding = world_of(), {"units": "*.blocks.*", **sharding}
    with LiveBytes() as live:
        module = Task(Stack(partial(block, WIDTH, WIDTH), DEPTH, WIDTH), squared)
        module.net.first = torch.nn.LayerNorm(WIDTH)
        model = shard(module, sharding, world)
        optimizer = torch.optim.AdamW(module.parameters())
        adapt_optimizer(optimizer, world, elementwise_classes(()))
        sizes = {"weights": live.now()}
        for _ in range(2):  # the second step prefetches
            optimizer.zero_grad()
            resting, _ = live.now(), live.take_peak()
            with model.step(backward_follows=True):
                loss = sum(squared(module.net, torch.randn(2, WIDTH)) for _ in range(forwards))
            sizes["forward"] = live.take_peak() - resting
            loss.backward()
            sizes["gradients"] = live.now() - resting
            sizes["backward"] = live.take_peak() - live.now()
            optimizer.step()
        sizes["all"] = live.now()
    return {name: size / UNIT for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("block", "sharding", "forwards"),
    [
        (Block, {}, 1),
        (Block, {"collectives": "native"}, 2),
        (Block, {"activation_checkpointing": True}, 1),
        (Recomputed, {}, 1),
        (Reentrant, {}, 1),
        (Transposing, {}, 1),
        (OwnAutogradFunction, {}, 1),
    ],
)
def test_a_rank_keeps_its_share_and_a_few_units(ranks, block, sharding, forwards):
    for sizes in ranks(3, measure, block, sharding, forwards):
        share = DEPTH / 3
        assert sizes["weights"] == pytest.approx(share, abs=0.2)
        assert sizes["gradients"] == pytest.approx(share, abs=0.7)
        assert sizes["all"] == pytest.approx(4 * share, abs=1)
        # One in use and one prefetched. Backward adds a gradient and the one being reduced.
        assert sizes["forward"] < 3.2
        assert sizes["backward"] < 5.5


def test_units_can_be_kept_for_their_backward(ranks):
    assert ranks(3, measure, Block, {"reshard_after_forward": False})[0]["forward"] >= DEPTH


def collectives_per_step(sharding, frozen=False, autocast=False):
    module = Task(Stack(partial(Block, 64, 64), 5, 64), squared)
    for block in module.net.blocks if frozen else ():
        block.up.requires_grad_(False), block.down.requires_grad_(False)
    world = world_of()
    model = shard(module, {"units": "*.blocks.*", **sharding}, world, autocast)
    for _ in range(2):
        calls, nbytes = world.calls.copy(), world.bytes.copy()
        with torch.autocast("cpu", enabled=autocast), model.step(backward_follows=True):
            loss = squared(module.net, torch.randn(2, 64))
        loss.backward()
    assert {p.grad.dtype for p in module.parameters() if p.requires_grad} == {torch.float32}
    assert all(p.grad is None for p in module.parameters() if not p.requires_grad)
    return dict(world.calls - calls), dict(world.bytes - nbytes)


GATHER, REDUCE = ("all_gather", "shard"), ("reduce_scatter", "shard")


@pytest.mark.parametrize(
    ("sharding", "gathers"),
    [({}, 10), ({"activation_checkpointing": True}, 10), ({"reshard_after_forward": False}, 6)],
)
def test_collectives_are_per_unit(ranks, sharding, gathers):
    """Five blocks and the root. The root and the last block are whole when backward starts."""
    expected = {GATHER: gathers, REDUCE: 6, ("host_exchange", "world"): 1}
    assert ranks(2, collectives_per_step, sharding)[0][0] == expected


def test_frozen_weights_cause_no_gradient_traffic(ranks):
    everything, norms = (
        ranks(2, collectives_per_step, {}, frozen)[0][1] for frozen in (False, True)
    )
    assert everything[REDUCE] - norms[REDUCE] >= 5 * 2 * 64 * 64 * 4


def test_mixed_precision_halves_the_gathers(ranks):
    exact, mixed = (ranks(2, collectives_per_step, {}, autocast=on)[0][1] for on in (False, True))
    assert mixed[GATHER] / exact[GATHER] == pytest.approx(0.5, abs=0.02)
    assert mixed[REDUCE] == pytest.approx(exact[REDUCE], rel=0.01)


def a_copy_is_sharded_and_independent():
    torch.manual_seed(0)
    net, x = Stack(partial(Block, WIDTH, WIDTH), 4, WIDTH), torch.randn(2, WIDTH)
    expected, world = net(x), world_of()
    shard(Task(net, squared), {"units": "*.blocks.*"}, world)
    with LiveBytes() as live, torch.no_grad():
        twin = copy.deepcopy(net)
        for parameter in net.parameters():
            parameter.zero_()
        gathers = world.calls[GATHER]
        torch.testing.assert_close(twin(x), expected)
    assert world.calls[GATHER] - gathers == 5
    assert live.now() < 2 * 4.6 * UNIT / dist.get_world_size()  # the original was written too
    twin(x).sum().backward()
    assert all(p.grad is not None for p in twin.parameters())
    assert all(p.grad is None for p in net.parameters())


def test_a_copy_is_sharded_and_independent(ranks):
    ranks(3, a_copy_is_sharded_and_independent)
