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
    shard: int = 0  # along `shard` and `context` together, over which weights rest
    tensor: int = 0


AXES = ("pipeline", "replicate", "shard", "context", "tensor")
# `expert` has no ranks of its own. It divides `shard` times `context` in another way.
_WITH_EXPERTS = ("pipeline", "replicate", "expert_shard", "expert", "tensor")
Axis = Literal[
    "pipeline", "replicate", "shard", "context", "tensor",
    "data", "gradient", "metric", "model", "peers", "stage", "world",
    "expert", "expert_shard", "expert_gradient", "expert_tensor",
]  # fmt: skip
# Code names a set of ranks by its role, so a new axis joins the roles here and nowhere else.
SPANS: dict[Axis, tuple[str, ...]] = {
    **{cast(Axis, name): (name,) for name in AXES},
    "shard": ("shard", "context"),  # hold different parts of a weight, and gather them
    "data": ("replicate", "shard"),  # read different batches
    "gradient": ("replicate", "shard", "context"),  # hold gradients that are averaged
    "metric": ("replicate", "shard"),  # hold different values of a logged metric
    "model": ("pipeline", "shard", "context", "tensor"),  # hold one copy of the weights
    "peers": ("context", "tensor"),  # compute one batch together, in step
    "stage": ("replicate", "shard", "context", "tensor"),  # run the same blocks
    "world": AXES,
    "expert": ("expert",),  # hold different experts, and exchange tokens
    "expert_shard": ("expert_shard",),  # hold different parts of the same experts
    "expert_gradient": ("replicate", "expert_shard"),  # compute with the same experts
    "expert_tensor": ("expert", "tensor"),  # hold different experts, where tensor peers do too
}
AMONG_PEERS: tuple[Axis, ...] = ("context", "tensor", "peers")
_ADDED_LATER = ("pipeline", "context", "expert")  # than the first release


@dataclass(frozen=True, kw_only=True)
class MeshSizes:
    """The size of each axis. In a config, one may still stand for the ranks that are left."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    expert: int = 1


@dataclass(frozen=True, kw_only=True)
class Mesh(MeshSizes):
    """Sizes of which `AXES` multiply to the number of ranks, and so give each one `MeshCoord`."""

    @property
    def expert_shard(self) -> int:
        return self.shard * self.context // self.expert

    @cached_property
    def _sizes(self) -> dict[Axis, int]:
        return {axis: prod(getattr(self, name) for name in span) for axis, span in SPANS.items()}

    @cached_property
    def _steps(self) -> dict[str, int]:
        """Between the numbers of neighbouring ranks."""
        return {
            name: prod(getattr(self, later) for later in axes[at + 1 :])
            for axes in (_WITH_EXPERTS, AXES)
            for at, name in enumerate(axes)
        }

    @cached_property
    def first_names(self) -> dict[Axis, Axis]:
        """Roles with the same span are one line of a report."""
        spans = {a: {n for n in s if n != "context" or self.context > 1} for a, s in SPANS.items()}
        return {axis: next(name for name in spans if spans[name] == spans[axis]) for axis in spans}

    def size(self, axis: Axis = "world") -> int:
        return self._sizes[axis]

    def to_dict(self) -> dict[str, int]:
        """For reports and checkpoints, whose readers may know only the first release's axes."""
        sizes = {axis: getattr(self, axis) for axis in (*AXES, "expert")}
        return {axis: size for axis, size in sizes.items() if axis not in _ADDED_LATER or size != 1}

    def __str__(self) -> str:
        sizes = (f"{axis} {size}" for axis, size in self.to_dict().items() if axis in AXES)
        return " x ".join(sizes) + f", expert {self.expert}" * (self.expert > 1)

    def coord(self, rank: int) -> MeshCoord:
        rank, tensor = divmod(rank, self.tensor)
        rank, shard = divmod(rank, self.size("shard"))
        rank, replicate = divmod(rank, self.replicate)
        return MeshCoord(rank % self.pipeline, replicate, shard, tensor)

    def index(self, at: MeshCoord, axis: Axis) -> int:
        """The rank's number among those that differ from it only along `axis`."""
        index, rank = 0, self.rank(at)
        for name in SPANS[axis]:
            size = getattr(self, name)
            index = index * size + rank // self._steps[name] % size
        return index

    def rank(self, at: MeshCoord) -> int:
        replica = at.pipeline * self.replicate + at.replicate
        return (replica * self.size("shard") + at.shard) * self.tensor + at.tensor

    def data_rank(self, at: MeshCoord) -> int:
        """Which batch of a step this rank gets."""
        return self.index(at, "data")

    def counterpart(self, at: MeshCoord, other: "Mesh") -> int:
        """The rank here that reads the same batches as that one of another mesh."""
        rank = other.data_rank(at) % self.size("data") * self._steps["shard"]
        for name in ("pipeline", "context", "tensor"):
            rank += other.index(at, cast(Axis, name)) % getattr(self, name) * self._steps[name]
        return rank

    def groups(self, axis: Axis) -> tuple[tuple[int, ...], ...]:
        """Every set of ranks that differ only along `axis`."""
        axes = AXES if set(SPANS[axis]) <= set(AXES) else _WITH_EXPERTS
        others = [name for name in axes if name not in SPANS[axis]]
        members = self.group_of_first_rank(axis)
        return tuple(tuple([first + n for n in members]) for first in self._ranks_along(others))

    def group_of_first_rank(self, axis: Axis) -> list[int]:
        return self._ranks_along(SPANS[axis])

    def _ranks_along(self, names: Sequence[str]) -> list[int]:
        """Those that are at 0 on every other axis, in order."""
        ranks = [0]
        for name in names:
            step = self._steps[name]
            ranks = [rank + n * step for rank in ranks for n in range(getattr(self, name))]
        return ranks
