import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

from shardtrain import ShardingError, sharded_op
from shardtrain.tensor.ops.shardwise import register_shardwise
from shardtrain.tensor.sharded import Sharded
from tests.models import Stack, vectors
from tests.ranks import on_cpu_ranks
from tests.simulation import shard
from tests.tensor.support import Silence, assert_same, parameter, plain
from tests.training import own_device, world_of


def users_handlers_come_first():
    @sharded_op(torch.trace)
    def total(types, args, kwargs, process_group):
        result = sum(
            (shard.tensor.sum() for shard in args[0].local_shards()), args[0].new_zeros(())
        )
        dist.all_reduce(result, group=process_group)
        return result

    assert_same(torch.trace(parameter("rank_without")), plain().sum())

    calls = []

    @sharded_op(F.linear)
    def doubled(types, args, kwargs, process_group):
        calls.append(type(args[1]))
        return F.linear(*args, **kwargs) * 2

    net, x = Stack(), vectors().to(own_device())
    shard(net, None, world_of())
    net(x)
    assert calls == [Sharded] * 8
    assert_same(net.first(x), (x @ net.first.weight.T + net.first.bias) * 2)


def test_users_handlers_come_first_also_in_a_forward(ranks):
    ranks.alone(3, users_handlers_come_first)


def test_a_handler_with_the_wrong_arguments_is_refused():
    with pytest.raises(ShardingError, match="process_group"):
        sharded_op(torch.trace)(lambda tensor: tensor)


def the_helper_registers_shard_by_shard():
    register_shardwise(
        [torch.fmax],
        check=lambda tensor, other: other is tensor,
        early_return=lambda tensor, other: "early" if tensor.requires_grad else None,
        local_function=lambda local, other: local + 1,
    )
    p = parameter("rank_without")
    with Silence():
        assert torch.fmax(p, p) == "early"
        alias = p.data
        result = torch.fmax(alias, alias)
    assert_same(result, plain() + 1)
    assert_same(torch.fmax(p.data, p.data * 2), plain() * 2)


def test_the_helper_takes_a_check_an_early_return_and_its_own_function(ranks):
    ranks.alone(3, the_helper_registers_shard_by_shard)


def stock_tensors_are_left_alone():
    spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(2)])
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="not supported"):
        warnings.simplefilter("ignore")
        sharded_tensor.ones(spec, 4, 4) + 1


@on_cpu_ranks
def test_other_libraries_sharded_tensors_behave_as_before(ranks):
    ranks(2, stock_tensors_are_left_alone)
