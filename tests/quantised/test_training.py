"""Adapters over quantised weights of the real packages end where DDP's do."""

from functools import partial

import pytest

from tests.quantised.support import FORMATS, assert_equals_ddp, load, qlora

pytestmark = pytest.mark.ranks("gloo", "gpu")


def from_any_folder(llama, stored, kind):
    plain = partial(qlora, llama, kind)
    variants = [
        (plain, {}),
        (partial(plain, deferred=True), {"activation_checkpointing": True}),
        (partial(qlora, stored, deferred=True, recompute=True), {}),
    ]
    assert_equals_ddp(plain, variants)


@pytest.mark.parametrize("kind", FORMATS)
def test_qlora_equals_ddp_from_a_plain_or_a_quantised_folder(ranks, llama, kind, tmp_path):
    load(llama, kind).save_pretrained(tmp_path)
    ranks(2, from_any_folder, llama, tmp_path, kind)
