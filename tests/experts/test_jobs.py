"""What a job does around its experts: precision, penalties, logs, generation and mistakes."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn.functional import one_hot
from torch.utils.checkpoint import checkpoint

from shardtrain import ShardingError, deferred_init, full_state_dict
from shardtrain.strategy.expert_load import ExpertLoad
from tests.experts.support import (
    RULE,
    STACKED_RULES,
    Layer,
    ListLayer,
    Stacked,
    family,
    few_tokens,
    listed,
    net,
)
from tests.models import labelled_loss, squared, tokens
from tests.training import Task, assert_equals_ddp, ddp_state, own_device, train

pytestmark = pytest.mark.ranks("gloo")
EXPERT = {"mesh": {"expert": 2}}
KINDS = (net, STACKED_RULES), (partial(net, ListLayer, listed), RULE)


def penalised(model, batch):
    """Reads every weight whole, with a factor that differs between ranks."""
    penalty = sum((p * p.sin()).sum() for p in model.parameters())
    return squared(model, batch) + 0.01 * batch.abs().mean() * penalty


def with_a_gradient_penalty(model, batch):
    loss = squared(model, batch := batch.clone().requires_grad_())
    return loss + torch.autograd.grad(loss, batch, create_graph=True)[0].square().sum()


def with_the_routers_gradient(model, batch):
    loss = squared(model, batch)
    return loss * torch.autograd.grad(loss, model[1].router.weight, retain_graph=True)[0].norm()


class Counting(nn.Module):
    """Its layer also returns a number that has no history, and calls its experts under autocast."""

    class Inner(ListLayer):
        def forward(self, x):
            with torch.autocast("cpu"):
                return super().forward(x).float(), x.detach().abs().mean()

    def __init__(self, *arguments):
        super().__init__()
        self.inner = self.Inner(*arguments)

    def forward(self, x):
        output, size = self.inner(x)
        return output / (1 + size.numpy().item())


def with_a_teacher(model, batch):
    with torch.no_grad():
        target = copy.deepcopy(model)(batch * 2)
    return (model(batch) - target).square().mean()


def unusual_steps():
    def check(kind, loss, **arguments):
        make, rules = kind
        assert_equals_ddp(lambda: Task(make(), loss), few_tokens, EXPERT | rules, **arguments)

    for kind in KINDS:
        check(kind, penalised, steps=2, gradient_clip_val=1.0)
        check(kind, with_a_teacher, steps=2)
    check(KINDS[0], with_the_routers_gradient, steps=2)
    check((partial(net, Counting, listed), RULE), squared)
    check(KINDS[0], with_a_gradient_penalty, steps=2, gradient_clip_val=1.0)
    check(KINDS[1], squared, precision="bf16-mixed")


def test_whole_reads_second_order_copies_and_autocast(ranks):
    ranks(2, unusual_steps)


def starts_deferred_and_generates():
    def task():
        torch.manual_seed(0)
        return Task(family("mixtral", output_router_logits=False), labelled_loss)

    def deferred():
        with deferred_init():
            return task()

    module, plain = train(deferred, tokens, EXPERT), task()
    plain.load_state_dict(full_state_dict(module))
    prompt = torch.full((1, 2), 5 + dist.get_rank(), device=own_device())
    options = {"min_new_tokens": 3, "max_new_tokens": 3}
    assert torch.equal(*(one.net.generate(prompt, **options) for one in (module, plain)))


def test_a_deferred_start_and_generation(ranks):
    ranks(2, starts_deferred_and_generates)


class Recorded(Logger):
    name, version = "recorded", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, params):
        pass


def logged_and_counted(make, rules):
    """The count comes from a hook on the router, under DDP."""
    counted = torch.zeros(2, 5)

    def count(number, router, inputs, logits):
        counted[number] += logits.topk(2).indices.flatten().bincount(minlength=5)

    def hooked():
        model = make()
        for number, layer in enumerate(model[1:]):
            layer.router.register_forward_hook(partial(count, number))
        return Task(model, squared)

    ddp_state(hooked, few_tokens)
    dist.all_reduce(counted)
    arguments = {"logger": (logger := Recorded()), "callbacks": [ExpertLoad(every_n_steps=3)]}
    sharding = EXPERT | rules | {"activation_checkpointing": True}
    train(lambda: Task(make(), squared), few_tokens, sharding, **arguments)
    return logger.rows, counted


@pytest.mark.parametrize("kind", KINDS, ids=["stacked", "listed"])
def test_the_load_of_each_expert_and_rank_is_logged(ranks, kind):
    [row], counted = ranks(2, logged_and_counted, *kind)[0]
    by_rank = [counted[:, :3].sum().item(), counted[:, 3:].sum().item()]
    assert [
        [row[f"experts/net.{n}.experts/{e}"] for e in range(5)] for n in (1, 2)
    ] == counted.tolist()
    assert [row["experts/rank_0"], row["experts/rank_1"]] == by_rank
    assert row["experts/imbalance"] == pytest.approx((counted.max() / counted.mean()).item())
    assert row["experts/rank_imbalance"] == pytest.approx(2 * max(by_rank) / sum(by_rank))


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


def with_dropout_and_a_hook_inside():
    def task():
        model, seen = family("mixtral"), []
        first, second = (layer.mlp.experts for layer in model.model.layers)
        first.act_fn = nn.Sequential(first.act_fn, nn.Dropout(0.3))
        second.act_fn.register_forward_hook(lambda module, args, output: seen.append(output))
        return Task(model, lambda net, ids: labelled_loss(net, ids) + seen.pop().square().mean())

    layout = {
        "mesh": {"tensor": 2},
        "rules": {"whole": {"match": "*.self_attn", "parallel": "none"}},
    }
    assert_equals_ddp(task, tokens, layout, {"mesh": {"context": 2}}, steps=2)


def test_peers_compute_all_experts_where_a_hook_or_dropout_needs_every_token(ranks):
    ranks(2, with_dropout_and_a_hook_inside)
