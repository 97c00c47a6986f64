import pytest
import torch
import transformers

from shardtrain.errors import ConfigError
from shardtrain.init import deferred_init, is_deferred, materialize
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.gpt import GPT

LLAMA = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = torch.randint(32, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    CausalLM(config=LLAMA).net.save_pretrained(folder)
    return str(folder)


def test_the_gpt_cannot_see_ahead():
    model, changed = GPT(width=16), TOKENS.clone()
    changed[:, 5:] += 1
    torch.testing.assert_close(model(changed)[:, :5], model(TOKENS)[:, :5])
    assert not torch.allclose(model(changed)[:, 5], model(TOKENS)[:, 5])


def test_the_learning_rate_warms_up_and_decays_to_a_tenth():
    setup = GPT(width=8, lr=1.0, warmup_steps=2, decay_steps=4).configure_optimizers()
    rates = []
    for _ in range(6):
        rates.append(setup["optimizer"].param_groups[0]["lr"])
        setup["optimizer"].step()
        setup["lr_scheduler"]["scheduler"].step()
    assert rates == pytest.approx([0.5, 1.0, 1.0, 0.55, 0.1, 0.1])


def test_a_pretrained_model_has_the_loss_that_transformers_gives(pretrained):
    reference = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    model = CausalLM(pretrained=pretrained)
    torch.testing.assert_close(model.loss(TOKENS), reference(TOKENS, labels=TOKENS).loss)
    assert all(module.training for module in model.modules())


def test_lora_trains_only_adapters_over_weights_that_are_read_late(pretrained):
    lora = {"r": 2, "target_modules": ["q_proj"]}
    with deferred_init():
        model = CausalLM(pretrained=pretrained, lora=lora)
    eager = dict(CausalLM(pretrained=pretrained, lora=lora).named_parameters())
    for name, parameter in model.named_parameters():
        assert is_deferred(parameter)
        assert parameter.requires_grad == ("lora_" in name)
        assert "lora_A" in name or torch.equal(materialize(parameter), eager[name])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"config": {"num_hidden_layers": 2}}, "no weights that fit model.layers.1"),
        ({"config": {"intermediate_size": 8}}, "no weights that fit model.layers.0.mlp"),
        ({"lora": {"rank": 2}}, "model.lora: .*rank"),
        ({"lora": {"target_modules": ["nowhere"]}}, "model.lora: .*nowhere"),
    ],
)
def test_settings_that_do_not_fit_the_pretrained_model_are_refused(pretrained, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        CausalLM(pretrained=pretrained, **settings)


def test_stored_weights_that_the_model_has_no_place_for_are_named(tmp_path):
    CausalLM(config={**LLAMA, "num_hidden_layers": 2}).net.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no place for model.layers.1"):
        CausalLM(pretrained=str(tmp_path), config={"num_hidden_layers": 1})


def test_dict_batches_count_the_tokens_that_each_sample_would_alone():
    model, mask = CausalLM(config=LLAMA), torch.ones_like(TOKENS)
    mask[0, :3] = mask[1, -2:] = 0
    expected = (5 * model.loss(TOKENS[:1, 3:]) + 6 * model.loss(TOKENS[1:, :-2])) / 11
    batch = transformers.BatchEncoding({"input_ids": TOKENS, "attention_mask": mask})
    torch.testing.assert_close(model.loss(batch), expected)
    labels = TOKENS.index_fill(0, torch.tensor(1), -100)
    found = model.loss({"input_ids": TOKENS, "labels": labels})
    torch.testing.assert_close(found, model.loss(TOKENS[:1]))
    with pytest.raises(ConfigError, match="has text, but no input_ids"):
        model.loss({"text": TOKENS})
    with pytest.raises(ConfigError, match="causal_lm also takes a dict"):
        GPT(width=8).loss(batch)


def test_the_routers_loss_is_added_in_training_as_transformers_adds_it():
    config = LLAMA | {
        "model_type": "mixtral",
        "num_key_value_heads": 2,
        "router_aux_loss_coef": 2.0,
    }
    model = CausalLM(config=config | {"output_router_logits": True})
    balancing = 2 * model.net(TOKENS[:, :-1]).aux_loss
    torch.testing.assert_close(model.loss(TOKENS) - balancing, model.eval().loss(TOKENS))
