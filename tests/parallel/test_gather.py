"""The containers in which the gather route finds weights."""

from collections import deque, namedtuple

import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_list

from shardtrain.comm.simulated import simulate
from shardtrain.errors import ShardingError
from shardtrain.parallel.data.gather import call_gathered
from shardtrain.plan.mesh import Mesh
from tests.simulation import shard

Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize("container", [list, tuple, Pair._make, immutable_list])
def test_weights_in_a_sequence_are_gathered(container):
    module = nn.Linear(3, 4)
    expected = torch.cat([module.weight, module.weight]).detach()
    with simulate(Mesh(shard=2)) as world:
        shard(module, None, world)
        found = world.split(torch.cat(container([module.weight, module.weight])).detach())
    torch.testing.assert_close(found, [expected, expected])


def test_a_weight_in_another_container_is_refused():
    module = nn.Linear(3, 4)
    with simulate(Mesh(shard=2)) as world:
        shard(module, None, world)
        with pytest.raises(ShardingError, match="other than a list, tuple or dict"):
            call_gathered(len, ([deque([module.weight])],), {})
