"""The stretch between a column split and its row split, where tensor peers hold different heads.

Outside it, peers draw the same random numbers, so replicated activations stay equal. Inside it,
each has a stream of its own, so that heads get different dropout masks.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import RandomState, World
from shardtrain.parallel.tensor.audit import Audit
from shardtrain.parallel.tensor.regather import Regather
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.sequence.split import Split
from shardtrain.tensor.slices import copy_to_tp


class WholeInput(NamedTuple):
    """Of a column split, with all its positions. The product runs inside `saving()`."""

    tensor: Tensor
    saving: Callable[[], AbstractContextManager[None]] = nullcontext
    regather: Regather | None = None


class TPRegion:
    """Owns the shared random state while it is open, and puts it back when it closes."""

    def __init__(self, world: World, audit: Audit | None) -> None:
        self.world, self.audit = world, audit
        self._random_states: tuple[RandomState, RandomState] | None = None  # shared, and ours
        self._opened_by: object = None
        self._inputs: list[tuple[Tensor, object, WholeInput]] = []
        self._positions: tuple[Split, torch.Size] | None = None  # of the last input that had some

    @property
    def is_open(self) -> bool:
        if self._random_states is not None and self._opened_by is not _torch.running_node():
            self._forget()  # a recompute stopped inside it, and restored the generators itself
        return self._random_states is not None

    def open(self) -> None:
        if not self.is_open:
            shared = self.world.random_state()
            # Drawn from the shared generator, which activation checkpointing knows how to replay.
            self.world.reseed(lambda at: int(_draw_seed()) + at.tensor)
            self._random_states = shared, self.world.random_state()
            self._opened_by = _torch.running_node()

    def close(self) -> None:
        if self.is_open:
            assert self._random_states is not None
            world, (shared, new) = self.world, self._random_states
            drew = any(world.split(world.each(_differ, new, world.random_state())))
            world.set_random_state(shared)
            if drew:
                _draw_seed()  # otherwise the shared stream stays that of the unsharded model
            self._forget()

    def _forget(self) -> None:
        self._random_states, self._opened_by, self._inputs, self._positions = None, None, [], None

    def shared_input(self, tensor: Tensor, name: str) -> WholeInput:
        """Column splits of one input, such as q, k and v, share its collectives."""
        if isinstance(tensor, SequenceShard):
            self._positions, source = (tensor.state.split, tensor.shape), tensor.state.local
        elif torch.is_grad_enabled() and tensor.requires_grad:
            source = tensor
        else:
            return WholeInput(tensor)
        now = _torch.version_of(source), torch.is_grad_enabled(), _cast_type(tensor)
        for earlier, then, shared in self._inputs:
            if earlier is tensor and then == now:
                return shared
        self._inputs.append((tensor, now, shared := self.whole_input(tensor, name)))
        return shared

    def whole_input(self, tensor: Tensor, name: str) -> WholeInput:
        if not isinstance(tensor, SequenceShard):
            return WholeInput(copy_to_tp(tensor, self.world, name))
        split, local = tensor.state.split, tensor.local()
        local = local.to(_cast_type(local))
        whole = split.unstacked(split.run("gather", local))
        regather = Regather(local, split)
        return WholeInput(whole, self.saving(regather, whole), regather)

    def regathers(self) -> list[Regather]:
        """Of the column splits that the next row split closes."""
        return [shared.regather for _, _, shared in self._inputs if shared.regather is not None]

    def saving(
        self, regather: Regather, whole: Tensor
    ) -> Callable[[], AbstractContextManager[None]]:
        return partial(regather.in_place_of, whole)

    def positions_of(self, tensor: Tensor) -> Split | None:
        """How to split a row split's output, if the column split's input was split."""
        if not self.is_open or self._positions is None:
            return None
        split, shape = self._positions
        if prod(shape[:-1]) != prod(tensor.shape[:-1]):  # `numel` would fix symbolic sizes
            return None
        return split.reshaped(shape[:-1], tensor.shape[:-1])


def _cast_type(tensor: Tensor) -> torch.dtype:
    """What a product will round it to, so that it travels and is saved rounded."""
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype == torch.float32
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def _draw_seed() -> Tensor:
    return torch.randint(2**62, (), device="cpu")


def _differ(at: object, one: RandomState, other: RandomState) -> bool:
    return any(
        not torch.equal(a, b)
        for a, b in zip(one, other, strict=True)
        if a is not None and b is not None
    )
