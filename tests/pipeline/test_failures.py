"""A stage that fails ends the others, and leaves nothing behind for the next run."""

from functools import partial

import pytest
import torch.distributed as dist
from torch import nn

from tests.models import vectors
from tests.pipeline.support import TWO, WINDOWS, Stepping, squared
from tests.ranks import expect_a_stuck_collective
from tests.training import assert_equals_ddp, train


class Failing(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        assert self.calls < 5 or dist.get_rank() != 1, "a bad batch"
        return super().forward(x)


def when_one_stage_raises():
    expect_a_stuck_collective()
    with pytest.raises(Exception, match="a bad batch") as caught:
        three = {"mesh": {"pipeline": 3}}
        train(partial(Stepping, squared, Failing), vectors, three, tensor=3, **WINDOWS)
    return str(caught.value)


@pytest.mark.ranks("gloo", "native")
def test_a_stage_that_raises_ends_the_others(ranks):
    first, _, last = ranks.alone(3, when_one_stage_raises)
    assert "Rank 1 failed with AssertionError" in first and "Rank 1 failed" in last


def trains_again_after_a_failure():
    def failing(module, x):
        assert module.trainer.fit_loop.total_batch_idx != 4, "on every rank"
        return squared(module, x)

    with pytest.raises(AssertionError, match="on every rank"):
        train(partial(Stepping, failing), vectors, TWO, tensor=2, **WINDOWS)
    assert_equals_ddp(partial(Stepping, squared), vectors, TWO, **WINDOWS)


@pytest.mark.ranks("gloo")
def test_a_failed_run_leaves_no_gradient_on_its_way_for_the_next(ranks):
    ranks(2, trains_again_after_a_failure, timeout=60)
