"""Joins the ranks' batches into one, which needs equal shapes."""

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.simulated import SimulatedWorld
from shardtrain.dryrun.batches import all_equal, tensors_in, with_tensors
from shardtrain.dryrun.feed import Batches, data_coords_of
from shardtrain.dryrun.numerics.mode import SimulatorLimit
from shardtrain.trees import Tree


class BatchJoiner:
    """Remembers what it had to do to the batches, for the report."""

    def __init__(self, *, shared: bool) -> None:
        """With `shared`, every rank gets the first one's batch."""
        self.shared = shared
        self.cropped = False
        self.lost_python_values = False  # keys, strings or numbers that differ from rank 0's
        self.alike: bool | None = None  # whether the data ranks' first batches were equal

    def serve(self, world: SimulatedWorld, batches: Batches) -> Tree:
        readers = data_coords_of(world.mesh, world.coords)
        coords = [(0 if self.shared else rank, peer) for rank, peer in readers]
        own = [batches[coord] if coord in batches else batches[coord[0], 0] for coord in coords]
        with _torch.without_modes():
            if self.alike is None:
                self.alike = world.mesh.size("data") > 1 and all_equal(own)
            outlines = {repr(with_tensors(batch, lambda _: torch.zeros(1))) for batch in own}
            self.lost_python_values |= len(outlines) > 1
            by_rank = list(map(tensors_in, own))
            if len({tuple((t.ndim, t.dtype) for t in tensors) for tensors in by_rank}) > 1:
                raise SimulatorLimit("the ranks' batches are built differently")
            columns = zip(*by_rank, strict=True)
            return with_tensors(own[0], lambda _: world.join(self._equal_shaped(next(columns))))

    def _equal_shaped(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        least = [min(sizes) for sizes in zip(*(t.shape for t in tensors), strict=True)]
        if any(list(tensor.shape) != least for tensor in tensors):
            self.cropped = True
            tensors = tuple(tensor[tuple(map(slice, least))].contiguous() for tensor in tensors)
        return [tensor.detach().clone() for tensor in tensors]
