"""Mixtures of experts end on DDP's weights."""

from functools import partial
from math import inf

import pytest

from tests.experts.support import (
    EXPERT,
    FAMILIES,
    RULE,
    STACKED_RULES,
    ListLayer,
    family,
    few_tokens,
    listed,
    net,
)
from tests.models import squared
from tests.sequence.support import masked_loss, padded_tokens
from tests.training import Task, assert_equals_ddp

RECOMPUTED = {"activation_checkpointing": True}


def family_equals_ddp(name, *layouts, config=None, **arguments):
    """Returns the share of the experts that this rank holds."""

    def task():
        return Task(family(name, **config or {}), masked_loss)

    module = assert_equals_ddp(task, padded_tokens, *layouts, **{"steps": 2} | arguments)
    stacked = [p for name, p in module.named_parameters() if ".experts." in name]
    return sum(p.shard.local.numel() for p in stacked) / sum(p.numel() for p in stacked)


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_experts_are_found_with_no_rule(ranks, name):
    assert sum(ranks(2, family_equals_ddp, name, EXPERT | RECOMPUTED)) == pytest.approx(1)


def test_eager_experts(ranks):
    ranks(2, family_equals_ddp, "mixtral", EXPERT, config={"experts_implementation": "eager"})


def test_the_tensor_axis_splits_experts_too(ranks):
    tensor = {"mesh": {"tensor": 2}}
    held = ranks(2, family_equals_ddp, "mixtral", tensor, tensor | {"sequence_parallel": True})
    assert held == [3 / 5, 2 / 5]


OWN_LAYERS = {
    "stacked": (net, STACKED_RULES),
    "listed": (partial(net, ListLayer, partial(listed, dropout=0.3)), RULE),
    "listed without dropout": (partial(net, ListLayer, listed), RULE),
}
PREFERENCES = {"any": (0.0,) * 5, "one rank gets nothing": (0.0, 0.0, 0.0, -inf, -inf)}


def own_layer_equals_ddp(kind, preference, *layouts, **arguments):
    make, rules = OWN_LAYERS[kind]

    def task():
        return Task(make(preference=preference), squared)

    assert_equals_ddp(task, few_tokens, *(layout | rules for layout in layouts), **arguments)


@pytest.mark.parametrize("preference", PREFERENCES.values(), ids=PREFERENCES)
@pytest.mark.parametrize("kind", ["stacked", "listed"])
def test_a_users_own_layer_needs_one_rule(ranks, kind, preference):
    ranks(2, own_layer_equals_ddp, kind, preference, EXPERT, EXPERT | RECOMPUTED)


@pytest.mark.parametrize("axis", ["shard", "replicate", "tensor", "context", "pipeline"])
def test_experts_with_each_other_axis(ranks, axis):
    mesh = {"mesh": {"expert": 2, axis: 4 if axis == "shard" else 2}}
    everything = RECOMPUTED | {"sequence_parallel": True, "selective_checkpointing": True}
    arguments = {"steps": 4, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    ranks(4, family_equals_ddp, "mixtral", mesh, mesh | everything, **arguments)
    if axis != "tensor":  # which has nothing to cut in it
        kind = "listed without dropout" if axis == "pipeline" else "listed"
        ranks(4, own_layer_equals_ddp, kind, PREFERENCES["any"], mesh, **arguments)
