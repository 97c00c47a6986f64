"""A send or receive on Gloo can be waited for in short turns."""

import threading

import pytest
import torch

from tests.pipeline.support import TWO
from tests.training import world_of


def bounces():
    world = world_of(TWO)
    is_first = world.coords[0].pipeline == 0
    onward, back = world.send_to_stage, world.receive_from_stage
    onward, back = (onward, back) if is_first else (back, onward)
    threads, ball = [], torch.zeros(1)
    # The first stage's receive stays open through all the sends, which must not wait behind it.
    returning = back(torch.zeros(1), -1) if is_first else None
    for number in range(20):
        assert onward(ball.fill_(number * is_first), 1).wait().item() == number
        threads.append({thread.ident for thread in threading.enumerate()})
    assert threads[-1] <= threads[0]
    return (returning or back(ball, -1)).wait().item()


@pytest.mark.ranks("gloo")
def test_transfers_reuse_their_threads_and_do_not_wait_for_each_other(ranks):
    assert ranks(2, bounces) == [19, 19]
