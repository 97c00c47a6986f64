"""What a job does around its experts: precision, penalties, logs and generation."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import Logger
from torch import nn

from shardtrain import deferred_init, full_state_dict
from shardtrain.strategy.expert_load import ExpertLoad
from tests.experts.support import (
    EXPERT,
    KINDS,
    RULE,
    ListLayer,
    family,
    few_tokens,
    listed,
    net,
    with_a_gradient_penalty,
)
from tests.models import labelled_loss, squared, tokens
from tests.training import Task, assert_equals_ddp, ddp_state, own_device, train

pytestmark = pytest.mark.ranks("gloo")


def penalised(model, batch):
    """Reads every weight whole, with a factor that differs between ranks."""
    penalty = sum((p * p.sin()).sum() for p in model.parameters())
    return squared(model, batch) + 0.01 * batch.abs().mean() * penalty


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
