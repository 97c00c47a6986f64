import os
import sys
from datetime import timedelta

import pytest
import torch

from shardtrain.comm.real import RealWorld
from shardtrain.plan.mesh import Mesh
from tests.ranks import on_gloo


def threads_that_never_preempt():
    threads = map(int, os.listdir("/proc/self/task"))
    return {thread for thread in threads if os.sched_getscheduler(thread) == os.SCHED_BATCH}


def policies(native):
    before, timeout = threads_that_never_preempt(), timedelta(minutes=1)
    world = RealWorld(Mesh(shard=2), torch.device("cpu"), native=native, timeout=timeout)
    world.barrier("both have connected")
    found = bool(threads_that_never_preempt() - before), os.sched_getscheduler(0)
    world.close()
    return found


@on_gloo
@pytest.mark.skipif(sys.platform != "linux", reason="the policy is Linux's")
@pytest.mark.parametrize("native", [False, True])
def test_only_the_threads_of_our_tuned_groups_get_another_policy(ranks, native):
    assert ranks(2, policies, native) == [(not native, os.SCHED_OTHER)] * 2
