import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from shardtrain.errors import ShardingError
from shardtrain.runtime.deferred import deferred_init, is_deferred, materialize, reader
from shardtrain.runtime.pretrained import load_pretrained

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
@pytest.mark.parametrize("how", ["inside", "after", "assign", "load_pretrained"])
def test_a_part_of_a_stored_weight_is_read_from_the_file_when_it_is_asked_for(tmp_path, how):
    file = tmp_path / "weights.safetensors"
    save_file({"weight": torch.zeros(64, 64)}, file)
    with deferred_init():
        layer = nn.Linear(64, 64, bias=False)
        if how in ("inside", "assign"):
            layer.load_state_dict(load_file(file), assign=how == "assign")
    if how == "after":
        layer.load_state_dict(load_file(file))
    if how == "load_pretrained":
        load_pretrained(layer, file)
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


def test_an_indexed_folder_loads_with_its_tied_weight_stored_once(saved, tmp_path):
    for model in (deferred(llama), llama()):
        load_pretrained(model, tmp_path)
        assert_same_tensors(model, saved)


def test_keys_may_have_a_prefix_more_or_less(saved, tmp_path):
    wrapped = nn.ModuleDict({"net": deferred(llama)})
    load_pretrained(wrapped, tmp_path)
    assert_same_tensors(wrapped.net, saved)
    base = deferred(llama).model
    load_pretrained(base, tmp_path)
    assert_same_tensors(base, saved.model)


def test_weights_survive_later_wrapping_and_writes(saved, tmp_path):
    load_pretrained(model := deferred(llama), tmp_path)
    wrapped = []
    for each in (model, saved):
        torch.manual_seed(0)
        each.lm_head.weight.data[3] = 0
        wrapped.append(peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj"])))
    assert_same_tensors(*wrapped)


def test_a_hugging_face_name_loads():
    name = "distilbert/distilgpt2"  # its file also holds buffers that the model no longer has
    expected = transformers.AutoModelForCausalLM.from_pretrained(name)
    load_pretrained(model := deferred(transformers.GPT2LMHeadModel, expected.config), name)
    assert_same_tensors(model, expected)


def test_missing_extra_and_misshapen_keys_are_named_and_nothing_is_loaded(tmp_path):
    stored = {"0.weight": torch.ones(2, 2), "0.bias": torch.ones(3), "9.bias": torch.ones(2)}
    save_file(stored, file := tmp_path / "weights.safetensors")
    model = deferred(lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False)))
    before = [materialize(parameter) for parameter in model.parameters()]
    with pytest.raises(ShardingError) as error:
        load_pretrained(model, file)
    assert str(error.value).splitlines()[1:4] == [
        "  Missing from the files: 1.weight",
        "  Not in the model: 9.bias",
        "  Of another shape: 0.bias is (2,), stored (3,)",
    ]
    assert torch.equal(materialize(model[0].weight), before[0])

    load_pretrained(model, file, ignore=["*.bias", "1.*"])
    expected = [stored["0.weight"], *before[1:]]
    assert all(map(torch.equal, map(materialize, model.parameters()), expected))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard, index: shard.unlink(), "00001-of.* cannot be read"),
        (lambda shard, index: shard.write_bytes(shard.read_bytes()[:-9]), "00001-of.* cannot be"),
        (lambda shard, index: index.unlink(), "no index"),
        (lambda shard, index: index.write_text(json.dumps([1])), "no safetensors index"),
    ],
    ids=["missing shard", "truncated shard", "no index", "wrong index"],
)
def test_a_damaged_folder_is_named(saved, tmp_path, damage, message):
    damage(min(tmp_path.glob("*.safetensors")), tmp_path / "model.safetensors.index.json")
    with pytest.raises(ShardingError, match=message):
        load_pretrained(saved, tmp_path)


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path):
    for source in (tmp_path / "absent", "weights/absent.safetensors", "./absent"):
        with pytest.raises(ShardingError, match="does not exist"):
            load_pretrained(nn.Linear(2, 2), source)
