"""Precision, optimizers and the keys of the sharding config leave DDP's numbers as they are."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import optim

from shardtrain import ShardingError, full_state_dict
from shardtrain.tensor.sharded import Sharded
from tests import models
from tests.compiling import counting
from tests.models import CASES, Block, Stack, labelled_loss, squared, tokens, vectors
from tests.ranks import on_cpu_ranks
from tests.strategy.test_layouts import MLP, preset, stack
from tests.training import Task, assert_equals_ddp, batches, ddp_state, own_device, train


def case_equals_ddp(name, *shardings, **arguments):
    assert_equals_ddp(CASES[name].module, CASES[name].batch, *shardings, **arguments)


@pytest.mark.parametrize("name", ["llama", "gpt2", "conv", "transformer"])
def test_checkpointing_by_config_changes_no_number(ranks, name):
    """With a key-value cache, dropout and BatchNorm, over several steps."""
    ranks(2, case_equals_ddp, name, {"activation_checkpointing": True})


def own_checkpointing_equals_ddp(reentrant):
    def module(recompute=True):
        net = models.gpt2(use_cache=False)
        if recompute:
            net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return Task(net, labelled_loss)

    expected = ddp_state(partial(module, recompute=False), tokens)
    for sharding in (None, {"units": ["*.attn", "*.mlp"]}):
        torch.testing.assert_close(
            full_state_dict(train(module, tokens, sharding)), expected, rtol=0, atol=1e-5
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpointing_changes_no_number(ranks, reentrant):
    ranks(2, own_checkpointing_equals_ddp, reentrant)


@pytest.mark.parametrize("name", ["gpt", "llama", "vit", "mixtral"])
def test_bf16_mixed_rounds_only_what_autocast_would(ranks, name):
    shardings = None, {"activation_checkpointing": True}
    ranks(2, case_equals_ddp, name, *shardings, precision="bf16-mixed")


class ExactRouter(Block):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            scores = self.up(x.float()) + (x.float() @ self.down.weight)
        return x + self.down(scores.softmax(-1))


def stack_equals_ddp(block, optimizer, *shardings, **arguments):
    module = assert_equals_ddp(
        lambda: Task(Stack(block), squared, optimizer), vectors, *shardings, **arguments
    )
    state = module.trainer.optimizers[0].state
    for parameter, own in state.items():
        shaped = [value for value in own.values() if getattr(value, "shape", 0) == parameter.shape]
        assert isinstance(parameter, Sharded) and all(
            isinstance(value, Sharded) for value in shaped
        )
    return {
        str(value.dtype)
        for own in state.values()
        for value in own.values()
        if isinstance(value, Sharded)
    }


def test_a_weight_used_outside_autocast_is_exact_and_moments_stay_fp32(ranks):
    dtypes = ranks(2, stack_equals_ddp, ExactRouter, optim.AdamW, precision="bf16-mixed")
    assert dtypes[0] == {"torch.float32"}


class AlsoWithoutAutocast(Task):
    def training_step(self, batch, batch_idx):
        loss = squared(self.net, batch)
        with torch.autocast(self.device.type, enabled=batch_idx == 0):
            return loss + squared(self.net, batch * 2)

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net(batch)


def switching_autocast_equals_ddp():
    shardings = None, {"activation_checkpointing": True}
    assert_equals_ddp(
        lambda: AlsoWithoutAutocast(Stack(), None), vectors, *shardings, precision="bf16-mixed"
    )


def test_forwards_with_and_without_autocast_can_be_mixed(ranks):
    ranks(2, switching_autocast_equals_ddp)


class Spectral(Block):
    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.filter))


def test_complex_weights_equal_ddp(ranks):
    ranks(2, stack_equals_ddp, Spectral, None, None, {"collectives": "native"})


class Quantised(Block):
    def __init__(self):
        super().__init__()
        stored = torch.randn(6, 6).to(torch.float8_e4m3fn), torch.arange(6, dtype=torch.int16)
        self.stored = torch.nn.ParameterList(torch.nn.Parameter(t, False) for t in stored)

    def forward(self, x):
        return super().forward(x @ self.stored[0].float() / 3 + self.stored[1] / 9)


def odd_types_train():
    """DDP cannot send them. With one batch on all ranks, the plain model is the reference."""
    torch.manual_seed(0)
    reference = Task(Stack(Quantised), squared)
    optimizer = reference.configure_optimizers()
    for batch in batches(vectors, data_rank=0):
        optimizer.zero_grad()
        reference.training_step(batch, 0).backward()
        optimizer.step()
    module = train(lambda: Task(Stack(Quantised), squared), vectors, None, tensor=2)
    found, expected = (
        {name: value.float() for name, value in state.items()}
        for state in (full_state_dict(module), reference.state_dict())
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_frozen_weights_of_types_that_no_backend_knows_are_gathered(ranks):
    ranks(2, odd_types_train)


def test_64_true_is_reduced_in_double_precision(ranks):
    ranks(3, stack_equals_ddp, Block, None, precision="64-true", atol=1e-12)


def test_bf16_true_equals_ddp_when_reduced_as_ddp_does(ranks):
    ranks(2, stack_equals_ddp, Block, None, {"reduce_dtype": "bfloat16"}, precision="bf16-true")


def an_overflow_skips_the_step_everywhere():
    def loss(net, batch):
        loss.calls = getattr(loss, "calls", 0) + 1
        # One element, so that one rank's shard alone sees it.
        return squared(net, batch) + net.head.bias[0] * (3e38 if loss.calls % 3 == 2 else 0)

    states = []
    for run in (ddp_state, lambda *args, **kwargs: full_state_dict(train(*args, None, **kwargs))):
        scaler = torch.amp.GradScaler(own_device().type, init_scale=64)
        plugin = MixedPrecision("16-mixed", own_device().type, scaler)
        states.append(
            run(lambda: Task(Stack(), loss), vectors, plugins=[plugin], gradient_clip_val=1.0)
        )
        assert scaler.get_scale() == 32
    torch.testing.assert_close(*states, rtol=0, atol=1e-5)


def test_a_16_mixed_overflow_on_one_rank_skips_the_step_on_all(ranks):
    ranks(2, an_overflow_skips_the_step_everywhere)


class Lamb(optim.SGD):
    """Inherits from an elementwise optimizer, but needs each tensor's norm and the global one."""

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure()
        parameters = self.param_groups[0]["params"]
        total = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p in parameters:
            state = self.state[p]
            state["mean"] = (
                state.get("mean", torch.zeros(p.shape, device=p.device)) * 0.5 + p.grad / total
            )
            p -= 0.05 * state["mean"] * (p.norm() + 0.1) / state["mean"].norm()
        return loss


