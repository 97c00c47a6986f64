"""CPU ranks reuse the memory of units' buffers, and never while anything can still see it."""

import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardtrain.comm import gloo_threads
from shardtrain.comm.pool import BufferPool
from shardtrain.patching import patched
from tests import models
from tests.ranks import on_gloo
from tests.training import Task, assert_equals_ddp, world_of

NUMEL = 2**16


class Watched(BufferPool):
    def __init__(self):
        super().__init__(torch.device("cpu"), recycles=True)
        self.blocks, self.made = weakref.WeakValueDictionary(), 0
        self.open()

    def _block(self, nbytes):
        block = super()._block(nbytes)
        self.made += id(block) not in self.blocks
        self.blocks[id(block)] = block
        return block

    def held(self):
        return sum(block.nbytes for block in self.blocks.values())


@pytest.mark.parametrize(
    "keep",
    [lambda t: t[5:].data, torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.to_dlpack],
)
def test_memory_is_reused_only_after_its_last_view(keep):
    pool = Watched()
    first = pool.empty(NUMEL, torch.float32)
    address, kept = first.data_ptr(), keep(first)
    del first
    second = pool.empty(NUMEL, torch.float32)
    assert second.data_ptr() != address
    del kept
    assert pool.empty(2 * NUMEL, torch.bfloat16).data_ptr() == address and pool.made == 2


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(-4, 4), max_size=30))
def test_it_holds_no_more_than_was_in_use_at_once_and_nothing_when_closed(moves):
    pool, used, most = Watched(), [], 0
    for move in moves:
        if move > 0:
            used.append(pool.empty(move * NUMEL, torch.float32))
        elif used:
            del used[move % len(used)]
        most = max(most, sum(buffer.nbytes for buffer in used))
        assert pool.held() <= most
    pool.close()
    used.clear()
    assert pool.held() == 0


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(400, 400)

    def forward(self, x):
        return x + self.layer(x).tanh()


def with_a_watched_pool(precision):
    world, pool, depth = world_of(), Watched(), 24
    assert world.pool._recycles

    def make():
        return Task(nn.Sequential(*(Wide() for _ in range(depth))), models.squared)

    with patched(world, "pool", pool):
        batch = partial(torch.randn, 2, 400)
        assert_equals_ddp(make, batch, steps=2, precision=precision)
    gloo_threads.wait_until_idle()
    assert 0 < pool.made < 2 * depth  # of three for each unit and step
    assert pool.held() == 0


@on_gloo
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_units_share_a_few_blocks_and_end_on_ddps_weights(ranks, precision):
    ranks(2, with_a_watched_pool, precision)
