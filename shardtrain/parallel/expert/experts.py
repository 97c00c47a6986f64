"""What stacked and listed experts share: their tensors on this rank, and their load."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.patching import swapped
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.plan import ExpertsPlan
from shardtrain.tensor.node_hooks import is_hooked
from shardtrain.tensor.refusals import refuse_own_gradient
from shardtrain.tensor.sharded import Sharded

T = TypeVar("T")


class Slot(NamedTuple):
    """A parameter, buffer or other tensor of a module."""

    name: str
    table: dict[str, Any]
    key: str
    tensor: Tensor


def slots_of(module: nn.Module) -> list[Slot]:
    return [
        Slot(f"{prefix}.{key}".lstrip("."), table, key, value)
        for prefix, inner in module.named_modules()
        for table in (inner._parameters, inner._buffers, vars(inner))
        for key, value in table.items()
        if isinstance(value, Tensor)
    ]


class Experts:
    """Owns the count of the tokens that one module's experts have got here in training."""

    def __init__(self, module: nn.Module, plan: ExpertsPlan, world: World) -> None:
        self.module, self.plan, self.world = module, plan, world
        self.load: Counter[tuple[MeshCoord, int]] = Counter()  # by rank and expert

    def _note_load(self, at: MeshCoord, expert: int, tokens: int) -> None:
        if self.module.training and not _torch.in_backward():
            self.load[at, expert] += tokens

    def _with_values(self, slots: Sequence[Slot], run: Callable[..., T]) -> T:
        """`run` gets the slots' tensors, with this rank's slices in place of sharded ones."""
        weights = [slot.tensor for slot in slots if isinstance(slot.tensor, Sharded)]
        if not weights:
            return run(*(slot.tensor for slot in slots))
        if self.world.mesh.expert > 1 and torch.is_grad_enabled():
            for weight in weights:
                if is_hooked(weight):
                    refuse_own_gradient(weight.shard.name)

        def with_slices(*slices: Tensor) -> T:
            found = iter(slices)
            return run(*(next(found) if isinstance(t, Sharded) else t for *_, t in slots))

        owner = weights[0].shard.owner
        return cast(T, owner.call_gathered(with_slices, tuple(weights), {}, sliced=True))

    @contextmanager
    def _holding(
        self, module: nn.Module, slots: Sequence[Slot], values: Sequence[Tensor]
    ) -> Iterator[None]:
        """The module computes with these values. What it left behind would be on the wrong rank."""
        before = {s.name: (id(v), _torch.version_of(v)) for s, v in zip(slots, values, strict=True)}
        with swapped([(s.table, s.key, v) for s, v in zip(slots, values, strict=True)]):
            yield
            for name, _, _, value in slots_of(module):
                if before.get(name) != (id(value), _torch.version_of(value)):
                    raise ShardingError(
                        f"An expert of {self.plan.name} writes its tensor {name}, as a BatchNorm or"
                        " a stored loss does, but it runs on another rank than the one that calls"
                        " it. Keep that tensor outside the experts, or give them parallel: none."
                    )
