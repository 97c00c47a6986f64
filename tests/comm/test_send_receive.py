import time

import pytest
import torch
import torch.distributed as dist

from shardtrain.comm.simulated import simulate
from shardtrain.errors import OutOfStepError
from shardtrain.plan.mesh import Mesh
from tests.ranks import on_every_kind
from tests.training import world_of

pytestmark = on_every_kind

RING = {0: 1, 1: 2, 2: 0}
CHAIN = {0: 1, 1: 2}
ONE_PAIR = {2: 0}
SWAP = {0: 1, 1: 0}


def passed_on(world, targets, axis="shard"):
    """What each rank of this process gets when it sends its rank, or -1."""
    mesh, sources = world.mesh, {to: source for source, to in targets.items()}

    def full(at, value=None):
        return torch.full((3,), mesh.rank(at) if value is None else value, device=world.device)

    to = world.each(lambda at: targets.get(mesh.index(at, axis)))
    source = world.each(lambda at: sources.get(mesh.index(at, axis)))
    pending = world.send_receive(
        world.each(full), to, world.each(full, -1), source, axis, "passing"
    )
    return [own.unique().item() for own in world.split(pending.wait())]


def pass_around(world=None):
    found = [passed_on(world or world_of(), targets) for targets in (ONE_PAIR, RING, CHAIN, SWAP)]
    return [list(own) for own in zip(*found, strict=True)]


def test_real_and_simulated_ranks_get_what_was_sent(ranks):
    expected = [[2, 2, -1, 1], [-1, 0, 0, 0], [-1, 1, 1, -1]]
    assert [own for (own,) in ranks(3, pass_around)] == expected
    with simulate(Mesh(shard=3)) as world:
        assert pass_around(world) == expected


def swap_late():
    world = world_of({"mesh": {"replicate": 2}})
    for late in (0, 0, 0, 0.6):  # by then the ranks do not meet first, and the wait takes turns
        time.sleep(late * (dist.get_rank() == 0))
        (found,) = passed_on(world, SWAP, "replicate")
    return found


def test_members_are_numbered_along_the_axis_and_may_be_late(ranks):
    assert ranks(4, swap_late) == [2, 3, 0, 1]


def test_a_send_that_nobody_receives_fails_the_simulation():
    with simulate(Mesh(shard=2)) as world, pytest.raises(OutOfStepError, match=r"\(0, 1\)"):
        to = world.each(lambda at: None if at.shard else 1)
        world.send_receive(torch.ones(1), to, torch.ones(1), None, "shard", "passing")
