import copy
import gc
import io
import subprocess
import sys
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

from shardtrain.errors import ShardingError
from shardtrain.init import deferred_init, draws, is_deferred, materialize


def llama(**sizes):
    small = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(**{**small, "num_attention_heads": 2, **sizes})
    return transformers.LlamaForCausalLM(config)


def gpt2():
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def lora(**options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    return peft.get_peft_model(llama(), config)


def holding(*tensors):
    return nn.ParameterList(nn.Parameter(tensor) for tensor in tensors)


def data_writes():
    layer = nn.Linear(6, 6)
    layer.weight.data.mul_(2)
    layer.weight.data[1, 2:] = 7
    layer.weight.data.t()[0].normal_()
    layer.weight.data[layer.weight.data > 0.5] = -1
    layer.bias.data = layer.weight.data.sum(0) + torch.tensor([1.0] * 6)
    return layer


def source_changes_after_it_is_read():
    source, array = torch.randn(4), np.ones(4, dtype=np.float32)
    first, second = source * 2, torch.empty(4).copy_(torch.from_numpy(array))
    source.uniform_()
    array[:] = 5
    return holding(first, second, source + first, torch.empty(4).copy_(torch.from_numpy(array)))


def values_steer_the_constructor():
    rates = [rate.item() for rate in torch.linspace(0, 0.5, 3)]
    width = int(torch.randint(2, 9, (1,))) + len(torch.arange(5).nonzero())
    return holding(torch.full((width,), rates[1]), torch.tensor(torch.rand(3).tolist()))


def initialisers():
    layers = holding(*(torch.empty(5, 7) for _ in range(6)))
    nn.init.trunc_normal_(layers[0])
    nn.init.trunc_normal_(layers[1], a=0.1, b=0.2)
    nn.init.orthogonal_(layers[2])
    nn.init.sparse_(layers[3], 0.5)
    nn.init.eye_(layers[4])
    nn.init.trunc_normal_(nn.init.ones_(layers[5])[1:3])
    return layers


def writes_through_numpy():
    layer = nn.Linear(3, 3)
    before = layer.weight.detach() + 1
    layer.weight.data.numpy()[0] = 9
    layer.weight.data.mul_(2)
    return nn.ModuleList([layer, holding(before, layer.weight.detach() * 3)])


def own_generator_and_seed():
    generator = torch.Generator().manual_seed(5)
    first = torch.randn(20, generator=generator), torch.empty(20).normal_(generator=generator)
    torch.manual_seed(11)
    return holding(*first, torch.randn(20), torch.bernoulli(torch.rand(20)))


def shapes_change_in_place():
    out = torch.empty(1)
    torch.cat([torch.randn(2, 3), torch.ones(1, 3)], out=out.resize_(0))
    grown = torch.empty(1).set_(torch.randn(3, 2))
    return holding(torch.randn(2, 3).t_(), torch.randn(3).unsqueeze_(0), out, grown)


def other_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return holding(torch.randn(3), torch.arange(3) / 7)
    finally:
        torch.set_default_dtype(torch.float32)


def forward_in_the_constructor():
    stem = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
    return stem.append(nn.Linear(stem(torch.randn(2, 1, 5, 5)).shape[1], 2))


def real_parameter_given_new_data():
    layers = holding(torch.tensor([1.0, 2.0]), torch.ones(()))
    layers[0].data = torch.randn(2)
    return layers


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Conv1d(2, 3, 2))


BUILDS = {
    "transformer": lambda: nn.Transformer(8, 2, 2, 2, 16, batch_first=True),
    "lstm": lambda: nn.LSTM(3, 4, 2),
    "embedding": lambda: nn.Embedding(5, 3, padding_idx=2),
    "legacy_constructor": lambda: holding(torch.Tensor(3, 4).uniform_()),
    "skip_init": lambda: nn.utils.skip_init(nn.Linear, 3, 3).apply(nn.Linear.reset_parameters),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)),
    "tied_llama": lambda: llama(tie_word_embeddings=True),
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    **{
        build.__name__: build
        for build in (
            *(gpt2, data_writes, source_changes_after_it_is_read, values_steer_the_constructor),
            *(initialisers, writes_through_numpy, own_generator_and_seed, shapes_change_in_place),
            *(other_default_dtype, forward_in_the_constructor, real_parameter_given_new_data),
            old_weight_norm,
        )
    },
}


def both_ways(build):
    torch.manual_seed(0)
    eager = build()
    torch.manual_seed(0)
    with deferred_init():
        return build(), eager


def assert_same_model(deferred, eager):
    for listing in (nn.Module.named_parameters, nn.Module.named_buffers):
        ours, theirs = dict(listing(deferred)), dict(listing(eager))
        assert list(ours) == list(theirs)
        for name in reversed(ours):  # no tensor needs an earlier one to have been made
            assert isinstance(ours[name], nn.Parameter) == isinstance(theirs[name], nn.Parameter)
            assert ours[name].requires_grad == theirs[name].requires_grad
            assert (ours[name].shape, ours[name].dtype) == (theirs[name].shape, theirs[name].dtype)
            assert torch.equal(materialize(ours[name]), theirs[name]), name


