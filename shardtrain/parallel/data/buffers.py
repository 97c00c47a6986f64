"""Buffers, which every rank holds whole."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.comm.tags import NewBuffers
from shardtrain.comm.world import Counts, World, concatenated
from shardtrain.init.starting import fill_other_tensors
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.sharded import Sharded

_SHOWN = 5  # names in a message
Kind = tuple[tuple[int, ...], torch.dtype] | None


def buffer_slots(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for owner in module.modules():
        for name, buffer in owner._buffers.items():
            if buffer is not None:
                yield owner, name, buffer


class Buffers:
    """Gives every rank rank 0's buffers, as DDP does before a forward.

    Owns the shapes on which the ranks have agreed. A buffer whose shape comes to differ, such as a
    cache that grows with the input, is each rank's own from then on. The step's exchange tells.
    """

    def __init__(self, module: nn.Module, world: World, *, shared: bool) -> None:
        self._module, self._world = module, world
        self._shared = shared and world.mesh.size("stage") > 1
        self._slots: list[tuple[str, dict[str, Any], str]] = []
        self._agreed: dict[str, object] = {}
        self._own: set[str] = set()

    def place(self) -> None:
        module, world = self._module, self._world
        fill_other_tensors(module, world)
        module.to(world.device)
        placed: dict[Tensor, Tensor] = {}
        for owner, name, buffer in buffer_slots(module):
            if buffer not in placed:
                placed[buffer] = world.own(buffer)
            owner._buffers[name] = placed[buffer]
        self.compare()
        self.share()

    def compare(self) -> None:
        """For a change that no backward follows. Every rank must call this."""
        if self._shared:
            self._find_slots()
            with self._world.within_stage():
                self.settle(self._world.add_up(self.counts(), "comparing buffers").wait())

    def share(self) -> None:
        if self._shared:
            with torch.no_grad(), self._world.within_stage():
                self._share()

    def _share(self) -> None:
        world = self._world
        self._find_slots()
        if changed := self.counts():
            names = ", ".join(str(key[1]) for key in list(changed)[:_SHOWN])  # type: ignore[index]
            self.settle(world.add_up(changed, NewBuffers(f"sharing new shapes of {names}")).wait())
        by_dtype: dict[torch.dtype, dict[Tensor, None]] = {}
        for name, table, key in self._slots:
            if name not in self._own and _kind(buffer := table[key]) and buffer.numel():
                by_dtype.setdefault(buffer.dtype, {})[buffer] = None
        for dtype, buffers in by_dtype.items():
            flat = concatenated([buffer.reshape(-1).to(world.device) for buffer in buffers])
            tag = f"sharing {len(flat)} buffer elements of {dtype}"
            world.each(_overwrite, list(buffers), world.broadcast(flat, "world", tag).wait())

    def _find_slots(self) -> None:
        """In every step. `named_modules` would resume a generator for each module and level."""
        self._slots, seen = [], {None}
        waiting: list[tuple[str, Any]] = [("", self._module)]
        while waiting:
            prefix, owner = waiting.pop()
            if owner not in seen:
                seen.add(owner)
                for key, _ in owner._buffers.items():  # TorchScript's tables are no dicts
                    self._slots.append((prefix + key, owner._buffers, key))
                for name, child in reversed(owner._modules.items()):
                    waiting.append((f"{prefix}{name}.", child))

    def counts(self) -> Counts:
        kinds = ((n, _kind(table[key]) if key in table else None) for n, table, key in self._slots)
        return {
            ("buffer", name, kind): 1
            for name, kind in kinds
            if kind != self._agreed.get(name) and name not in self._own
        }

    def settle(self, totals: Counts) -> None:
        differing = set()
        for key, count in totals.items():
            match key:
                case ("buffer", str(name), kind) if count == self._world.mesh.size("stage"):
                    self._agreed[name] = kind
                case ("buffer", str(name), _):
                    differing.add(name)
        self._own |= differing
        if differing and self._world.mesh.rank(self._world.coords[0]) == 0:
            warnings.warn(
                f"These buffers differ in shape between ranks, so each rank keeps its own:"
                f" {', '.join(sorted(differing)[:_SHOWN])}. Set sharding.broadcast_buffers to false"
                " to say so.",
                stacklevel=2,
            )


def _kind(buffer: Tensor | None) -> Kind:
    if buffer is None or buffer.layout != torch.strided or isinstance(buffer, Sharded):
        return None
    return tuple(buffer.shape), buffer.dtype


def _overwrite(at: MeshCoord, buffers: list[Tensor], flat: Tensor) -> None:
    for buffer, values in zip(
        buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True
    ):
        if any(at._replace(pipeline=0)):
            # Through `.data`, as an earlier forward may have saved the buffer for its backward.
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(values.view(buffer.shape))
