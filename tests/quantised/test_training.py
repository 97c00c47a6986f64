"""Adapters over quantised weights of the real packages end where DDP's do."""

from functools import partial

import pytest
import torch

from tests.quantised.support import FORMATS, assert_equals_ddp, load, qlora, tokens
from tests.training import batches, quiet_trainer

pytestmark = pytest.mark.ranks("gloo", "gpu")


def from_any_folder(llama, stored, kind):
    plain = partial(qlora, llama, kind)
    variants = [
        (partial(plain, deferred=True), {"activation_checkpointing": True}),
        (partial(qlora, stored, deferred=True, recompute=True), {}),
    ]
    assert_equals_ddp(plain, variants)


@pytest.mark.parametrize("kind", FORMATS)
def test_qlora_equals_ddp_from_a_plain_or_a_quantised_folder(ranks, llama, kind, tmp_path):
    load(llama, kind).save_pretrained(tmp_path)
    ranks(2, from_any_folder, llama, tmp_path, kind)


def along(axis, llama, kind, **lora):
    make = partial(qlora, llama, kind, **lora)
    assert_equals_ddp(make, [(make, {})], mesh={axis: 2}, steps=2, accumulate_grad_batches=2)


@pytest.mark.parametrize(
    ("axis", "kind", "lora"),
    [
        ("context", "nf4", {"bias": "all"}),
        ("context", "torchao", {}),
        ("pipeline", "int8", {}),
        ("replicate", "nf4", {"use_dora": True}),  # which reads the weight outside its layer
    ],
)
def test_other_axes_equal_ddp(ranks, llama, axis, kind, lora):
    ranks(2, along, axis, llama, kind, **lora)


def quantisations(llama):
    """Calls on meta tensors, as while it is built, run no kernel that looks for a maximum."""
    with torch.autograd.profiler.profile() as profile:
        module = qlora(llama, "nf4", deferred=True)
        quiet_trainer(None, limit_train_batches=0).fit(module, batches(tokens, 1))
    calls = [event for event in profile.function_events if event.name.endswith("quantize_4bit")]
    computed = sum(any("max" in op.name for op in call.cpu_children) for call in calls)
    packed = [p for p in module.parameters() if p.dtype == torch.uint8]
    return computed, sum(len(p.shard.local) > 0 for p in packed), len(packed)


@pytest.mark.ranks("gloo")
def test_a_deferred_start_quantises_only_what_a_rank_holds_and_that_once(ranks, llama):
    for computed, held, total in ranks(2, quantisations, llama):
        assert 0 < computed == held < total == 14
