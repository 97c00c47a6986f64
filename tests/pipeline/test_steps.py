"""Whatever a step does between its blocks is exact, or is refused by name."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardtrain import ShardingError, gathered
from tests.models import Block, vectors
from tests.pipeline.support import INTERLEAVED, TWO, WINDOWS, Stepping, squared
from tests.ranks import RankError, expect_a_stuck_collective
from tests.strategy.test_steady_steps import STEADY, WARM_UP, counting_exchanges
from tests.training import assert_equals_ddp, batches, quiet_trainer, train


def a_skip_across_stages(module, x):
    x = start = module.first(x)
    for block in module.blocks:
        x = block(x)
    return module.head(x * start).square().mean()


def a_sum_in_place(module, x):
    total, x = torch.zeros((), device=x.device), module.first(x)
    for block in module.blocks:
        x = block(x)
        total += x.abs().mean()
    return total + module.head(x).square().mean()


def a_penalty_on_all_weights(module, x):
    with torch.no_grad():
        size = sum(p.norm() for p in module.parameters())
    return squared(module, x) + sum(p.square().sum() for p in module.parameters()) / size


def its_own_prediction_fed_back(module, x):
    guess = F.one_hot(module(x).argmax(1), 6)
    return squared(module, x + guess)


def a_weight_that_is_used_at_both_ends(module, x):
    return (module(x) @ module.first.weight[:3] * module.first.bias).square().mean() * 4


def a_write_through_a_view(module, x):
    x = side = module.first(x)
    for block in module.blocks:
        x = block(x)
    (x := 2 * x)[:, :2].add_(side[:, :2] * 3)
    return module.head(x).square().mean()


def a_hook_on_an_activation(module, x):
    (output := module(x)).register_hook(lambda gradient: gradient.clamp(-0.01, 0.05))
    return output.square().mean()


def two_calls(module, x):
    return (module(x) - module(x.flip(0))).square().mean() + squared(module, x)


def a_branch_and_a_mask(module, x):
    output = module(x)
    factor = 2.0 if output.sum() > 0 else output.abs().max().item()
    return factor * output[output > output.median()].square().mean()


def noise_in_inputs_and_targets(module, x):
    noise = torch.randn_like(x)
    return F.mse_loss(module(x + noise), noise[:, :3])


def a_first_stage_without_gradients(module, x):
    with torch.no_grad():
        x = module.blocks[0](module.first(x))
    for block in module.blocks[1:]:
        x = block(x)
    return module.head(x).square().mean()


def a_running_mean(module, x):
    output = module(x)
    module.mean.lerp_(output.detach().mean(0), 0.5)
    module.last = output.detach().std() + 0.5 * module.last
    return (output - module.mean).square().mean() * module.last


def some_batches_skipped(module, x):
    loss = squared(module, x)
    return None if module.trainer.fit_loop.total_batch_idx in (1, 5) else {"loss": loss, "x": x}


EXACT = [
    *(a_skip_across_stages, a_sum_in_place, a_penalty_on_all_weights, its_own_prediction_fed_back),
    *(two_calls, a_branch_and_a_mask, noise_in_inputs_and_targets, a_first_stage_without_gradients),
    *(a_running_mean, a_weight_that_is_used_at_both_ends),
    *(a_write_through_a_view, a_hook_on_an_activation),
]


class Averaging(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x):
        self.average.data.lerp_(x.detach().mean(0), 0.5)
        return super().forward(x)


def with_state(step):
    module = Stepping(step, Averaging, depth=6, last=0.0)
    module.register_buffer("mean", torch.zeros(3))
    return module


def equals_ddp(step):
    stages = {"mesh": {"pipeline": dist.get_world_size()}}
    assert_equals_ddp(partial(with_state, step), vectors, stages, stages | INTERLEAVED, **WINDOWS)


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize("step", EXACT, ids=lambda step: step.__name__)
def test_a_step_ends_on_ddps_weights(ranks, step):
    ranks(3, equals_ddp, step)


def skips_as_without_a_pipeline():
    """DDP refuses a step that returns None."""
    from shardtrain import full_state_dict

    make = partial(Stepping, some_batches_skipped)
    one, other = (train(make, vectors, mesh, tensor=2, **WINDOWS) for mesh in (TWO, None))
    torch.testing.assert_close(full_state_dict(one), full_state_dict(other))


def test_a_step_may_return_none(ranks):
    ranks(2, skips_as_without_a_pipeline)


class Dropping(Block):
    masks = None

    def forward(self, x):
        mask = F.dropout(torch.ones(64, device=x.device))
        self.masks.append(tuple(mask.tolist()))
        return super().forward(x)


def dropout_and_noise():
    noises, Dropping.masks = [], []

    def step(module, x):
        output = module(x)
        noises.append(torch.rand(()).item())
        return output.square().mean()

    train(partial(Stepping, step, Dropping), vectors, TWO, tensor=2, **WINDOWS)
    return noises, Dropping.masks


def test_blocks_draw_apart_and_the_step_draws_alike(ranks):
    (noises, masks), (others, more_masks) = ranks(2, dropout_and_noise)
    assert noises == others and len(set(noises)) == 7
    assert len({*masks, *more_masks}) == 4 * 7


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


def exchanges_in_a_window_of(length):
    counting = counting_exchanges(names := [])
    arguments = {"steps": length * (WARM_UP + STEADY + 1), "accumulate_grad_batches": length}
    train(partial(Stepping, squared), vectors, TWO, tensor=2, callbacks=[counting], **arguments)
    return names


@pytest.mark.ranks("gloo")
def test_stages_meet_for_a_window_and_not_for_a_batch(ranks):
    assert (
        ranks(2, exchanges_in_a_window_of, 2) == ranks(2, exchanges_in_a_window_of, 5) != [[], []]
    )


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
