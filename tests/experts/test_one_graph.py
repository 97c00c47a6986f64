"""With `compile`, a block with transformers' experts is one graph, and any other is exact."""

import gc
from contextlib import ExitStack, nullcontext
from functools import partial, wraps

import lightning.pytorch as pl
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardtrain import full_state_dict
from shardtrain.comm import gloo_threads
from shardtrain.engine.graphs.experts import _Tape
from shardtrain.patching import patched
from tests.compiling import COMPILE, counting
from tests.experts.support import EXPERT, KINDS, family, few_tokens
from tests.models import labelled_loss, squared, tokens
from tests.ranks import on_gloo
from tests.sequence.support import CONTEXT, SELECTIVE, SEQUENCE
from tests.training import Task, assert_equals_ddp, train, world_of

RECOMPUTED = {"activation_checkpointing": True}


def task(name="mixtral", frozen=None, **config):
    net = family(name, use_cache=False, **{"output_router_logits": False} | config)
    for key, parameter in net.named_parameters():
        parameter.requires_grad_(frozen is None or frozen not in key)
    return Task(net, labelled_loss)


def graphs_of(make, sharding, batch=tokens, **arguments):
    with counting() as graphs:
        assert_equals_ddp(make, batch, sharding | COMPILE, **{"steps": 2} | arguments)
    return len(graphs)


def test_equal_blocks_share_one_graph_and_equal_ddp(ranks):
    balanced = partial(task, output_router_logits=True)
    assert ranks(2, graphs_of, balanced, EXPERT | RECOMPUTED) == [1, 1]


@on_gloo
def test_with_sequence_parallelism(ranks):
    assert ranks(2, graphs_of, task, SEQUENCE | SELECTIVE) == [1, 1]


@on_gloo
@pytest.mark.slow
@pytest.mark.parametrize("axis", ["shard", "tensor", "context", "pipeline"])
def test_with_each_other_axis(ranks, axis):
    mesh = {"mesh": {"expert": 2, axis: 4 if axis == "shard" else 2}}
    assert ranks(4, graphs_of, task, mesh, steps=4, accumulate_grad_batches=2) == [1] * 4


@on_gloo
@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "count"),
    [
        (partial(task, "gpt_oss"), 1),
        (partial(task, "deepseek_v3"), 2),  # its first block is dense
        (partial(task, experts_implementation="eager", frozen="experts.down"), 1),
        (partial(task, "qwen3_moe", output_router_logits=True), 1),
    ],
    ids=["biases", "shared experts", "eager and partly frozen", "balancing loss"],
)
def test_other_experts(ranks, make, count):
    assert ranks(2, graphs_of, make, EXPERT) == [count] * 2


@on_gloo
@pytest.mark.slow
@pytest.mark.parametrize("sharding", [{"mesh": {"tensor": 2}}, SEQUENCE, CONTEXT], ids=str)
def test_a_balancing_loss_among_peers(ranks, sharding):
    assert ranks(2, graphs_of, partial(task, output_router_logits=True), sharding) == [1, 1]


def own_layers():
    for make, rules in KINDS:
        graphs_of(lambda make=make: Task(make(), squared), EXPERT | rules, few_tokens)


@on_gloo
@pytest.mark.slow
def test_a_users_own_experts_break_the_graph_and_equal_ddp(ranks):
    ranks(2, own_layers)


def halving_the_experts(net, ids):
    def halved(forward):
        return wraps(forward)(lambda *args: forward(*args) / 2)

    with ExitStack() as stack:
        for experts in (layer.mlp.experts for layer in net.model.layers):
            stack.enter_context(patched(experts, "forward", halved(experts.forward)))
        return labelled_loss(net, ids)


def with_a_wrapped_forward():
    graphs_of(lambda: Task(task().net, halving_the_experts), EXPERT)


@on_gloo
@pytest.mark.slow
def test_a_wrapper_around_their_forward_is_not_passed_over(ranks):
    ranks(2, with_a_wrapped_forward)


def with_inductor():
    torch.compiler.reset()
    assert_equals_ddp(task, tokens, EXPERT | RECOMPUTED | COMPILE, steps=2)


@on_gloo
@pytest.mark.slow
def test_with_inductor_which_reuses_memory(ranks):
    ranks(2, with_inductor)


def in_bf16():
    def run(sharding):
        module = train(task, tokens, sharding, steps=2, precision="bf16-mixed")
        torch.manual_seed(0)
        with torch.inference_mode():
            return full_state_dict(module), module.net(tokens()).logits

    with counting() as graphs:
        found = run(EXPERT | COMPILE)
    torch.testing.assert_close(found, run(EXPERT), rtol=0, atol=1e-6)
    assert len(graphs) == 2


@on_gloo
def test_in_bf16_and_in_inference_they_have_their_uncompiled_numbers(ranks):
    ranks(2, in_bf16)


def held_before_backward(sharding, hooks=nullcontext):
    """The experts' own graphs, and the gathered buffers that are still alive."""
    found, world, gathered = [], world_of(sharding), []
    gather = world.gather_shards

    def noting(*arguments):
        pending = gather(*arguments)
        gathered.append(StorageWeakRef(pending.wait().untyped_storage()))
        return pending

    def count(*_):
        gloo_threads.wait_until_idle()
        tapes = sum(type(one) is _Tape for one in gc.get_objects())
        found.append((tapes, sum(not one.expired() for one in gathered)))

    def make():
        module = task(num_hidden_layers=5)
        module.loss = lambda net, batch: hooked(hooks, labelled_loss, net, batch)
        return module

    callback = pl.callbacks.LambdaCallback(on_before_backward=count)
    with counting(), patched(world, "gather_shards", noting):
        train(make, tokens, sharding, steps=2, tensor=world.mesh, callbacks=[callback])
    return found[-1]


def hooked(hooks, function, *arguments):
    with hooks():
        return function(*arguments)


def what_is_held():
    mesh = {"mesh": {"expert": 2, "shard": 4}}
    copying = partial(torch.autograd.graph.saved_tensors_hooks, torch.clone, torch.clone)
    jobs = (mesh,), (mesh | COMPILE,), (mesh | COMPILE | RECOMPUTED,), (mesh | COMPILE, copying)
    return [held_before_backward(*job) for job in jobs]


@on_gloo
@pytest.mark.slow
def test_their_own_graph_holds_no_gathered_weight_and_a_checkpoint_drops_it(ranks):
    for (_, buffers), *compiled in ranks(4, what_is_held):
        assert compiled == [(5, buffers), (0, buffers), (0, buffers)]
