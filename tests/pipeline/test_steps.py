"""Whatever a step may do between its blocks gives DDP's numbers."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy

from tests.models import Block, vectors
from tests.pipeline.support import INTERLEAVED, TWO, WINDOWS, Stepping, squared
from tests.strategy.test_steady_steps import STEADY, WARM_UP, counting_exchanges
from tests.training import assert_equals_ddp, train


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
        noises.append((torch.rand(()).item(), random.random(), np.random.rand()))
        return output.square().mean()

    seeders = [torch.manual_seed, random.seed, np.random.seed]

    def part(*_):
        """Before each of the three windows, another generator goes its own way on each stage."""
        if seeders:
            seeders.pop()(dist.get_rank())

    callbacks = [LambdaCallback(on_train_start=part, on_before_optimizer_step=part)]
    train(partial(Stepping, step, Dropping), vectors, TWO, tensor=2, callbacks=callbacks, **WINDOWS)
    return noises, Dropping.masks


def test_blocks_draw_apart_and_the_step_draws_alike(ranks):
    (noises, masks), (others, more_masks) = ranks(2, dropout_and_noise)
    assert noises == others and len(set(noises)) == 7
    assert len({*masks, *more_masks}) == 4 * 7


def exchanges_in_a_window_of(length):
    counting = counting_exchanges(names := [])
    arguments = {"steps": length * (WARM_UP + STEADY + 1), "accumulate_grad_batches": length}
    train(partial(Stepping, squared), vectors, TWO, tensor=2, callbacks=[counting], **arguments)
    return names


@pytest.mark.ranks("gloo")
def test_stages_meet_for_a_window_and_not_for_a_batch(ranks):
    """At its start, at its end, and for signals."""
    for length in (2, 5):
        names = ranks(2, exchanges_in_a_window_of, length)
        assert names == 2 * [STEADY * ["pipeline", "pipeline", "world"]]


def kept_by(module, x):
    first = module.first(x)
    output = module(x)
    own = output.mean(), output.t(), output[:0], output.argmax(1), output > 0, first[0]
    module.kept += [tensor.detach() for tensor in (*own, output.repeat(400, 1))]
    return output.square().mean()


def keeps_what_ddp_keeps():
    make, messages = partial(Stepping, kept_by, kept=list), []
    arguments = {"tensor": 2, "steps": 3, "accumulate_grad_batches": 3}
    expected = train(make, vectors, DDPStrategy(), **arguments).kept

    def count(trainer, module):
        calls = trainer.strategy.world.calls
        messages.append(sum(n for (kind, _), n in calls.items() if kind == "broadcast"))

    counting = LambdaCallback(on_train_start=count, on_train_end=count)
    kept = train(make, vectors, TWO, callbacks=[counting], **arguments).kept
    torch.testing.assert_close(kept, expected)
    assert all(tensor.untyped_storage().nbytes() <= tensor.nbytes for tensor in kept[::7])
    return messages[1] - messages[0]


def test_small_tensors_that_a_window_keeps_travel_together(ranks):
    """One message for each stage, and one for each large tensor."""
    assert ranks(2, keeps_what_ddp_keeps) == [2 + 3] * 2
