"""The stretch between a column split and its row split, where tensor peers hold different heads.

Outside it, peers draw the same random numbers, so replicated activations stay equal. Inside it,
each has a stream of its own, so that heads get different dropout masks.
"""

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import RandomState, World
from shardtrain.tensor.slices import copy_to_tp


class TPRegion:
    """Owns the shared random state while it is open, and puts it back when it closes."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._random_states: tuple[RandomState, RandomState] | None = None  # shared, and ours
        self._opened_by: object = None
        self._inputs: list[tuple[Tensor, int, Tensor]] = []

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
        self._random_states, self._opened_by, self._inputs = None, None, []

    def shared_input(self, tensor: Tensor, name: str) -> Tensor:
        """Column splits of one input, such as q, k and v, share one all-reduce in backward."""
        if not (torch.is_grad_enabled() and tensor.requires_grad):
            return tensor
        for earlier, version, shared in self._inputs:
            if earlier is tensor and version == tensor._version:
                return shared
        shared = copy_to_tp(tensor, self.world, name)
        self._inputs.append((tensor, tensor._version, shared))
        return shared


def _draw_seed() -> Tensor:
    return torch.randint(2**62, (), device="cpu")


def _differ(at: object, one: RandomState, other: RandomState) -> bool:
    return any(
        not torch.equal(a, b)
        for a, b in zip(one, other, strict=True)
        if a is not None and b is not None
    )
