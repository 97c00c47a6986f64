"""Any causal language model of transformers, from a config or pretrained, with optional LoRA."""

import difflib
from collections.abc import Mapping
from typing import Any, cast

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from shardtrain.dryrun.report import some
from shardtrain.errors import ConfigError
from shardtrain.tasks import quantising
from shardtrain.tasks.extras import require
from shardtrain.tasks.language_model import Batch, LanguageModel, next_token_loss

_IGNORED = -100


class CausalLM(LanguageModel):
    """`pretrained` is a Hugging Face name or a folder, and `config` changes its settings.

    Without `pretrained`, `config` names a `model_type` and the weights are random.
    `lora` takes the arguments of peft's LoraConfig. `quantise` freezes the linear layers in a
    format of bitsandbytes, under LoRA on all of them unless `lora` says otherwise.

    A batch may also be the model's own arguments, as transformers' collators make them.
    """

    def __init__(
        self,
        *,
        pretrained: str | None = None,
        config: dict[str, object] | None = None,
        lora: dict[str, object] | None = None,
        quantise: str | dict[str, object] | None = None,
        optimizer: str = "adamw",
        lr: float = 1e-4,
        weight_decay: float = 0.1,
        warmup_steps: int = 10,
        decay_steps: int | None = None,
        prompt: str | None = None,
    ) -> None:
        super().__init__(optimizer, lr, weight_decay, warmup_steps, decay_steps, prompt)
        self.save_hyperparameters(logger=False)
        shape = _config(pretrained, dict(config or {}))
        self.vocab_size = shape.vocab_size
        balances = getattr(shape, "output_router_logits", False)
        self._balancing = getattr(shape, "router_aux_loss_coef", 0.0) if balances else 0.0
        self.context = getattr(shape, "max_position_embeddings", None) or 1 << 30
        settings = quantising.settings(quantise, shape)
        self.net = _network(shape, pretrained, settings)
        if getattr(self.net, "is_quantized", False):
            lora = {**quantising.LORA, **(lora or {})}
        if lora:
            self.net = _with_lora(self.net, lora)
        self.train()  # transformers hands pretrained models over in evaluation mode

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(input_ids=tokens, use_cache=False).logits

    def loss(self, batch: Batch) -> Tensor:
        if isinstance(batch, Mapping):
            return cast(Tensor, self.net(**_with_labels(batch), use_cache=False).loss)
        if not (isinstance(batch, Tensor) and self.training and self._balancing):
            return super().loss(batch)
        output = self.net(input_ids=batch[:, :-1], use_cache=False)
        loss = next_token_loss(output.logits, batch[:, 1:])
        return loss if output.aux_loss is None else loss + self._balancing * output.aux_loss


def _with_labels(batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if "input_ids" not in batch:
        raise ConfigError(f"data: a batch has {some(list(batch))}, but no input_ids. Tokenize it.")
    if "labels" in batch:
        return batch
    labels, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is not None:  # nor is a token predicted from the padding to its left
        labels = labels.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), _IGNORED)
    return {**batch, "labels": labels}


def _config(pretrained: str | None, settings: dict[str, object]) -> Any:
    transformers = require("transformers", "model")
    model_type = settings.pop("model_type", None)
    if pretrained is None and model_type is None:
        raise ConfigError(
            "model: set model.pretrained, or model.config.model_type (such as llama)."
        )
    try:
        if pretrained is None:
            known = transformers.AutoConfig.for_model(model_type)
            shape = transformers.AutoConfig.for_model(model_type, **settings)
        else:
            known = transformers.AutoConfig.from_pretrained(pretrained)
            shape = transformers.AutoConfig.from_pretrained(pretrained, **settings)
    except Exception as error:  # configs validate themselves, with error classes of their own
        key = "model.config" if pretrained is None else "model.pretrained"
        raise ConfigError(f"{key}: transformers refuses it: {str(error)[:400]}") from None
    # transformers takes any keyword, so a misspelt one would leave the default in force.
    for name in settings:
        if not hasattr(known, name):
            near = difflib.get_close_matches(name, known.to_dict(), n=1, cutoff=0)
            raise ConfigError(
                f"model.config.{name}: {known.model_type} has no such setting. "
                f"Did you mean {near[0]}?"
            )
    return shape


def _network(shape: Any, pretrained: str | None, quantise: Any) -> nn.Module:
    transformers = require("transformers", "model")
    auto = transformers.AutoModelForCausalLM
    if type(shape) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError(
            f"model: {shape.model_type} is no causal language model. Wrap it in a LightningModule "
            "of your own, and set model._target_."
        )
    if pretrained is None:
        net = auto.from_config(shape, dtype=torch.float32)
        return net if quantise is None else quantising.quantised(net, quantise)
    transformers.utils.logging.disable_progress_bar()  # every rank would draw one
    try:
        net, report = auto.from_pretrained(
            pretrained,
            config=shape,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
            **quantising.loading_arguments(quantise, shape),
        )
    except OSError as error:
        raise ConfigError(f"model.pretrained: cannot load its weights: {error}") from None
    if unfilled := sorted([*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])]):
        raise ConfigError(
            f"model.pretrained: {pretrained} has no weights that fit {some(unfilled, 5)}."
            " Check model.config."
        )
    if unused := sorted(report["unexpected_keys"]):
        rank_zero_warn(f"model.pretrained: the model has no place for {some(unused, 5)}.")
    return net


def _with_lora(net: nn.Module, settings: dict[str, object]) -> nn.Module:
    peft = require("peft", "model.lora")
    try:
        return peft.get_peft_model(net, peft.LoraConfig(**settings))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"model.lora: peft refuses it: {error}") from None
