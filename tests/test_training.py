"""The comparison with DDP refuses a job that it could not tell from a broken one."""

import pytest

from tests.models import Stack, squared, vectors
from tests.training import Task, assert_equals_ddp

LOSSES = {
    "zero gradients": lambda net, batch: squared(net, batch) * 0,
    "tiny gradients": lambda net, batch: squared(net, batch) * 1e-5,
    "one weight's gradient": lambda net, batch: squared(net, batch) * 0 + net.head.bias.sum(),
}


def is_refused(name):
    with pytest.raises(AssertionError, match="gradients hardly moved"):
        assert_equals_ddp(lambda: Task(Stack(), LOSSES[name]), vectors)


@pytest.mark.parametrize("name", LOSSES)
def test_weight_decay_does_not_pass_for_training(ranks, name):
    ranks(2, is_refused, name)
