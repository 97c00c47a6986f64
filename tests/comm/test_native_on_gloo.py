"""Gloo's own reduce-scatter, whose wait takes no timeout."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from shardtrain.comm.joining import join_world
from shardtrain.comm.real import RealWorld
from shardtrain.errors import OutOfStepError
from shardtrain.plan.mesh import Mesh

pytestmark = pytest.mark.ranks("gloo")
MESH, CPU = Mesh(shard=2), torch.device("cpu")


def reduces_in_every_mode():
    world, found = join_world(MESH, CPU, native=True), []
    calls = world.process_group._get_sequence_number_for_group
    before = calls()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            whole = torch.arange(4.0) * (1 + dist.get_rank())
            found.append(world.reduce_scatter(whole, "shard", "reducing").wait().tolist())
    return found, calls() - before


def test_it_is_one_collective_in_every_mode(ranks):
    assert ranks(2, reduces_in_every_mode) == [(3 * [[0, 3]], 3), (3 * [[6, 9]], 3)]


def waits_for_a_rank_that_sleeps():
    world = RealWorld(MESH, CPU, native=True, timeout=timedelta(seconds=1))
    if dist.get_rank():
        time.sleep(4)
    else:
        with pytest.raises(OutOfStepError, match="Rank 0 waited 1 s"):
            world.reduce_scatter(torch.ones(2), "shard", None).wait()
    world.close()


def test_its_wait_is_given_up_at_the_timeout(ranks):
    ranks.alone(2, waits_for_a_rank_that_sleeps)
