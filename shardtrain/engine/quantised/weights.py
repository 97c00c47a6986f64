"""Packs quantised weights, and gives their layers the library's objects back once sharded."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardtrain import _torch, formats
from shardtrain.comm.world import World
from shardtrain.engine.quantised.part import Part
from shardtrain.engine.quantised.windows import own_bytes, window
from shardtrain.errors import ShardingError
from shardtrain.formats.base import Field, Format, Parts, fields_of, packed
from shardtrain.init.tensor import DeferredTensor, is_pending, materialize
from shardtrain.plan.layout import Layout
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.sharded import Sharded


@dataclass(eq=False)
class PackedWeight:
    """Owns the meaning of one parameter's bytes. `copies` equal those parts of them."""

    parameter: Any  # a `Sharded`, once placed
    format: Format
    fields: dict[str, Field]
    marks: dict[str, object]  # flags that libraries had set on the weight
    copies: Parts = field(default_factory=dict)  # of the format's `on_every_rank`
    _noted: tuple[object, Tensor] | None = None  # the last write that is known, and a checksum

    def note_bytes(self) -> None:
        """After it has been placed or loaded."""
        self._noted = self._last_write(), self._checksum()

    def refuse_other_bytes(self) -> None:
        """Code that averages or casts all parameters would take scales for numbers like any."""
        if self._noted is None or self._noted[0] == self._last_write() or _torch.is_faking():
            return
        shard = self.parameter.shard
        if shard.local.dtype != torch.uint8 or not self._checksum().equal(self._noted[1]):
            raise ShardingError(
                f"{shard.name} is quantised, and has been changed as if it were a plain parameter,"
                " which ruins its scales. Leave frozen parameters out of that code. For an"
                " average of the weights, use ShardedEMA."
            )
        self._noted = self._last_write(), self._noted[1]

    def _last_write(self) -> object:
        return weakref.ref(self.parameter.shard), self.parameter.shard.version

    def _checksum(self) -> Tensor:
        shard = self.parameter.shard
        return cast(Tensor, shard.world.each(_sum_of_words, shard.local)).cpu()

    def assemble(self, layer: nn.Module) -> Tensor:
        parts: Parts = {name: Part.of(self.parameter, own) for name, own in self.fields.items()}
        parts |= {name: own.to(self.parameter.device) for name, own in self.copies.items()}
        weight = self.format.assemble(layer, parts, lambda kind, p: cast(Part, p).as_class(kind))
        vars(weight).update(self.marks)
        return weight

    def window(self, part: str) -> Sharded:
        name = f"{self.parameter.shard.parameter_name}:{part}"
        return window(self.parameter, self.fields[part], name)


def _sum_of_words(at: MeshCoord, local: Tensor) -> Tensor:
    return (local.view(torch.int64) if len(local) else local).sum()


def weights_of(layer: nn.Module) -> dict[str, PackedWeight]:
    return cast(dict[str, PackedWeight], vars(layer).get(formats.LAYER_ATTRIBUTE, {}))


def pack(places: Sequence[tuple[nn.Module, str]], device: torch.device) -> None:
    """Turn the object itself into a plain parameter, so that an older optimizer lets go of it."""
    layer, leaf = places[0]
    if earlier := weights_of(layer).get(leaf):
        earlier.refuse_other_bytes()
        return
    weight: Any = layer._parameters[leaf]
    waits = isinstance(weight, DeferredTensor) or weight.is_meta
    format, parts = formats.take_apart(layer, weight, None if waits else device)
    for part in filter(is_pending, parts.values()):
        part.place.storage.is_weight = True
    marks = {n: v for n, v in vars(weight).items() if n.startswith("_is_hf_")}
    with _torch.without_modes(), torch.no_grad():
        new = nn.Parameter(packed(parts), requires_grad=False)
    _torch.swap_contents(weight, new)
    weight.__class__, weight.__dict__ = type(new), dict(vars(new))
    own = PackedWeight(weight, format, fields_of(parts), marks)
    for layer, leaf in places:
        vars(layer).setdefault(formats.LAYER_ATTRIBUTE, {})[leaf] = own
        with _torch.without_modes():  # the layer too must let go of the parts
            format.assemble(layer, {n: _on_meta(p) for n, p in parts.items()}, _torch.make_subclass)


def _on_meta(part: Tensor) -> Tensor:
    return torch.empty(part.shape, dtype=part.dtype, device="meta")


def is_deferred(layer: nn.Module, weight: Tensor) -> bool:
    if isinstance(weight, DeferredTensor):
        return True
    parts = formats.take_apart(layer, weight, torch.device("meta"))[1]
    return any(map(is_pending, parts.values()))


def share_small_parts(weights: Sequence[PackedWeight], world: World) -> None:
    """In one collective, after all are placed, so that ranks need not quantise in turns."""
    wanted = [
        (weight, name)
        for weight in weights
        for name in weight.format.on_every_rank
        if name in weight.fields and name not in weight.copies
    ]
    if not wanted:
        return
    pieces = [
        world.each(_contribution, w.parameter.shard.layout, w.parameter.shard.local, w.fields[name])
        for w, name in wanted
    ]
    own = torch.cat([piece.to(world.device) for piece in pieces])
    total = world.all_reduce(own, "world", "sharing tables of quantised weights").wait()
    for (weight, name), piece in zip(wanted, total.split(list(map(len, pieces))), strict=True):
        dtype, shape, _ = weight.fields[name]
        weight.copies[name] = piece.clone().view(dtype).view(shape)


def _contribution(at: MeshCoord, layout: Layout, local: Tensor, field: Field) -> Tensor:
    whole = local.new_zeros(field.stop - field.start)
    if layout.is_first_copy(at):
        here, there = own_bytes(at, layout, field)
        whole[there] = local[here]
    return whole


def _slots(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for prefix, layer in module.named_modules(remove_duplicate=False):
        for leaf, parameter in layer._parameters.items():
            if parameter is not None:
                yield f"{prefix}.{leaf}".lstrip("."), layer, leaf, parameter


def with_parts(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, with each quantised one's parts in its place, sharded or not."""
    found: dict[str, Tensor] = {}
    for name, layer, leaf, parameter in _slots(module):
        if weight := weights_of(layer).get(leaf):
            found |= {f"{name}:{part}": weight.window(part) for part in weight.fields}
        elif formats.is_quantised(parameter):
            parts = formats.take_apart(layer, parameter)[1]
            found |= {f"{name}:{key}": part for key, part in parts.items()}
        else:
            found[name] = parameter
    return found


def make_whole(module: nn.Module) -> None:
    """For an unsharded run: quantised weights of real memory, whether they were deferred or not."""
    made: dict[int, tuple[Tensor, Any]] = {}  # the old one stays alive, so its id stays its own
    for _, layer, leaf, old in list(_slots(module)):
        if formats.is_quantised(old):
            if id(old) not in made:
                format, parts = formats.take_apart(layer, old)
                with _torch.without_modes():
                    parts = {name: materialize(part).clone() for name, part in parts.items()}
                    made[id(old)] = old, format.assemble(layer, parts, _torch.make_subclass)
            layer._parameters[leaf] = made[id(old)][1]
