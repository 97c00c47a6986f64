"""Tensors that wrap others and say how, by `__tensor_flatten__`, as all of torchao's do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.formats.base import AsClass, Format, Parts


@dataclass(frozen=True)
class Wrapper(Format):
    """`inner` has None for each plain tensor inside, and a format for each further wrapper."""

    kind: Any
    inner: dict[str, "Wrapper | None"]
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]
    quantises_inputs: bool

    saves_dequantised = True

    @classmethod
    def read(
        cls, layer: nn.Module | None, weight: Any, device: torch.device | None
    ) -> tuple["Wrapper", Parts]:
        names, context = weight.__tensor_flatten__()
        inner: dict[str, Wrapper | None] = dict.fromkeys(names)
        parts: Parts = {}
        for name in names:
            if _torch.is_made_of_tensors(tensor := getattr(weight, name)):
                inner[name], deeper = cls.read(layer, tensor, device)
                parts |= {f"{name}.{key}": part for key, part in deeper.items()}
            else:
                parts[name] = tensor
        inputs = any(getattr(weight, name, None) for name in _OF_INPUTS)
        return cls(type(weight), inner, context, weight.shape, weight.stride(), inputs), parts

    def assemble(self, layer: nn.Module, parts: Parts, as_class: AsClass) -> Tensor:
        tensors = {
            name: parts[name] if own is None else own.assemble(layer, _under(name, parts), as_class)
            for name, own in self.inner.items()
        }
        weight = self.kind.__tensor_unflatten__(tensors, self.context, self.shape, self.stride)
        weight._is_param = True
        return weight

    def parts_in(self, state: Mapping[str, Any], prefix: str, leaf: str) -> Parts:
        if type(given := state[prefix + leaf]) is not self.kind:
            raise ValueError(f"it is a {type(given).__name__}, not a {self.kind.__name__}")
        other, parts = self.read(None, given, None)
        # By their text, since a library's settings need not be comparable.
        if repr(other) != repr(self):
            raise ValueError(f"its settings are {other.context}, not {self.context}")
        return parts

    def keeps_rows_apart(self, layer: nn.Module) -> bool:
        """Inputs may be quantised with one scale for all rows."""
        return type(layer).forward is nn.Linear.forward and not self.quantises_inputs


_OF_INPUTS = ("act_quant_kwargs", "activation_quantization", "input_quant_func")


def _under(name: str, parts: Parts) -> Parts:
    prefix = f"{name}."
    return {key.removeprefix(prefix): part for key, part in parts.items() if key.startswith(prefix)}
