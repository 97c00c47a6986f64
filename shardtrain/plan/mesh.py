"""The three axes along which ranks are arranged."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# "data" spans replicate and shard; "model" spans shard and tensor, one whole copy of the weights.
Axis = Literal["replicate", "shard", "tensor", "data", "model", "world"]

_SPANS: dict[Axis, tuple[bool, bool, bool]] = {
    "replicate": (True, False, False),
    "shard": (False, True, False),
    "tensor": (False, False, True),
    "data": (True, True, False),
    "model": (False, True, True),
    "world": (True, True, True),
}


class Position(NamedTuple):
    """Where one rank sits in the mesh."""

    replicate: int
    shard: int
    tensor: int


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """Axis sizes. Ranks are numbered with `tensor` fastest, so tensor peers share a node."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1

    def size(self, axis: Axis = "world") -> int:
        replicate, shard, tensor = _SPANS[axis]
        return self.replicate**replicate * self.shard**shard * self.tensor**tensor

    def position(self, rank: int) -> Position:
        data, tensor = divmod(rank, self.tensor)
        return Position(*divmod(data, self.shard), tensor)

    def rank(self, position: Position) -> int:
        return self.data_rank(position) * self.tensor + position.tensor

    def data_rank(self, position: Position) -> int:
        """Which batch of a step this rank gets. Tensor peers get the same one."""
        return position.replicate * self.shard + position.shard

    def groups(self, axis: Axis) -> tuple[tuple[int, ...], ...]:
        """Every set of ranks that differ only along `axis`."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.size()):
            fixed = zip(self.position(rank), _SPANS[axis], strict=True)
            groups.setdefault(tuple(at for at, spanned in fixed if not spanned), []).append(rank)
        return tuple(tuple(group) for group in groups.values())