@pytest.fixture
def large(monkeypatch):
    """Treat every model as too large to equal an ordinary build."""
    monkeypatch.setattr(draws, "EXACT_NUMBERS", 0)


@pytest.mark.parametrize("name", BUILDS)
def test_a_small_model_equals_an_ordinary_build(name):
    deferred, eager = both_ways(BUILDS[name])
    assert any(is_deferred(parameter) for parameter in deferred.parameters()) or "real" in name
    assert_same_model(deferred, eager)


def test_the_generator_ends_where_an_ordinary_build_leaves_it():
    torch.manual_seed(0)
    gpt2()
    expected = torch.get_rng_state()
    torch.manual_seed(0)
    with deferred_init():
        model = gpt2()
    materialize(model.lm_head.weight)
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.half().double().cpu(),
        lambda model: model.requires_grad_(False),
        lambda model: model.apply(lambda m: isinstance(m, nn.Linear) and m.reset_parameters()),
        lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])),
        lambda model: (model.resize_token_embeddings(60, mean_resizing=False), model)[1],
        lambda model: (model.load_state_dict(llama(tie_word_embeddings=True).state_dict()), model)[
            1
        ],
        copy.deepcopy,
    ],
    ids=["cast", "casts", "freeze", "reset", "lora", "resize", "load", "deepcopy"],
)
def test_changes_after_the_block_are_honoured(change):
    changed = []
    for model in both_ways(lambda: llama(tie_word_embeddings=True)):
        torch.manual_seed(1)
        changed.append(change(model))
    assert sum(map(is_deferred, changed[0].parameters())) >= 18
    assert_same_model(*changed)


def test_a_large_model_depends_only_on_the_seed(large):
    def weights(seed):
        torch.manual_seed(seed)
        with deferred_init():
            first = nn.Linear(64, 64)
        with deferred_init():
            second = nn.Linear(64, 64)
        torch.rand(seed + 1)
        return materialize(first.weight), materialize(second.weight)

    (first, second), (again, _), (other, _) = weights(0), weights(0), weights(1)
    assert torch.equal(first, again)
    for different in (second, other):
        assert torch.corrcoef(torch.stack([first.flatten(), different.flatten()]))[0, 1].abs() < 0.1


def test_a_large_model_keeps_its_own_initialisation(large):
    deferred, eager = both_ways(lambda: nn.Transformer(64, 2, 2, 1, 64, batch_first=True))
    for ours, theirs in zip(deferred.parameters(), eager.parameters(), strict=True):
        assert materialize(ours).std() == pytest.approx(theirs.std().item(), rel=0.25)
    first, second = (materialize(layer.linear1.bias) for layer in deferred.encoder.layers)
    assert torch.equal(first, second)  # copies of one layer, whose biases are not drawn again


def test_a_model_far_larger_than_memory_is_recorded():
    with deferred_init():
        model = llama(hidden_size=2**18, intermediate_size=2**20, num_attention_heads=2**11)
        nn.init.trunc_normal_(model.model.layers[0].mlp.up_proj.weight, std=0.02)
    model.to(torch.bfloat16)
    assert sum(parameter.numel() for parameter in model.parameters()) > 2e12
    assert torch.equal(materialize(model.model.norm.weight), torch.ones(2**18).bfloat16())


def test_trunc_normal_is_recorded_after_the_block_too():
    with deferred_init():
        layer = nn.Linear(2**20, 2**20)
    with deferred_init():
        nn.Linear(2, 2)
    gc.collect()  # the second block's end must not end the first one's recording
    assert is_deferred(nn.init.trunc_normal_(layer.weight))
    assert nn.init.trunc_normal_(torch.empty(99), a=0.1, b=0.2).max() <= 0.2


def test_torch_is_as_it_was_once_no_deferred_tensor_is_left():
    script = """if True:
        import gc, torch, shardtrain
        before = dict(vars(torch.nn.init))
        with shardtrain.deferred_init():
            torch.nn.init.trunc_normal_(torch.nn.Linear(2, 2).weight)
        gc.collect()
        assert vars(torch.nn.init) == before
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tensors_other_than_weights_just_work_after_the_block():
    with deferred_init():
        table = torch.arange(6.0).view(2, 3)
        row = table[1]
    weight = nn.Parameter(torch.ones(3))
    row.mul_(2)
    (table * weight).sum().backward()
    assert weight.grad.tolist() == [6, 9, 12]


def test_a_saved_state_dict_holds_plain_values():
    deferred, eager = both_ways(lambda: nn.Linear(3, 3))
    torch.save(deferred.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded["weight"], eager.weight)


def test_training_a_model_that_was_never_filled_in_is_an_error():
    with deferred_init():
        layer = nn.Linear(3, 3)
    with pytest.raises(ShardingError, match="never filled in"):
        layer(torch.ones(2, 3)).sum().backward()


def test_a_real_tensor_refuses_deferred_data_after_the_block():
    with deferred_init():
        layer = nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.ones(3).data = layer.bias


def test_a_mistake_in_the_constructor_surfaces_and_ends_the_block():
    with pytest.raises(RuntimeError, match="must match"), deferred_init():
        torch.ones(3) + torch.ones(4)
    assert not is_deferred(torch.ones(3))
