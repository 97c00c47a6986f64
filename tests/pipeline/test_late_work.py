"""A queued chunk or a delayed backward sees the model as its own step had it, or is refused."""

from functools import partial
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardtrain import ShardingError, full_state_dict
from tests.models import Block, labelled_loss, tokens, vectors
from tests.pipeline.support import INTERLEAVED, TWO, WINDOWS, Stepping, squared
from tests.pipeline.test_trainer import lora
from tests.training import Task, assert_equals_ddp, train, world_of

pytestmark = pytest.mark.ranks("gloo")

GPIPE = {"pipeline": {"schedule": "gpipe"}}
RECOMPUTING = {"activation_checkpointing": True}


class Tuned(Block):
    """Has settings of every kind, and a count of its own."""

    def __init__(self):
        super().__init__()
        self.scale, self.calls, self.activation = 1.0, 0, nn.Tanh()
        self.settings = SimpleNamespace(inner={"shift": 0.0})
        self.offset = torch.zeros(())
        self.register_buffer("bias", torch.zeros(()))

    def forward(self, x, context=None, extra=0):
        self.calls += 1
        x = x + extra + (context.shift if context else 0)
        return x + checkpoint(self.change, x, use_reentrant=False) * (1 + 0.01 * self.calls)

    def change(self, x):
        x = self.up(self.norm(x)) + self.settings.inner["shift"] + self.offset + self.bias
        return self.down(self.activation(x * self.scale)) * (1 if self.training else 0.5)


class Tuning(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, number):
        for block in module.blocks:
            block.scale, block.settings.inner["shift"] = 1 - 0.1 * number, 0.1 * number
            block.activation = nn.Softsign() if number % 2 else nn.Tanh()
            block.offset.fill_(-0.2 * number)
            block.bias.data.fill_(0.3 * (number % 3))
            block.train(number != 4)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        for block in module.blocks:
            block.calls = 0


class Weighted(Stepping):
    def training_step(self, x, number):
        self.weight, context, seen = 1 + number % 3, SimpleNamespace(), []
        extra, x = x.mean(0), self.first(x)
        for depth, block in enumerate(self.blocks):
            context.shift = 0.1 * depth
            with block.register_forward_hook(lambda _, __, output: seen.append(output)):
                x = block(x, context, extra)
            extra.mul_(0.5)
        return 0.2 * (self.head(x).square().mean() + sum(output.mean() for output in seen))

    def backward(self, loss):
        (self.weight * loss).backward()


def with_changing_settings():
    split = [f"blocks.{number}" for number in range(1, 6)]
    layouts = TWO, TWO | GPIPE, TWO | {"pipeline": {"schedule": "interleaved", "split": split}}
    make = partial(Weighted, None, Tuned, 6)
    assert_equals_ddp(make, vectors, *layouts, callbacks=[Tuning()], **WINDOWS)


def test_settings_may_change_with_every_batch(ranks):
    ranks(2, with_changing_settings)


class Freezing(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, number):
        for block in module.blocks[::3]:
            block.requires_grad_(number not in (1, 4, 5))
        if number == 4:
            module.blocks[1].up.weight.register_hook(lambda gradient: 3 * gradient)


def freezes():
    replicas = {"mesh": {"pipeline": 2, "replicate": 2}}
    layouts = TWO, TWO | INTERLEAVED | RECOMPUTING, replicas
    expected, *found = (
        full_state_dict(
            train(
                partial(Stepping, squared),
                vectors,
                layout,
                tensor=world_of(TWO).mesh,
                callbacks=[Freezing()],
                **WINDOWS,
            )
        )
        for layout in (None, *layouts)
    )
    torch.testing.assert_close(found, [expected] * len(found), rtol=0, atol=1e-6)


def test_weights_may_be_frozen_or_hooked_within_a_window(ranks):
    """DDP cannot follow that, so the reference is the same job without a pipeline."""
    ranks(4, freezes)


def against_the_base_model(net, ids):
    with torch.no_grad(), net.disable_adapter():
        base = net(ids).logits
    return labelled_loss(net, ids) + (net(ids).logits - base).square().mean()


def switches_adapters_off():
    make = lambda: Task(lora().net, against_the_base_model)  # noqa: E731
    assert_equals_ddp(make, tokens, TWO, TWO | INTERLEAVED, **WINDOWS)


def test_a_step_may_switch_adapters_off(ranks):
    ranks(2, switches_adapters_off)


class Sometimes(Tuned):
    def forward(self, x, context):
        if self.calls == 3:
            context.x = x
        return super().forward(x)


def reset(module, x):
    module.blocks[3].calls = 0
    return squared(module, x)


def with_a_context(module, x):
    for block in module.blocks:
        x = block(x, SimpleNamespace())
    return x.mean()


def freezing(module, x):
    module.blocks[0].requires_grad_(module.trainer.fit_loop.total_batch_idx != 4)
    return squared(module, x)


REFUSED = {
    "calls in blocks.3 is changed both by the block and": (reset, Tuned),
    "which its first call did not": (with_a_context, Sometimes),
    "blocks.0.norm.weight was frozen or unfrozen in a step": (freezing, Block),
}


def is_refused(words):
    with pytest.raises(ShardingError, match=words):
        train(partial(Stepping, *REFUSED[words]), vectors, TWO | INTERLEAVED, tensor=2, **WINDOWS)


@pytest.mark.parametrize("words", REFUSED)
def test_what_late_work_would_miss_is_refused(ranks, words):
    ranks(2, is_refused, words)
