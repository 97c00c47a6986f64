"""What a layer does differently once its quantised weights are packed and sharded."""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.engine.forwards import Checkpointed, Forward
from shardtrain.engine.quantised.part import Part
from shardtrain.engine.quantised.weights import PackedWeight, share_small_parts, weights_of
from shardtrain.tensor import subclasses
from shardtrain.tensor.activation import plain
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.sequence.split import Split
from shardtrain.tensor.sharded import Sharded


def attach(module: nn.Module, world: World) -> None:
    layers = [layer for layer in module.modules() if weights_of(layer)]
    weights = dict.fromkeys(weight for layer in layers for weight in weights_of(layer).values())
    share_small_parts(list(weights), world)
    for weight in weights:
        weight.note_bytes()
    for layer in layers:
        _Methods(layer).assemble()
        if any(weight.format.saves_dequantised for weight in weights_of(layer).values()):
            Checkpointed(layer, world.device, selective=False)
        _QuantisedForward(layer)


class _Methods:
    """Stands in the layer's methods that would meet the packed parameter.

    That stays among the parameters. The library's object is an attribute, which hides it.
    """

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        vars(layer).update(
            _apply=self.apply,
            register_parameter=self.register_parameter,
            _save_to_state_dict=self.save,
            _load_from_state_dict=self.load,
        )

    def assemble(self) -> None:
        for leaf, weight in weights_of(self._layer).items():
            vars(self._layer)[leaf] = weight.assemble(self._layer)

    def apply(self, *args: Any, **kwargs: Any) -> nn.Module:
        """A move to another device."""
        type(self._layer)._apply(self._layer, *args, **kwargs)
        self.assemble()
        return self._layer

    def register_parameter(self, name: str, parameter: Any) -> None:
        """Also for an assignment, which may put back what was there."""
        layer = self._layer
        if weight := weights_of(layer).get(name):
            if parameter is weight.parameter or _reads(parameter, weight):
                layer._parameters[name] = weight.parameter
                vars(layer)[name] = weight.assemble(layer)
                return
            del weights_of(layer)[name]
            vars(layer).pop(name, None)
        type(layer).register_parameter(layer, name, parameter)

    def save(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        layer, own = self._layer, OrderedDict[str, Any]()
        for weight in weights_of(layer).values():
            weight.refuse_other_bytes()
        type(layer)._save_to_state_dict(layer, own, prefix, keep_vars)
        own.update({prefix + leaf: vars(layer)[leaf] for leaf in weights_of(layer)})
        for key, value in own.items():
            destination[key] = subclasses.with_inner(value, self._as_window)

    def _as_window(self, tensor: Tensor) -> Tensor:
        for weight in weights_of(self._layer).values() if isinstance(tensor, Part) else ():
            start = tensor.storage_offset() * tensor.element_size()
            for name, field in weight.fields.items() if _reads(tensor, weight) else ():
                if field == (tensor.dtype, tensor.shape, start):
                    return weight.window(name)
        return tensor

    def load(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The library would load only some of the parts, or none."""
        layer, (missing, _, errors) = self._layer, rest[-3:]
        rest_of_state, own = dict(state), OrderedDict[str, Any]()
        type(layer)._save_to_state_dict(layer, own, prefix, keep_vars=True)
        tables = (layer._parameters, layer._buffers)
        beside = [key for key in own if not any(key[len(prefix) :] in table for table in tables)]
        for key in beside:
            rest_of_state.pop(key, None)
        for leaf, weight in weights_of(layer).items():
            if prefix + leaf not in state:
                missing += [key for key in beside if key not in state]
                continue
            try:
                _fill(weight, weight.format.parts_in(state, prefix, leaf))
            except (KeyError, ValueError) as error:
                why = f"{error} is missing" if isinstance(error, KeyError) else error
                errors.append(f"{prefix}{leaf} was not quantised as this model's is: {why}.")
            rest_of_state[prefix + leaf] = weight.parameter
        type(layer)._load_from_state_dict(layer, rest_of_state, prefix, *rest)
        self.assemble()


def _reads(tensor: object, weight: PackedWeight) -> bool:
    inner = subclasses.inner_tensors(tensor)
    return all(isinstance(own, Part) and own._packed is weight.parameter for own in inner)


@torch.no_grad()
def _fill(weight: PackedWeight, parts: dict[str, Tensor]) -> None:
    for name, field in weight.fields.items():
        if (found := (parts[name].dtype, tuple(parts[name].shape))) != field[:2]:
            raise ValueError(f"its {name} has the dtype and shape {found}, not {field[:2]}")
    for name in weight.fields:
        weight.window(name).copy_(parts[name])
    for name, own in weight.copies.items():
        weight.copies[name] = parts[name].to(own.device, copy=True)
    weight.note_bytes()


class _QuantisedForward(Forward):
    """Runs the library's code uncompiled, on this rank's positions where that is the same."""

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.module
        for weight in weights_of(layer).values():
            weight.refuse_other_bytes()
        formats = [weight.format for weight in weights_of(layer).values()]
        by_rows = len(args) == 1 and all(own.keeps_rows_apart(layer) for own in formats)
        with ExitStack() as stack:
            for own in formats if _torch.is_faking() else ():
                stack.enter_context(own.with_fixed_sizes(layer))
            if by_rows and not kwargs:
                return self._by_rows(args[0], [])
            return self._run(plain(args), plain(kwargs), [])

    def _by_rows(self, rows: Tensor, splits: list[Split]) -> Any:
        if isinstance(rows, SequenceShard) and (split := rows.state.split).dim < rows.ndim - 1:
            return SequenceShard.of(self._by_rows(rows.local(), [*splits, split]), split)
        return self._run((plain(rows),), {}, splits)

    def _run(self, args: Any, kwargs: Any, splits: list[Split]) -> Any:
        """On a copy of the bias, since bitsandbytes casts that in place."""
        table = self.module._parameters
        if (bias := table.get("bias")) is None:
            return self.inner(*args, **kwargs)
        own: Any = bias[...].clone()
        for split in splits:
            # A weight's gradient is averaged over context peers anyway, but not over tensor peers.
            if split.axis != "context" and isinstance(bias, Sharded):
                own = split.run("share", own)
        table["bias"] = own
        try:
            return self.inner(*args, **kwargs)
        finally:
            table["bias"] = bias
