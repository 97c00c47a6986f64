"""Checkpoints and state dicts hold quantised weights as their libraries store them."""

from functools import partial

import peft
import pytest
import torch
from torch.utils.data import DataLoader

from shardtrain import ShardedStrategy, ShardingError, export, full_state_dict
from tests.quantised.support import assert_same, load, qlora, tokens, write_llama
from tests.training import batches, quiet_trainer

pytestmark = pytest.mark.ranks("gloo", "gpu")
PLACED = {
    "rules": {
        "unequal": {"match": "*.mlp", "spec": "chunk", "shares": [1, 2]},
        "on_one": {"match": "*.q_proj", "spec": "whole"},
        "copied": {"match": "*.v_proj", "spec": "replicate"},
    }
}


def fit(make_module, strategy, epochs, ckpt_path=None, save_to=None):
    """Every rank has the same batches, so that their number does not matter."""
    torch.manual_seed(0)
    module, trainer = make_module(), quiet_trainer(strategy, max_epochs=epochs)
    data = DataLoader(list(batches(tokens, 1, data_rank=0)), None)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    if save_to:
        trainer.save_checkpoint(save_to)
    return module


def save_and_resume(llama, other, kind, folder):
    """Over other weights, so that every part must come from the checkpoint."""
    own, others = (partial(qlora, one, kind) for one in (llama, other))
    expected = full_state_dict(fit(own, None, 2))
    first = fit(own, None, 1, save_to=folder / "first.ckpt")
    pipeline = {"mesh": {"pipeline": 2}} if kind == "nf4" else None
    fit(partial(others, deferred=True), PLACED, 1, folder / "first.ckpt", folder / "placed.ckpt")
    resumed = fit(others, pipeline, 2, folder / "placed.ckpt")
    assert_same(full_state_dict(resumed), expected)
    first.net.save_pretrained(folder / "saved")
    return full_state_dict(first)


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
def test_a_checkpoint_resumes_in_other_layouts_and_exports(ranks, llama, kind, tmp_path):
    other = write_llama(tmp_path / "other", seed=1)
    state = ranks(2, save_and_resume, llama, other, kind, tmp_path)[0]
    export(tmp_path / "placed.ckpt", tmp_path / "whole.ckpt")
    assert_same(torch.load(tmp_path / "whole.ckpt")["state_dict"], state, atol=0)
    export(tmp_path / "placed.ckpt", tmp_path / "exported")
    for folder in ("saved", "exported"):
        net = peft.PeftModel.from_pretrained(load(llama, kind), tmp_path / folder)
        assert_same(net.state_dict(prefix="net."), state, atol=0)


def adapters_only(llama, other, path):
    own = partial(qlora, llama, "nf4")
    first = fit(own, ShardedStrategy(save_trainable_only=True), 1, save_to=path)
    state = full_state_dict(first)
    assert_same(full_state_dict(fit(own, PLACED, 1, path)), state, atol=0)
    with pytest.raises(ShardingError, match=r"other frozen ones.*q_proj\.base_layer\.weight"):
        fit(partial(qlora, other, "nf4"), None, 1, path)
    with pytest.raises(RuntimeError, match=r"q_proj\.base_layer\.weight .* not stored as nf4"):
        first.load_state_dict(qlora(llama, "fp4").state_dict())


def test_a_checkpoint_of_adapters_leaves_out_the_scales_too_and_knows_its_base(
    ranks, llama, tmp_path
):
    other = write_llama(tmp_path / "other", seed=1)
    ranks(2, adapters_only, llama, other, tmp_path / "adapters.ckpt")
    with pytest.warns(UserWarning, match="lacks the"):
        export(tmp_path / "adapters.ckpt", tmp_path / "plain.ckpt")
    names = list(torch.load(tmp_path / "plain.ckpt")["state_dict"])
    assert names and all("lora_" in name for name in names)
