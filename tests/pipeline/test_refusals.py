"""What stages cannot follow is refused by name, and stages that come to differ say so."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardtrain import ShardingError, gathered
from shardtrain.parallel.pipeline.arguments import Attributes
from tests.models import Block, vectors
from tests.pipeline.support import TWO, WINDOWS, Stepping, squared
from tests.ranks import RankError, expect_a_stuck_collective
from tests.training import batches, quiet_trainer, train


class Stashing(Block):
    def forward(self, x):
        self.penalty = (x := super().forward(x)).abs().mean()
        return x


class Appending(Block):
    def forward(self, x, states=None):
        states.append(x)
        return super().forward(x)


class Overwriting(Block):
    def forward(self, x):
        return super().forward(x.relu_())


class Conditioned(Block):
    condition = 1

    def forward(self, x):
        return super().forward(x) * self.condition


class Measuring(Block):
    def __init__(self):
        super().__init__()
        self.size, self.number = torch.ones(()), 1.0

    def forward(self, x):
        self.size, self.number = x.detach().abs().mean(), 1 + x.abs().mean().item()
        return super().forward(x)


class Sharing(Block):
    def forward(self, x, context=None):
        shared = self.shared if context is None else vars(context)
        return super().forward(x) + shared.setdefault("first", self.norm(x))


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 5 * gradient)


def stashed(module, x):
    loss = squared(module, x)
    return loss + sum(getattr(block, "penalty", 0) for block in module.blocks)


def appended(module, x):
    states = []
    for block in module.blocks:
        x = block(x, states)
    return sum(states).mean() + x.mean()


def overwritten(module, x):
    start = x
    for block in module.blocks:
        x = block(x)
    return (x + start).mean()


def conditioned(module, x):
    module.blocks[3].condition = module.head(module.first(x)).mean()
    return squared(module, x)


def measured(name, module, x):
    return squared(module, x) * sum(getattr(block, name) for block in module.blocks)


def measured_once(module, x):
    """In enough elements that they are not all kept until the window ends."""
    is_due = module.trainer.fit_loop.total_batch_idx == 3
    loss, ones = squared(module, x), torch.ones(20_000, device=x.device)
    return (loss * (ones * module.blocks[0].size if is_due else ones)).mean()


def through_an_argument(module, x):
    context = SimpleNamespace()
    for block in module.blocks:
        x = block(x, context)
    return x.mean()


def through_an_attribute(module, x):
    shared = {}
    for block in module.blocks:
        block.shared = shared
    return squared(module, x)


def with_its_own_generator(module, x):
    return torch.normal(module(x), generator=torch.Generator()).mean()


def logged_in_a_block(module, x):
    with module.blocks[3].up.register_forward_pre_hook(lambda _, x: module.log("x", x[0].mean())):
        return squared(module, x)


def backwards(module, x):
    return module.blocks[0](module.blocks[3](x)).mean()


def checkpointed(reentrant, module, x):
    x = module.first(x)
    for block in module.blocks:
        x = checkpoint(block, x, use_reentrant=reentrant)
    return x.mean()


def written(module, x):
    module.head.bias.data.mul_(0.9)
    return squared(module, x)


def through_a_view(module, x):
    rows = torch.zeros(2, 4, 3, device=x.device)
    rows[0].add_(module(x))
    return rows.square().mean()


def steered(module, x):
    with module.blocks[1].up.register_forward_hook(lambda module, args, output: 2 * output):
        return squared(module, x)


def whole(module, x):
    with gathered(module):
        return squared(module, x)


def with_a_gradient_penalty(module, x):
    return torch.autograd.grad(squared(module, x), module.first.bias)[0].sum()


def by_a_function(module, x):
    return Doubling.apply(module(x)).mean()


def ending_early(module, x):
    return module.blocks[0](x).mean()


REFUSED = {
    "stashed": (stashed, Stashing, "a block has stored it"),
    "appended": (appended, Appending, "blocks.0 changes a list"),
    "overwritten": (overwritten, Overwriting, "an input of blocks.0, which is used again"),
    "conditioned": (conditioned, Conditioned, "through a module's attribute"),
    "a detached tensor": (partial(measured, "size"), Measuring, "the inputs of the result of mul"),
    "in one batch": (measured_once, Measuring, "the inputs of the result of mul"),
    "a number": (partial(measured, "number"), Measuring, "the inputs of the result of mul"),
    "an argument": (through_an_argument, Sharing, "SimpleNamespace that blocks.2 has too"),
    "an attribute": (through_an_attribute, Sharing, "dict that blocks.2 has too"),
    "a generator": (with_its_own_generator, Block, "a generator of its own"),
    "logged": (logged_in_a_block, Block, "x is logged inside a block"),
    "backwards": (backwards, Block, "needs the output of blocks.3 from stage 1"),
    "checkpointed": (partial(checkpointed, False), Block, "sharding.activation_checkpointing"),
    "reentrant": (partial(checkpointed, True), Block, "sharding.activation_checkpointing"),
    "written": (written, Block, "write weights between optimizer steps"),
    "through a view": (through_a_view, Block, "a tensor that has views"),
    "steered": (steered, Block, "replaces the output of blocks.1.up"),
    "gathered": (whole, Block, "gathered()"),
    "gradient penalty": (with_a_gradient_penalty, Block, "The step uses grad on"),
    "a function": (by_a_function, Block, "autograd.Function"),
    "ending early": (ending_early, Block, "does not depend on pipeline stage 1"),
}


def error_of(name):
    step, block, _ = REFUSED[name]
    expect_a_stuck_collective()
    with pytest.raises(ShardingError) as caught:
        train(partial(Stepping, step, block), vectors, TWO, tensor=2, **WINDOWS)
    return str(caught.value)


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize("name", REFUSED)
def test_what_stages_cannot_follow_is_refused_on_every_rank(ranks, name):
    for error in ranks(2, error_of, name):
        assert REFUSED[name][2] in error


def test_a_tensor_is_found_wherever_it_comes_to_be_in_a_block_that_had_none():
    tensor = torch.ones(())
    for change in (
        lambda block: setattr(block.up, "new", tensor),
        lambda block: setattr(block, "number", tensor),
        lambda block: setattr(block.settings, "new", [tensor]),
        lambda block: setattr(block.others[0], "new", tensor),
        lambda block: block.settings.inner.update(new=tensor),
        lambda block: block.settings.inner["pair"][0].append(tensor),
    ):
        block = Block()
        block.number, block.others = 1, [nn.Identity()]
        block.settings = SimpleNamespace(inner={"pair": ([], None)})
        attributes = Attributes(list(block.modules()))
        assert attributes.contents([]) == attributes.contents([]) == []
        change(block)
        assert [held.tensor for held in attributes.contents([])] == [tensor]


def logs_what_a_block_has_stored():
    def step(module, x):
        loss = squared(module, x)
        module.log("size", module.blocks[0].size)
        return loss

    with pytest.warns(UserWarning, match="different values for the logged size"):
        train(partial(Stepping, step, Measuring), vectors, TWO, tensor=2, **WINDOWS)


def draws_from_python_in_a_block():
    module = Stepping(squared)
    module.blocks[0].up.register_forward_pre_hook(lambda *_: random.shuffle([1, 2, 3]))
    with pytest.raises(ShardingError, match="drew different random numbers"):
        quiet_trainer(TWO).fit(module, batches(vectors, data_rank=0))


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize("job", [logs_what_a_block_has_stored, draws_from_python_in_a_block])
def test_stages_that_come_to_differ_say_so(ranks, job):
    ranks(2, job)


def on_its_own_data():
    quiet_trainer(TWO).fit(Stepping(squared), batches(vectors))


def by_hand():
    module = Stepping(squared, automatic_optimization=False)
    quiet_trainer(TWO).fit(module, batches(vectors, data_rank=0))


@pytest.mark.parametrize(
    ("job", "words"), [(on_its_own_data, "different batches"), (by_hand, "manual optimization")]
)
def test_a_job_that_cannot_work_is_refused_before_its_first_step(ranks, job, words):
    with pytest.raises(RankError, match=words):
        ranks.alone(2, job)
