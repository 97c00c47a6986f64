"""Experts that would train to other weights than DDP's, or hang, get an error."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import one_hot
from torch.utils.checkpoint import checkpoint

from shardtrain import ShardingError
from tests.experts.support import (
    EXPERT,
    KINDS,
    RULE,
    STACKED_RULES,
    Layer,
    Stacked,
    few_tokens,
    listed,
    net,
    with_a_gradient_penalty,
)
from tests.models import squared
from tests.training import Task, train

pytestmark = pytest.mark.ranks("gloo")


class Normalising(Stacked):
    def forward(self, x, weights, ids):
        return super().forward(x, weights / weights.sum(-1, keepdim=True), ids)


class Dropping(Stacked):
    def forward(self, x, weights, ids):
        return nn.functional.dropout(super().forward(x, weights, ids))


class Storing(Stacked):
    def forward(self, x, weights, ids):
        self.penalty = x.square().mean()
        return super().forward(x, weights, ids)


class Numbered(Stacked):
    def forward(self, x, weights, ids):
        return super().forward(x, weights * (1 + ids), ids)


class WithCapacity(Stacked):
    def forward(self, x, weights, ids):
        places = one_hot(ids.flatten(), self.n_experts).cumsum(0).gather(1, ids.view(-1, 1))
        fits = places.view_as(ids) <= max(4, 1.25 * ids.numel() / self.n_experts)
        return super().forward(x, weights * fits, ids)


class WithZeroBias(Stacked):
    def forward(self, x, weights, ids):
        return super().forward(x, weights, ids) + self.norm.bias


class Recomputing(Stacked):
    def forward(self, *inputs, **named):
        return checkpoint(super().forward, *inputs, **named, use_reentrant=False)


class Clamping(Stacked):
    def forward(self, x, weights, ids):
        self.up.data.clamp_(-9, 9)
        return super().forward(x, weights, ids)


class Assigning(Stacked):
    def forward(self, x, weights, ids):
        self.up.data = self.up.data.renorm(2, 0, 1)
        return super().forward(x, weights, ids)


class Masking(Layer):
    def mix(self, x, weights, ids):
        return super().mix(x, weights, ids.masked_fill(weights < 2, -1))


class RecomputingMembers(Layer):
    def mix(self, x, weights, ids):
        return sum(checkpoint(expert, x, use_reentrant=False) for expert in self.experts)


def with_a_setting(model, batch):
    for inner in model[1].experts.modules():
        inner.temperature = batch.mean().item()
    return squared(model, batch)


def with_a_hook_inside():
    model = net()
    model[1].experts.norm.register_forward_hook(lambda *_: None)
    return model


class Unrouted(Layer):
    def mix(self, x, weights, ids):
        return self.experts(x)


def with_a_hook():
    model = net()
    model[1].experts.up.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return model


def own_gradient(model, batch):
    return torch.autograd.grad(squared(model, batch), model[1].experts.up, create_graph=True)[
        0
    ].sum()


def refusals():
    cases = {
        "has a forward hook": (with_a_hook_inside, STACKED_RULES, squared),
        "id that is negative": (partial(net, Masking), STACKED_RULES, squared),
        "called again in backward": (partial(net, RecomputingMembers, listed), RULE, squared),
        "argument of the experts": (net, STACKED_RULES, with_a_setting),
        "is called with torch.float32": (partial(net, Unrouted), STACKED_RULES, squared),
        "tensor hook or": (with_a_hook, STACKED_RULES, squared),
        "or torch.autograd.grad": (net, STACKED_RULES, own_gradient),
        "no second-order": (*KINDS[1], with_a_gradient_penalty),
    }
    stacks = {
        Normalising: "taken one at a time",
        WithZeroBias: "taken one at a time",
        WithCapacity: "gives another result",
        Numbered: "arithmetic on an expert's number",
        Dropping: "draws random numbers",
        Storing: "writes its tensor penalty",
        Clamping: "writes its tensor up",
        Assigning: "writes its tensor up",
    }
    by_stack = [(w, (partial(net, experts=c), STACKED_RULES, squared)) for c, w in stacks.items()]
    for words, (make, rules, loss) in [*cases.items(), *by_stack]:
        with pytest.raises(ShardingError, match=words):
            train(lambda make=make, loss=loss: Task(make(), loss), few_tokens, EXPERT | rules)


def test_experts_that_would_train_wrongly_are_refused(ranks):
    ranks(2, refusals)


def skips_a_layer():
    def loss(model, batch):
        return squared(model if dist.get_rank() else model[::2], batch)

    with pytest.raises(ShardingError, match="same layers of experts"):
        train(lambda: Task(net(), loss), few_tokens, EXPERT | STACKED_RULES)


def test_a_rank_that_skips_experts_is_an_error_and_no_hang(ranks):
    ranks.alone(2, skips_a_layer)


def is_refused(words, make, rules, loss):
    with pytest.raises(ShardingError, match=words):
        train(lambda: Task(make(), loss), few_tokens, EXPERT | rules)


@pytest.mark.parametrize(
    "case",
    [
        ("a recompute reads it whole", partial(net, experts=Recomputing), STACKED_RULES, squared),
        ("differs between ranks", *KINDS[1], with_a_setting),
    ],
    ids=["recomputing inside", "a setting of a member"],
)
def test_what_only_some_ranks_may_see_is_refused_too(ranks, case):
    ranks.alone(2, is_refused, *case)
