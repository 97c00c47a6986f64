"""The named axes along which ranks are arranged, and the sets of ranks that they span."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, cast


class MeshCoord(NamedTuple):
    """Where one rank sits. The last axis counts fastest, so that tensor peers share a node."""

    pipeline: int = 0
    replicate: int = 0
    shard: int = 0
    tensor: int = 0


AXES = MeshCoord._fields
Axis = Literal[
    "pipeline", "replicate", "shard", "tensor",
    "data", "gradient", "metric", "model", "stage", "world",
]  # fmt: skip
# Code names a set of ranks by its role, so a new axis joins the roles here and nowhere else.
SPANS: dict[Axis, tuple[str, ...]] = {
    **{cast(Axis, name): (name,) for name in AXES},
    "data": ("replicate", "shard"),  # read different batches
    "gradient": ("replicate", "shard"),  # hold terms of one gradient, which are summed
    "metric": ("replicate", "shard"),  # hold different values of a logged metric
    "model": ("pipeline", "shard", "tensor"),  # hold one copy of the weights between them
    "stage": ("replicate", "shard", "tensor"),  # run the same blocks
    "world": AXES,
}
# Roles with the same span are one process group, and one line of a report.
FIRST_NAME: dict[Axis, Axis] = {
    axis: next(name for name in SPANS if SPANS[name] == span) for axis, span in SPANS.items()
}


@dataclass(frozen=True, kw_only=True)
class MeshSizes:
    """The size of each axis. In a config, one may still stand for the ranks that are left."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    tensor: int = 1


@dataclass(frozen=True, kw_only=True)
class Mesh(MeshSizes):
    """Sizes that multiply to the number of ranks, and so give each rank one `MeshCoord`."""

    @cached_property
    def _sizes(self) -> dict[Axis, int]:
        return {axis: prod(getattr(self, name) for name in span) for axis, span in SPANS.items()}

    def size(self, axis: Axis = "world") -> int:
        return self._sizes[axis]

    @property
    def gradient_divisor(self) -> int:
        """DDP's: one for each batch of a step, however many ranks compute it."""
        return self.size("data")

    def to_dict(self) -> dict[str, int]:
        """For reports and checkpoints, whose readers may know only the first release's axes."""
        shown = (axis for axis in AXES if axis != "pipeline" or self.pipeline > 1)
        return {axis: getattr(self, axis) for axis in shown}

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in self.to_dict().items())

    def coord(self, rank: int) -> MeshCoord:
        indices = {}
        for name in reversed(AXES):
            rank, indices[name] = divmod(rank, getattr(self, name))
        return MeshCoord(**indices)

    def index(self, at: MeshCoord, axis: Axis) -> int:
        """The rank's number among those that differ from it only along `axis`."""
        index = 0
        for name in SPANS[axis]:
            index = index * getattr(self, name) + getattr(at, name)
        return index

    def rank(self, at: MeshCoord) -> int:
        return self.index(at, "world")

    def data_rank(self, at: MeshCoord) -> int:
        """Which batch of a step this rank gets."""
        return self.index(at, "data")

    def counterpart(self, at: MeshCoord, other: "Mesh") -> int:
        """The rank here that reads the same batches as that one of another mesh."""
        indices, index = {}, other.data_rank(at)
        for name in reversed(SPANS["data"]):
            index, indices[name] = divmod(index, getattr(self, name))
        within = MeshCoord(*(getattr(at, name) % getattr(self, name) for name in AXES))
        return self.rank(within._replace(**indices))

    def groups(self, axis: Axis) -> tuple[tuple[int, ...], ...]:
        """Every set of ranks that differ only along `axis`."""
        others = [name for name in AXES if name not in SPANS[axis]]
        members = self._ranks_along(SPANS[axis])
        return tuple(tuple([first + n for n in members]) for first in self._ranks_along(others))

    def _ranks_along(self, names: Sequence[str]) -> list[int]:
        """Those that are at 0 on every other axis, in order."""
        ranks = [0]
        for name in names:
            step = self.rank(MeshCoord()._replace(**{name: 1}))
            ranks = [rank + n * step for rank in ranks for n in range(getattr(self, name))]
        return ranks
