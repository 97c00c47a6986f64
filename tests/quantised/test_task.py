"""`model.quantise`, and the recipe that uses it."""

import pytest
import torch

from shardtrain import deferred_init
from shardtrain.engine.state import stored_tensors
from shardtrain.errors import ConfigError
from shardtrain.init import materialize
from shardtrain.init.tensor import is_pending
from shardtrain.tasks.causal_lm import CausalLM
from tests.quantised.support import load, tokens

GPT2 = {"model_type": "gpt2", "vocab_size": 37, "n_embd": 16, "n_layer": 1, "n_head": 2}


@pytest.mark.parametrize("choice", ["nf4", "int8"])
def test_random_weights_are_quantised_as_transformers_does_on_loading(choice, tmp_path):
    torch.manual_seed(0)
    CausalLM(config=GPT2).net.save_pretrained(tmp_path)
    loaded = CausalLM(pretrained=str(tmp_path), quantise=choice)
    torch.manual_seed(0)
    with deferred_init():
        built = CausalLM(config=GPT2, quantise=choice)
    found, expected = stored_tensors(built), stored_tensors(loaded)
    assert found.keys() == expected.keys()
    trained = [name for name, p in built.named_parameters() if p.requires_grad]
    assert len(trained) == 2 * 4 and all("lora_" in name for name in trained)
    assert sum(is_pending(found[name]) for name in found if name.endswith(":codes")) == 4
    for name in found.keys() - trained:
        torch.testing.assert_close(materialize(found[name]), expected[name], rtol=0, atol=0)


def test_a_quantised_folder_needs_no_override_and_takes_none(llama, tmp_path):
    (base := load(llama, "nf4")).save_pretrained(tmp_path)
    model, ids = CausalLM(pretrained=str(tmp_path), lora={"r": 2}), tokens()
    torch.testing.assert_close(model(ids), base(ids).logits)
    with pytest.raises(ConfigError, match="quantised already"):
        CausalLM(pretrained=str(tmp_path), quantise="nf4")


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        (True, "Use nf4, fp4, int8"),
        ({"load_in_4bits": True}, "load_in_4bits: BitsAndBytesConfig has no such"),
        ({"bnb_4bit_quant_type": "nf4"}, "set load_in_4bit or load_in_8bit"),
    ],
)
def test_a_bad_choice_is_named(choice, words):
    with pytest.raises(ConfigError, match=words):
        CausalLM(config=GPT2, quantise=choice)