class Sign(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.saw = {type(p) for p in self.param_groups[0]["params"]}
        for p in self.param_groups[0]["params"]:
            p -= 0.01 * self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad).tanh()
        return loss


class Subclassed(optim.AdamW):
    pass


def muon(parameters):
    return optim.Muon([p for p in parameters if p.ndim == 2], lr=0.01)


OPTIMIZERS = {
    **{
        kind.__name__: kind
        for kind in (
            optim.Adamax,
            optim.NAdam,
            optim.Adagrad,
            optim.ASGD,
            optim.Adadelta,
            optim.Adafactor,
            Lamb,
            Sign,
        )
    },
    "fused AdamW": partial(optim.AdamW, fused=True, amsgrad=True),
    "fused subclass": partial(Subclassed, fused=True),
    "foreach subclass": partial(Subclassed, foreach=True),
    "foreach Adam": partial(optim.Adam, foreach=True),
    "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "RMSprop": partial(optim.RMSprop, centered=True, momentum=0.5),
    "RAdam": partial(optim.RAdam, lr=0.1),
    "Rprop": optim.Rprop,
    "Muon": muon,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_give_their_unsharded_result_with_sharded_state(ranks, name):
    ranks(2, stack_equals_ddp, Block, OPTIMIZERS[name])


def what_the_step_sees(sharding):
    module = assert_equals_ddp(lambda: Task(Stack(), squared, Sign), vectors, sharding)
    return module.trainer.optimizers[0].saw


def test_a_declared_optimizer_steps_on_plain_shards(ranks):
    declared = {"elementwise_optimizers": [f"{__name__}.Sign"]}
    assert ranks(2, what_the_step_sees, declared)[0] == {torch.Tensor}


def refusal(optimizer, sharding=None):
    with pytest.raises(ShardingError) as caught:
        train(lambda: Task(Stack(), None, optimizer), vectors, sharding)
    return str(caught.value)


def with_stranger(parameters):
    return optim.SGD([*parameters, torch.nn.Parameter(torch.ones(4, 2))])


def test_optimizers_that_cannot_work_are_refused_before_the_first_step(ranks):
    assert "LBFGS cannot" in ranks(2, refusal, optim.LBFGS)[1]
    assert "['params'][22] of shape [4, 2]" in ranks(2, refusal, with_stranger)[1]
    assert (
        "sharding.elementwise_optimizers"
        in ranks(2, refusal, None, {"elementwise_optimizers": "a.B"})[1]
    )


ALL_KEYS = {
    "activation_checkpointing": True,
    "reshard_after_forward": False,
    "defer_reduce": True,
    "gather_for_eval": True,
    "reduce_dtype": "float64",
}


def all_keys_equal_ddp():
    sharding = {**preset("llama", tensor=2), **ALL_KEYS}
    assert_equals_ddp(CASES["llama"].module, tokens, sharding, steps=5, accumulate_grad_batches=2)


def test_all_keys_work_together_with_tensor_parallel(ranks):
    ranks(4, all_keys_equal_ddp)


def reduces(defer):
    module = train(
        stack,
        vectors,
        {"defer_reduce": defer, "units": "*.blocks.*"},
        steps=4,
        accumulate_grad_batches=4,
    )
    return module.trainer.strategy.world.calls["reduce_scatter", "shard"]


def test_deferring_reduces_once_per_window(ranks):
    first, deferred, every_step = (ranks(2, reduces, defer)[0] for defer in (True, True, False))
    assert (deferred - first, every_step - deferred) == (4, 16)


def compiled_equals_ddp(sharding, backend="aot_eager"):
    """That backend traces and differentiates as the default does, without a C++ compiler."""
    with torch.compiler.set_stance(force_backend=backend):
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        assert_equals_ddp(stack, vectors, {"compile": True, **sharding})
        assert 0 < torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs < 8


@pytest.mark.parametrize(
    "sharding", [{}, ALL_KEYS, {"mesh": {"tensor": 2}, "rules": MLP, **ALL_KEYS}]
)
def test_compiled_units_equal_ddp_under_the_same_names(ranks, sharding):
    ranks.alone(2, compiled_equals_ddp, sharding, timeout=200)


def graphs_of_a_llama(sharding):
    def make():
        return Task(models.llama(num_hidden_layers=4, use_cache=False), labelled_loss)

    with counting() as graphs:
        train(make, tokens, {"compile": True, **sharding}, tensor=2, steps=2)
    return len(graphs)


@on_cpu_ranks
@pytest.mark.parametrize(
    "sharding", [{"activation_checkpointing": True}, {"mesh": {"pipeline": 2}}]
)
def test_equal_blocks_are_one_graph_that_is_compiled_once(ranks, sharding):
    assert ranks(2, graphs_of_a_llama, sharding) == [1, 1]


@pytest.mark.slow
@on_cpu_ranks
def test_units_compiled_by_inductor_equal_ddp(ranks):
    ranks.alone(2, compiled_equals_ddp, {}, None, timeout=280)
