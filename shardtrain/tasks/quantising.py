"""`model.quantise`: a transformers model's linear layers in a format of bitsandbytes."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardtrain.errors import ConfigError
from shardtrain.plan.model import is_conv1d
from shardtrain.tasks.extras import require

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
_KEY = "model.quantise"
_FOUR_BITS = {
    "load_in_4bit": True,
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}
_NAMED = {
    "nf4": {**_FOUR_BITS, "bnb_4bit_quant_type": "nf4"},
    "fp4": {**_FOUR_BITS, "bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}


def settings(choice: object, shape: Any) -> Any:
    """transformers' BitsAndBytesConfig, or None."""
    if choice is None:
        return None
    given = _NAMED.get(choice) if isinstance(choice, str) else choice
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"{_KEY}: is {choice!r}. Use {', '.join(_NAMED)}, or a mapping with the arguments of"
            " transformers' BitsAndBytesConfig."
        )
    if getattr(shape, "quantization_config", None):
        raise ConfigError(f"{_KEY}: model.pretrained is quantised already. Set it to null.")
    require("bitsandbytes", _KEY)
    kind = require("transformers", _KEY).BitsAndBytesConfig
    # It takes any keyword, so a misspelt one would leave the default in force.
    if unknown := sorted(given.keys() - inspect.signature(kind).parameters.keys()):
        raise ConfigError(f"{_KEY}.{unknown[0]}: BitsAndBytesConfig has no such argument.")
    try:
        config = kind(**given)
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{_KEY}: transformers refuses it: {error}") from None
    if not (config.load_in_4bit or config.load_in_8bit):
        raise ConfigError(f"{_KEY}: set load_in_4bit or load_in_8bit to true.")
    return config


def loading_arguments(config: Any, shape: Any) -> dict[str, object]:
    """transformers would put a quantised model on the first card, whole."""
    if config is not None:
        return {"device_map": "cpu", "quantization_config": config}
    return {"device_map": "cpu"} if getattr(shape, "quantization_config", None) else {}


def quantised(net: Any, config: Any) -> nn.Module:
    """For random weights: transformers quantises only what it loads."""
    from transformers.integrations import replace_with_bnb_linear
    from transformers.quantizers import AutoHfQuantizer

    quantiser, before = AutoHfQuantizer.from_config(config), dict(net.named_modules())
    kept = quantiser.get_modules_to_not_convert(net, config.llm_int8_skip_modules)
    replace_with_bnb_linear(net, kept, config)
    for name, layer in net.named_modules():
        if layer is not (old := before.pop(name)):
            values = old.weight.data.T if is_conv1d(old) else old.weight.data
            weight = type(layer.weight)(values, requires_grad=False, **vars(layer.weight))
            layer.weight, layer.bias = weight.to(torch.device("cpu")), old.bias
    net.is_quantized, net.config.quantization_config = True, config
    net.is_loaded_in_4bit, net.is_loaded_in_8bit = config.load_in_4bit, config.load_in_8bit
    return net
