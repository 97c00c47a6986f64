"""Sharded tensors in awkward layouts, each beside the plain tensor that it must behave like."""

import torch
from torch import nn

from shardtrain.tensor.sharded import Sharded, whole_value
from tests.simulation import shard
from tests.training import own_device, world_of

SHAPE = (5, 7)
# For three ranks.
LAYOUTS = {
    "auto": {"spec": "auto"},
    "uneven": {"spec": "chunk", "dim": 1},
    "rank_without": {"spec": "chunk", "ranks": [2, 0]},
    "several": {
        "spec": "enumerable",
        "shards": [
            {"offsets": [0, 0], "sizes": [2, 7], "rank": 1},
            {"offsets": [2, 0], "sizes": [3, 3], "rank": 0},
            {"offsets": [2, 3], "sizes": [3, 4], "rank": 1},
        ],
    },
    "replicate": {"spec": "replicate"},
}


def plain(seed=0, shape=SHAPE):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) + 0.5
    return values.to(own_device())


def parameter(layout, seed=0):
    holder = nn.Module()
    holder.weight = nn.Parameter(plain(seed))
    shard(holder, {"rules": {"it": {"match": "weight", **LAYOUTS[layout]}}}, world_of())
    return holder.weight


def like(sharded, values):
    return torch.empty_like(sharded).copy_(values)


def assert_same(found, expected, **tolerances):
    found = whole_value(found) if isinstance(found, Sharded) else found
    torch.testing.assert_close(found, expected, **tolerances)


class Silence:
    """Fails if the block communicates."""

    def __enter__(self):
        self.before = world_of().calls.total()

    def __exit__(self, *error):
        assert error[0] or world_of().calls.total() == self.before, "it communicated"
