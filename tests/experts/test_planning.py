"""Which ranks get which experts, and what the plan refuses."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from shardtrain.errors import ConfigError
from shardtrain.plan.build import make_plan
from shardtrain.plan.config import load_config
from shardtrain.plan.copies import copies_of_note
from shardtrain.plan.summary import bytes_per_rank
from tests.experts.support import EXPERT, RULE, STACKED_RULES, ListLayer, family, listed, mlp, net
from tests.plan.support import Node, bare


def plan_of(model, sharding, ranks=2):
    config = load_config(sharding)
    return make_plan(model, config, config.resolve_mesh(ranks))


def mixtral_8x7b():
    with torch.device("meta"):
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        return family("mixtral", num_local_experts=8, **sizes, **heads)


@pytest.mark.parametrize("mesh", [{"tensor": 8}, {"expert": -1}, {"tensor": 2, "expert": 2}])
def test_eight_ranks_hold_an_eighth_of_mixtral_each(mesh):
    model = mixtral_8x7b()
    plan = plan_of(model, {"mesh": mesh}, 8)
    assert max(bytes_per_rank(plan)) == pytest.approx(4 * model.num_parameters() / 8, rel=0.01)
    assert copies_of_note(plan) == []


@pytest.mark.parametrize(
    ("sharding", "words"),
    [
        ({"mesh": {"tensor": 8, "expert": 2}}, "97% of the weights are copied onto all 8 tensor"),
        ({"rules": {"all": {"match": "*.experts", "spec": "replicate"}}}, "onto the shard ranks"),
    ],
)
def test_the_plan_says_when_most_of_a_model_stays_copied(sharding, words):
    [note] = copies_of_note(plan_of(mixtral_8x7b(), sharding, 16))
    assert words in note and "experts.gate_up_proj" in note


@pytest.mark.parametrize("match", ["*.experts", "*.experts.*", "*.experts.*.weight"])
def test_a_list_takes_no_more_room_than_a_ranks_own_experts(match):
    layer = Node(experts=nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(8)))
    rules = {"rules": {"experts": {"match": match, "parallel": "expert"}}}
    plan = plan_of(Node(layer=layer), {"mesh": {"expert": 2}} | rules, 4)
    assert [(one.name, one.caller, one.count) for one in plan.experts] == [
        ("layer.experts", "layer", 8)
    ]
    assert {p.layout.placement.chunk for p in plan.parameters} == {2 * 64}


def test_a_list_with_any_name_is_not_taken_for_blocks():
    rules = {"rules": {"experts": {"match": "layers", "parallel": "expert"}}}
    plan = plan_of(Node(layers=nn.ModuleList(mlp() for _ in range(4))), EXPERT | rules)
    assert [unit.name for unit in plan.units] == [""]


def with_adapted_experts():
    config = LoraConfig(target_modules=[], target_parameters=["mlp.experts.down_proj"])
    return get_peft_model(family("mixtral"), config)


def rule(**entries):
    return {"rules": {"own": {"match": "*.experts", **entries}}}


def listed_net():
    return net(ListLayer, listed)


def mixtral():
    return family("mixtral")


def stack_with(**members):
    return lambda: Node(layer=Node(experts=Node(up=bare(6, 2), **members)))


CUT_INSIDE = {"match": "*.experts.*.0", "parallel": "colwise", "gather_output": True}
REFUSALS = {
    "does not divide shard times context": (mixtral, {"mesh": {"expert": 4}}),
    "has only 5 experts. Set it to 1, 2 or 3": (mixtral, {"mesh": {"expert": 6}}),
    "num_experts=3, but": (stack_with(num_experts=3), EXPERT | RULE),
    "a member for each": (stack_with(acts=nn.ModuleList([nn.Tanh()] * 6)), EXPERT | RULE),
    "has no expert plan": (net, EXPERT),
    "cannot have spec chunk": (mixtral, EXPERT | rule(spec="chunk")),
    "is wrapped or changed": (with_adapted_experts, EXPERT),
    "experts share parallel: none": (net, EXPERT | RULE),
    "Did you mean n_experts": (
        net,
        EXPERT
        | {
            "rules": rule(parallel="expert", divide="nexperts")["rules"]
            | {"all": STACKED_RULES["rules"]["all"]}
        },
    ),
    "units: 1.experts.0 is part of": (listed_net, EXPERT | RULE | {"units": "*.experts.*"}),
    "checkpointing: 1.experts.0 is part of": (
        listed_net,
        EXPERT | RULE | {"activation_checkpointing": "*.experts"},
    ),
    "so it cannot be colwise": (
        listed_net,
        {"mesh": {"expert": 3, "tensor": 2}, "rules": RULE["rules"] | {"cut": CUT_INSIDE}},
    ),
    "are outside the blocks": (
        listed_net,
        {"mesh": {"expert": 3, "pipeline": 2}, "units": "*.shared"} | RULE,
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_work_is_refused_with_its_reason(words):
    make, sharding = REFUSALS[words]
    with pytest.raises(ConfigError, match=words):
        plan_of(make(), sharding, 6)


@pytest.mark.parametrize("sharding", [rule(spec="chunk"), rule(parallel="none")])
def test_rules_that_placed_experts_along_the_tensor_axis_still_do(sharding):
    plan = plan_of(mixtral(), {"mesh": {"tensor": 2}} | sharding)
    assert not any(p.layout.cut for p in plan.parameters if ".experts." in p.name)
