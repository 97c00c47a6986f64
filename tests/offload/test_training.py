"""Offloaded training ends on DDP's weights."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from shardtrain import full_state_dict
from shardtrain.engine import host_step
from shardtrain.patching import patched
from shardtrain.plan.config import load_config
from tests.models import CASES, Stack, squared, tokens, vectors
from tests.strategy.test_layouts import mixed, preset, recommender, stack
from tests.training import Task, assert_equals_ddp, ddp_state, noting, own_device, train

pytestmark = pytest.mark.ranks("gloo", "stand-in", "gpu")
RECOMPUTED = {"activation_checkpointing": True}


def both(sharding=None):
    return [{**(sharding or {}), "offload": offload} for offload in ("optimizer", "all")]


def in_small_parts():
    return patched(host_step, "PART_BYTES", 200)


def equals_ddp(make, batch, shardings, **arguments):
    """For jobs whose gradients other tests have shown to matter."""
    mesh = load_config(shardings[0]).resolve_mesh(dist.get_world_size())
    expected = ddp_state(make, batch, tensor=mesh, **arguments)
    for sharding in shardings:
        with noting(f"with sharding {sharding} and {arguments}"), in_small_parts():
            module = train(make, batch, sharding, tensor=mesh, **arguments)
            torch.testing.assert_close(full_state_dict(module), expected, rtol=0, atol=1e-5)


def trains_like_ddp():
    with in_small_parts():
        arguments = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "steps": 4}
        assert_equals_ddp(stack, vectors, *both(RECOMPUTED), **arguments)
    equals_ddp(CASES["gpt"].module, tokens, both(RECOMPUTED), precision="bf16-mixed")
    by_value = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
    equals_ddp(stack, vectors, both({"defer_reduce": True}), accumulate_grad_batches=2, **by_value)


@pytest.mark.parametrize("size", [1, 2])
def test_clipping_accumulation_and_mixed_precision_equal_ddp(ranks, size):
    ranks(size, trains_like_ddp)


def axis_equals_ddp(axis):
    llama, shrinking = CASES["llama"].module, {**RECOMPUTED, "chunked_loss": True}
    make, batch, sharding = {
        "placements": (stack, vectors, mixed({"shard": 2})),
        "replicate": (stack, vectors, {"mesh": {"replicate": 2}}),
        "lookup": recommender({"shard": 2}),
        "tensor": (
            llama,
            tokens,
            preset("llama", tensor=2) | shrinking | {"sequence_parallel": True},
        ),
        "context": (llama, tokens, {"mesh": {"context": 2}, **shrinking}),
        "pipeline": (stack, vectors, {"mesh": {"pipeline": 2}, **RECOMPUTED}),
        "expert": (CASES["mixtral"].module, tokens, {"mesh": {"expert": 2}, **RECOMPUTED}),
    }[axis]
    arguments = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "steps": 4}
    equals_ddp(make, batch, both(sharding), **arguments)


@pytest.mark.parametrize(
    "axis", ["placements", "replicate", "lookup", "tensor", "context", "pipeline", "expert"]
)
def test_every_axis_equals_ddp(ranks, axis):
    ranks(2, axis_equals_ddp, axis)


class Counting(torch.optim.Optimizer):
    """Elementwise, but it counts its calls, keeps tensors by parameter and clears gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {"calls": 0})
        self.sums = {}

    @torch.no_grad()
    def step(self, closure=None):
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                total = self.sums.setdefault(p, torch.zeros_like(p)).add_(p.grad)
                p.data = p.data - 0.05 * total / group["calls"]
                p.grad.zero_()
        return loss

    def zero_grad(self, set_to_none=True):
        pass


class Derived(torch.optim.AdamW):
    """Not known to be elementwise, so it steps on sharded tensors."""


def optimizer_equals_ddp(name):
    optim, adam = torch.optim, {"lr": 0.01, "eps": 1e-3}
    rate = torch.tensor(0.01, device=own_device())
    make = {
        "fused": partial(optim.AdamW, lr=rate, eps=1e-3, fused=True),
        "adagrad": partial(optim.Adagrad, **adam, initial_accumulator_value=0.1),
        "counting": Counting,
        "derived, foreach": partial(Derived, **adam, foreach=True),
        "derived, fused": partial(Derived, **adam, fused=True),
        "adafactor": optim.Adafactor,
        "muon": lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2], lr=0.01),
    }[name]
    sharding = {"elementwise_optimizers": [f"{__name__}.Counting"]}
    equals_ddp(lambda: Task(Stack(depth=1), squared, make), vectors, both(sharding))


@pytest.mark.parametrize(
    "name",
    ["fused", "adagrad", "counting", "derived, foreach", "derived, fused", "adafactor", "muon"],
)
def test_every_kind_of_optimizer_equals_ddp(ranks, name):
    ranks(2, optimizer_equals_ddp, name)


class Overflowing(Task):
    """In one weight's gradient, on one rank, in the second step."""

    def training_step(self, batch, batch_idx):
        factor = torch.inf if (batch_idx, dist.get_rank()) == (1, 1) else 0.0
        return self.loss(self.net, batch) + self.net.head.bias[-1] * factor


def scaled_equals_ddp(fused):
    optimizer = partial(torch.optim.SGD, lr=0.05, fused=fused)

    def scaled(strategy):
        scaler = torch.amp.GradScaler(own_device().type, init_scale=64.0)
        plugin = pl.plugins.MixedPrecision("16-mixed", own_device().type, scaler)
        arguments = {"plugins": [plugin], "gradient_clip_val": None if fused else 0.1}
        module = train(
            lambda: Overflowing(Stack(), squared, optimizer), vectors, strategy, **arguments
        )
        assert scaler.get_scale() == 32
        return full_state_dict(module)

    expected = scaled("ddp")
    for sharding in both():
        with in_small_parts():
            torch.testing.assert_close(scaled(sharding), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scaler_skips_an_overflow_on_all_ranks(ranks, fused):
    ranks(2, scaled_equals_ddp, fused)
