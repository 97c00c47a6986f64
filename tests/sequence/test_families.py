"""Unchanged transformers models end on DDP's weights with each feature, and with all of them."""

import warnings
from functools import partial

import pytest
import torch

from shardtrain import full_state_dict
from tests import models
from tests.models import labelled_loss, tokens
from tests.pipeline.test_models import BERT, GPT2, t5
from tests.sequence.support import (
    CHUNKED,
    CONTEXT,
    SELECTIVE,
    SEQUENCE,
    WIDE,
    masked_loss,
    padded_tokens,
)
from tests.strategy.test_layouts import preset
from tests.training import Task, assert_equals_ddp, ddp_state, train

WINDOWED = {"sliding_window": 3}
FAMILIES = {
    "llama": (partial(models.llama, **WIDE), {}),
    "mistral": (partial(models.causal, "mistral", **WINDOWED, **WIDE), {}),
    "qwen3": (partial(models.causal, "qwen3", **WIDE), {}),
    "gemma3_text": (
        partial(
            models.causal,
            "gemma3_text",
            **WINDOWED,
            final_logit_softcapping=2.0,
            **WIDE,
        ),
        {},
    ),
    "granite": (partial(models.causal, "granite", logits_scaling=3.0, **WIDE), {}),
    "phi": (partial(models.causal, "phi", **WIDE), {}),
    "gpt2": (partial(models.gpt2, **GPT2 | {"resid_pdrop": 0.1}, **WIDE), preset("gpt2", tensor=2)),
    "bert": (
        partial(models.bert, **BERT | {"hidden_dropout_prob": 0.1}, **WIDE),
        preset("bert", tensor=2),
    ),
}


def strictly(*arguments, **options):
    """Nothing may fall back on whole tensors."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sharding\\.|The first tensor")
        return assert_equals_ddp(*arguments, **options)


def equals_ddp(name):
    net, rules = FAMILIES[name]
    layouts = CONTEXT, CONTEXT | CHUNKED | SELECTIVE, rules | SEQUENCE | CHUNKED | SELECTIVE
    strictly(lambda: Task(net(), masked_loss), padded_tokens, *layouts, steps=2)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(ranks, name):
    ranks(2, equals_ddp, name)


def llama_equals_ddp(*layouts, loss=labelled_loss, batch=tokens, config=None, **arguments):
    net = partial(models.llama, **WIDE, **config or {})
    strictly(lambda: Task(net(), loss), batch, *layouts, **{"steps": 2} | arguments)


EVERYTHING = CHUNKED | SELECTIVE | {"sequence_parallel": True}


@pytest.mark.parametrize("axis", ["shard", "replicate", "tensor", "pipeline"])
def test_context_with_each_other_axis(ranks, axis):
    mesh = {"mesh": {"context": 2, axis: 2}}
    arguments = {"loss": masked_loss, "batch": padded_tokens, "gradient_clip_val": 0.5}
    ranks(
        4,
        llama_equals_ddp,
        mesh,
        mesh | EVERYTHING,
        steps=4,
        accumulate_grad_batches=2,
        **arguments,
    )


@pytest.mark.parametrize("axis", ["shard", "pipeline"])
def test_sequence_parallelism_with_the_other_axes(ranks, axis):
    mesh = {"mesh": {"tensor": 2, axis: 2}, "sequence_parallel": True}
    interleaved = {"pipeline": {"schedule": "interleaved"}}
    arguments = {"steps": 4, "accumulate_grad_batches": 2, "config": {"num_hidden_layers": 4}}
    ranks(4, llama_equals_ddp, mesh, mesh | EVERYTHING | interleaved, **arguments)


@pytest.mark.parametrize(("heads", "groups"), [(3, 3), (4, 1), (6, 2), (8, 2)])
def test_heads_need_not_divide(ranks, heads, groups):
    config = {"num_attention_heads": heads, "num_key_value_heads": groups}
    ranks(4, llama_equals_ddp, {"mesh": {"context": 4}} | CHUNKED, config=config)


def packed_loss(net, ids):
    positions = torch.tensor([[0, 1, 2, 0, 1, 0, 1]], device=ids.device).expand_as(ids)
    return net(input_ids=ids, position_ids=positions, labels=ids, use_cache=False).loss


def test_packed_documents(ranks):
    ranks(2, llama_equals_ddp, CONTEXT, loss=packed_loss)


def with_its_own_checkpointing(reentrant):
    def make():
        net = models.llama(**WIDE)
        net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return Task(net, labelled_loss)

    strictly(
        make,
        tokens,
        CONTEXT | CHUNKED,
        SEQUENCE,
        steps=2,
        reference=lambda: Task(models.llama(**WIDE), labelled_loss),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_checkpointing(ranks, reentrant):
    ranks(2, with_its_own_checkpointing, reentrant)


def in_bf16():
    """It rounds in another order than DDP, and must end about as near to float32's weights."""
    make = lambda: Task(models.llama(**WIDE), labelled_loss)  # noqa: E731
    exact, rounded = (ddp_state(make, tokens, tensor=2, precision=p) for p in (32, "bf16-mixed"))

    def distance(state):
        return sum((state[name] - exact[name]).square().sum() for name in rounded).sqrt()

    for layout in (CONTEXT | CHUNKED, SEQUENCE | EVERYTHING):
        module = train(make, tokens, layout, tensor=2, precision="bf16-mixed")
        ratio = distance(full_state_dict(module)) / distance(rounded)
        assert 0.5 < ratio < 1.5


def test_mixed_precision(ranks):
    ranks(2, in_bf16)


def on_hidden_states(net, ids):
    output = net(input_ids=ids, labels=ids, output_hidden_states=True)
    return output.loss + sum(states[:, 1:].abs().mean() for states in output.hidden_states)


def other_kinds():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    mixtral = partial(models.causal, "mixtral", **WIDE, **options)
    assert_equals_ddp(lambda: Task(mixtral(), labelled_loss), tokens, CONTEXT | CHUNKED, steps=2)
    strictly(lambda: Task(models.vit(), models.classifier_loss), models.images, CONTEXT, steps=2)
    assert_equals_ddp(lambda: Task(t5(), masked_loss), padded_tokens, CONTEXT | CHUNKED, steps=2)
    llama_equals_ddp(CONTEXT, SEQUENCE, loss=on_hidden_states)


@pytest.mark.ranks("gloo")
def test_experts_images_an_encoder_with_a_decoder_and_hidden_states(ranks):
    ranks(2, other_kinds)
