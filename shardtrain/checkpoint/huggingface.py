"""What a checkpoint notes about transformers models, so that export needs no model code."""

import json
import sys
from typing import Any

from torch import nn

from shardtrain.checkpoint.format import State

FILES = ("config.json", "generation_config.json", "adapter_config.json")


def describe(module: nn.Module) -> dict[str, State]:
    """For each outermost model by its name: its config files, and each weight's name in a folder.

    Of a model under peft, that is the adapter.
    """
    # A library that was never imported made none of these modules.
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    adapted = getattr(sys.modules.get("peft"), "PeftModel", ())
    found: dict[str, State] = {}
    for name, inner in module.named_modules():
        if not any(name.startswith(f"{outer}.") or not outer for outer in found):
            try:
                if isinstance(inner, adapted):
                    found[name] = _adapter(inner)
                elif isinstance(inner, pretrained):
                    found[name] = _model(inner)
            except Exception as error:  # which must not cost the checkpoint
                found[name] = {"error": f"{type(error).__name__}: {error}"}
    return found


def _model(model: Any) -> State:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    files = {"config.json": json.dumps(config, indent=2)}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    state = model.state_dict(keep_vars=True)
    # from_pretrained ties these again, and wants to find only what they are tied to.
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    tied = {name for name, source in ties.items() if state.get(name) is state.get(source)}
    names = {name: name for name in state if name not in tied}
    return {"files": files, "weights": "model.safetensors", "names": names}


def _adapter(model: Any) -> State:
    adapter = model.active_adapters[0]
    if model.peft_config[adapter].is_prompt_learning:
        return {"error": "peft computes a prompt adapter's weights by running the model"}
    state = model.state_dict(keep_vars=True)
    # peft picks and renames the entries, whatever their values are.
    names = sys.modules["peft"].get_peft_model_state_dict(
        model, {name: name for name in state}, adapter, save_embedding_layers=False
    )
    config = json.dumps(model.peft_config[adapter].to_dict(), indent=2, default=sorted)
    files = {"adapter_config.json": config}
    return {"files": files, "weights": "adapter_model.safetensors", "names": names}
