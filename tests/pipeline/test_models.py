"""Unchanged models and steps end on DDP's weights."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn

from tests import models
from tests.dryrun.support import SPLIT_MLP
from tests.models import Stack, labelled_loss, squared, tokens, vectors
from tests.pipeline.support import INTERLEAVED, TWO, WINDOWS
from tests.strategy.test_layouts import preset
from tests.training import Task, assert_equals_ddp, train, world_of

WIDE = {"initializer_range": 0.2}  # so that clipped gradients still move every weight


def padded_tokens():
    """Of another length each time."""
    ids = torch.randint(3, models.VOCABULARY, (2, int(torch.randint(3, 9, ()))))
    ids[0, -1] = 0
    return ids


def masked_loss(net, ids):
    return net(input_ids=ids, attention_mask=ids != 0, labels=ids).loss


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(**sizes, vocab_size=37, decoder_start_token_id=0, dropout_rate=0.0)
    return hf.T5ForConditionalGeneration(config)


def with_router_loss():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return models.causal("mixtral", num_hidden_layers=4, **WIDE, **options)


def on_hidden_states(net, ids):
    output = net(input_ids=ids, labels=ids, output_hidden_states=True)
    return output.loss + sum(states.abs().mean() for states in output.hidden_states)


def sequential():
    layers = [nn.Linear(6, 6) for _ in range(8)]
    for layer in layers:  # or no gradient would be left at the first
        nn.init.eye_(layer.weight)
    return nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU(inplace=True))))


def conv_net():
    net = models.conv_net()
    return net.insert(4, copy.deepcopy(net[4]))


GPT2 = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
BERT = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
LLAMA = partial(models.llama, num_hidden_layers=4, **WIDE)
MODELS = {
    "sequential": (sequential, squared, vectors),
    "conv": (conv_net, models.classifier_loss, models.images),
    "llama": (LLAMA, masked_loss, padded_tokens),
    "tied": (partial(models.gpt2, n_layer=4, **GPT2, **WIDE), masked_loss, padded_tokens),
    "bert": (partial(models.bert, num_hidden_layers=4, **BERT, **WIDE), masked_loss, padded_tokens),
    "vit": (partial(models.vit, num_hidden_layers=4), models.classifier_loss, models.images),
    "t5": (t5, masked_loss, padded_tokens),
    "router loss": (with_router_loss, labelled_loss, tokens),
    "hidden states": (LLAMA, on_hidden_states, tokens),
}


def equals_ddp(name, *shardings, **arguments):
    net, loss, batch = MODELS[name]
    assert_equals_ddp(lambda: Task(net(), loss), batch, *shardings, **WINDOWS | arguments)


@pytest.mark.parametrize("name", MODELS)
def test_two_stages(ranks, name):
    ranks(2, equals_ddp, name, TWO, TWO | INTERLEAVED, gradient_clip_val=0.5)


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("conv", "vit", "llama")])
def test_three_stages_under_each_schedule(ranks, name):
    three = {"mesh": {"pipeline": 3}}
    ranks(3, equals_ddp, name, three, three | {"pipeline": {"schedule": "gpipe"}})


@pytest.mark.parametrize("window", [1, 2])
def test_a_window_may_be_shorter_than_the_pipeline(ranks, window):
    four = {"mesh": {"pipeline": 4}}
    ranks(4, equals_ddp, "sequential", four, four | INTERLEAVED, accumulate_grad_batches=window)


@pytest.mark.parametrize("name", ["tied", "conv"])
def test_with_the_data_axes(ranks, name):
    sparing = {"activation_checkpointing": True, "defer_reduce": True}
    replicas = {"mesh": {"pipeline": 2, "replicate": 2}}
    whole = TWO | {"reshard_after_forward": False}
    layouts = [TWO, TWO | sparing, whole, whole | sparing, replicas]
    layouts += [layout | INTERLEAVED for layout in layouts]
    ranks(4, equals_ddp, name, *layouts, gradient_clip_val=0.5)


def split_stack():
    sharding = SPLIT_MLP | {"mesh": {"pipeline": 2, "tensor": 2}}
    assert_equals_ddp(lambda: Task(Stack(), squared), vectors, sharding, **WINDOWS)


def test_with_the_tensor_axis(ranks):
    ranks(4, split_stack)
    mesh = {"mesh": {"pipeline": 2, "tensor": 2}}
    ranks(4, equals_ddp, "llama", mesh, mesh | INTERLEAVED, gradient_clip_val=0.5)


def pair(columns, rows):
    rules = {"colwise": columns, "rowwise": rows}
    return {"rules": {style: {"match": match, "parallel": style} for style, match in rules.items()}}


CUT = {
    "sequential": pair("net.2", "net.4"),
    "tied": preset("gpt2", tensor=2),
    "bert": preset("bert", tensor=2),
    "t5": pair("*.wi", "*.wo"),
    "router loss": {},
}


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize("name", ["sequential", "bert", "t5", "router loss", "llama"])
def test_the_other_kinds_of_model_with_the_data_axes(ranks, name):
    ranks(4, equals_ddp, name, TWO, {"mesh": {"pipeline": 2, "replicate": 2}}, steps=4)


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize("name", CUT)
def test_the_other_kinds_of_model_with_the_tensor_axis(ranks, name):
    ranks(4, equals_ddp, name, CUT[name] | {"mesh": {"pipeline": 2, "tensor": 2}}, steps=4)


def gathers_in_a_window_of(length):
    sharding = TWO | {"reshard_after_forward": False, "defer_reduce": True}
    calls, before = world_of(sharding).calls, world_of(sharding).calls.copy()
    arguments = {"steps": length, "accumulate_grad_batches": length}
    train(lambda: Task(Stack(), squared), vectors, sharding, tensor=world_of(TWO).mesh, **arguments)
    return [(calls - before)[kind, "shard"] for kind in ("all_gather", "reduce_scatter")]


def test_a_stage_can_stay_gathered_for_a_window(ranks):
    short, long = (ranks(4, gathers_in_a_window_of, length) for length in (2, 6))
    assert short == long and min(map(min, short)) > 0
