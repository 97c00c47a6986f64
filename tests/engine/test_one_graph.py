"""With `compile`, a block is one graph on the axes that cut weights or positions, or else exact."""

import warnings
from functools import partial
from itertools import cycle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from shardtrain import full_state_dict
from shardtrain.errors import OutOfStepError
from tests import models
from tests.compiling import COMPILE, counting
from tests.dryrun.support import SPLIT_MLP
from tests.models import labelled_loss, tokens
from tests.ranks import on_gloo
from tests.sequence.support import CONTEXT, SELECTIVE, SEQUENCE, WIDE
from tests.training import Task, assert_equals_ddp, noting, train, world_of


def llama():
    return Task(models.llama(use_cache=False, **WIDE), labelled_loss)


def with_collectives(make, batch, sharding, **options):
    calls, before = world_of(sharding).calls, world_of(sharding).calls.copy()
    module = train(make, batch, sharding, tensor=2, steps=2, **options)
    return full_state_dict(module), {
        key: count for key, count in (calls - before).items() if key[1] in ("tensor", "context")
    }


def graphs_of_a_llama(sharding):
    with counting() as graphs:
        assert_equals_ddp(llama, tokens, sharding | COMPILE, steps=2)
    return len(graphs)


@pytest.mark.parametrize(
    "sharding",
    [{"mesh": {"tensor": 2}, "activation_checkpointing": True}, CONTEXT | SELECTIVE],
    ids=["tensor", "context"],
)
def test_equal_blocks_share_one_graph_and_equal_ddp(ranks, sharding):
    assert ranks(2, graphs_of_a_llama, sharding) == [1, 1]


def in_bf16():
    """Equally many gathers: a column split's input is gathered again, and not saved whole."""
    run = partial(with_collectives, llama, tokens, precision="bf16-mixed")
    with counting() as graphs:
        weights, calls = run(SEQUENCE | COMPILE)
    expected, expected_calls = run(SEQUENCE)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
    assert calls == expected_calls and len(graphs) == 1


@on_gloo
def test_sequence_parallelism_has_its_uncompiled_numbers_and_collectives_in_bf16(ranks):
    ranks(2, in_bf16)


class ReadingItsWeights(models.Block):
    """They have their whole shape and values."""

    def forward(self, x):
        return super().forward(x) / self.up.weight.shape[0] * self.down.weight.abs().sum()


class KeepingItsInput(models.Block):
    def forward(self, x):
        self.kept = x
        return super().forward(x)


class Dropping(models.Block):
    """Each peer draws for its own features."""

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x))))


class Checkpointing(models.Block):
    """Its recompute would not find a part compiled."""

    def __init__(self):
        super().__init__()
        self.inner = Dropping()

    def forward(self, x):
        return super().forward(x) + checkpoint(self.inner, x, use_reentrant=False)


class MixingPositions(models.Block):
    """The attempt at one graph ends inside a context."""

    def forward(self, x):
        with torch.inference_mode():
            x.cumsum(1)
        return super().forward(x)


def with_kept_inputs(net, inputs):
    loss = models.squared(net, inputs)
    return loss + sum(vars(block).pop("kept", inputs).sin().mean() for block in net.blocks)


def odd_blocks():
    cases = {ReadingItsWeights: 1, KeepingItsInput: 1}
    for block, count in (
        cases | dict.fromkeys([Dropping, Checkpointing, MixingPositions], 0)
    ).items():
        make = lambda block=block: Task(models.Stack(block, depth=2), with_kept_inputs)  # noqa: E731
        run = partial(with_collectives, make, partial(torch.randn, 2, 5, 6))
        with noting(block.__name__), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*needs all positions")
            with counting() as graphs:
                weights, _ = run(SPLIT_MLP | SEQUENCE | COMPILE)
            torch.testing.assert_close(weights, run(SPLIT_MLP | SEQUENCE)[0], rtol=0, atol=1e-6)
            assert len(graphs) == count


@on_gloo
def test_odd_blocks_have_their_uncompiled_numbers(ranks):
    ranks(2, odd_blocks)


def of_many_lengths():
    """Two are compiled as they are. Then one graph serves those that divide, one the others."""
    make = lambda: Task(models.Stack(depth=2), models.squared)  # noqa: E731
    lengths = cycle([4, 6, 8, 7, 10, 9])
    batch = lambda: torch.randn(2, next(lengths), 6)  # noqa: E731
    with counting() as graphs:
        assert_equals_ddp(make, batch, SPLIT_MLP | SEQUENCE | SELECTIVE | COMPILE, steps=6)
    return len(graphs)


@on_gloo
@pytest.mark.slow
def test_changing_lengths_need_a_few_graphs(ranks):
    assert ranks(2, of_many_lengths) == [4, 4]


def with_transformers_checkpoints(sharding, reentrant):
    def make():
        module = llama()
        module.net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return module.train()

    with counting() as graphs:
        assert_equals_ddp(make, tokens, sharding | COMPILE, steps=2, reference=llama)
    return len(graphs)


@on_gloo
@pytest.mark.parametrize(
    ("sharding", "reentrant"),
    [
        ({}, False),
        pytest.param({}, True, marks=pytest.mark.slow),
        pytest.param(SEQUENCE, False, marks=pytest.mark.slow),
    ],
)
def test_a_block_is_compiled_inside_transformers_own_checkpoint(ranks, sharding, reentrant):
    """A reentrant one's first run records no gradients, which is another graph."""
    assert ranks(2, with_transformers_checkpoints, sharding, reentrant) == [1 + reentrant] * 2


def with_a_checkpointed_part():
    with counting() as graphs:
        sharding = {"activation_checkpointing": ["*.mlp"]}
        assert_equals_ddp(llama, tokens, sharding | COMPILE, steps=2)
    return len(graphs)


@on_gloo
@pytest.mark.slow
def test_beside_a_checkpointed_part_attention_and_the_norms_are_a_graph_each(ranks):
    assert ranks(2, with_a_checkpointed_part) == [2, 2]


def two_lengths(net, ids):
    return labelled_loss(net, ids) + labelled_loss(net, ids[:, :4].contiguous())


def with_two_lengths_before_a_backward():
    sharding = CONTEXT | COMPILE | {"activation_checkpointing": True}
    with counting():
        assert_equals_ddp(lambda: Task(llama().net, two_lengths), tokens, sharding, steps=2)


@on_gloo
@pytest.mark.slow
def test_a_recompute_takes_its_forwards_graph_and_not_a_newer_one(ranks):
    ranks.alone(2, with_two_lengths_before_a_backward)


def with_another_graph_on_one_peer():
    class Twice(models.Block):
        again = dist.get_rank() == 1

        def forward(self, x):
            return super().forward(super().forward(x) if self.again else x)

    make = lambda: Task(models.Stack(Twice, depth=2), models.squared)  # noqa: E731
    with counting(), pytest.raises(OutOfStepError, match="running the graph of"):
        train(make, partial(torch.randn, 2, 4, 6), SPLIT_MLP | COMPILE, tensor=2)


@on_gloo
def test_peers_whose_graphs_differ_get_an_error(ranks):
    ranks.alone(2, with_another_graph_on_one_peer)
