import sys
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from shardtrain.errors import ShardingError
from shardtrain.init import deferred_init, is_deferred, materialize, reader

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is mapped")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def llama(**changes):
    config = transformers.LlamaConfig(**{**SIZES, **HEADS, "tie_word_embeddings": True, **changes})
    return transformers.LlamaForCausalLM(config)


def deferred(build, *args, **kwargs):
    with deferred_init():
        return build(*args, **kwargs)


def assert_same_tensors(ours, theirs):
    ours, theirs = ({**m.state_dict(), **dict(m.named_buffers())} for m in (ours, theirs))
    assert list(ours) == list(theirs)
    for name, value in theirs.items():
        assert ours[name].dtype == value.dtype
        assert torch.equal(materialize(ours[name]), value), name


@pytest.fixture
def saved(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    return model


@on_linux
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_defers_every_weight(saved, tmp_path, dtype):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = deferred(load, tmp_path, dtype=dtype)
    assert all(map(is_deferred, model.parameters()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_tensors(model, load(tmp_path, dtype=dtype))


def test_from_pretrained_initialises_a_new_head(saved, tmp_path):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    torch.manual_seed(0)
    model = deferred(load, tmp_path)
    torch.manual_seed(0)
    assert_same_tensors(model, load(tmp_path))


@on_linux
def test_from_pretrained_defers_the_fusing_of_experts(tmp_path):
    config = transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=3)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = deferred(load, tmp_path)
    assert all(map(is_deferred, model.parameters()))
    assert_same_tensors(model, load(tmp_path))


@on_linux
@pytest.mark.parametrize("how", ["inside", "after", "assign"])
def test_a_part_of_a_stored_weight_is_read_from_the_file_when_it_is_asked_for(tmp_path, how):
    file = tmp_path / "weights.safetensors"
    save_file({"weight": torch.zeros(64, 64)}, file)
    with deferred_init():
        layer = nn.Linear(64, 64, bias=False)
        if how in ("inside", "assign"):
            layer.load_state_dict(load_file(file), assign=how == "assign")
    if how == "after":
        layer.load_state_dict(load_file(file))
    read = reader(layer.half().double().weight)
    with file.open("r+b") as opened:  # a copy made before now would still hold zeros
        opened.seek(-4, 2)
        opened.write(torch.tensor([0.1]).numpy().tobytes())
    assert read((63, slice(62, 64))).tolist() == [0, torch.tensor(0.1).half().item()]


@on_linux
def test_changing_a_mapped_tensor_after_loading_it_is_an_error(tmp_path):
    save_file({"weight": torch.ones(64, 64)}, file := tmp_path / "weights.safetensors")
    layer, state = deferred(nn.Linear, 64, 64, bias=False), load_file(file)
    layer.load_state_dict(state)
    state["weight"].zero_()
    with pytest.raises(ShardingError, match="changed in place"):
        materialize(layer.weight)


def test_weights_survive_later_wrapping_and_writes(saved, tmp_path):
    wrapped = []
    for each in (deferred(transformers.AutoModelForCausalLM.from_pretrained, tmp_path), saved):
        torch.manual_seed(0)
        each.lm_head.weight.data[3] = 0
        wrapped.append(peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj"])))
    assert_same_tensors(*wrapped)


@on_linux
@pytest.mark.slow
def test_a_hugging_face_name_loads():
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2")
    model = deferred(load)
    assert all(map(is_deferred, model.parameters()))
    assert_same_tensors(model, load())


def test_missing_extra_and_misshapen_keys_are_named(tmp_path):
    stored = {"0.weight": torch.ones(2, 2), "0.bias": torch.ones(3), "9.bias": torch.ones(2)}
    save_file(stored, file := tmp_path / "weights.safetensors")
    named = r'(?s)Missing.*"1.weight".*Unexpected.*"9.bias".*size mismatch for 0.bias'
    with deferred_init(), pytest.raises(RuntimeError, match=named):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
        model.load_state_dict(load_file(file))
