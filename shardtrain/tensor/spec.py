"""A layout as torch's ShardedTensor describes one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.plan.layout import Box, Layout, Replicated
from shardtrain.plan.mesh import MeshCoord


@dataclass(frozen=True)
class LayoutSpec(_torch.ShardingSpec):
    """Also the key under which torch's registry holds our operations."""

    layout: Layout
    world: World
    device: torch.device

    def holders(self) -> Iterator[MeshCoord]:
        """Ranks that hold one copy of the tensor between them, this rank among them if it can."""
        home, mesh = self.world.coords[0], self.world.mesh
        replicated = isinstance(self.layout.placement, Replicated)
        if home.pipeline not in self.layout.stages:
            home = home._replace(pipeline=self.layout.stages[0])
        experts, tensors = self.layout.expert_ranks, self.layout.tensor_ranks
        first = home.shard - home.shard % experts
        for shard in range(first, first + experts) if replicated else range(mesh.size("shard")):
            for tensor in range(tensors) if tensors > 1 else [home.tensor]:
                yield home._replace(shard=shard, tensor=tensor)

    def describe(self, box: Box, at: MeshCoord) -> _torch.ShardMetadata:
        # Which card another rank uses is not known here.
        device = self.device if at in self.world.coords else self.device.type
        placement = f"rank:{self.world.mesh.rank(at)}/{device}"
        return _torch.ShardMetadata(list(box.offsets), list(box.sizes), placement)

    def build_metadata(
        self, tensor_sizes: torch.Size, tensor_properties: _torch.TensorProperties
    ) -> _torch.ShardedTensorMetadata:
        shards = [
            self.describe(region.box, at)
            for at in self.holders()
            for region in self.layout.regions(at)
        ]
        return _torch.ShardedTensorMetadata(shards, tensor_sizes, tensor_properties)

    def shard(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShardingError(
            "To give a tensor the layout of p, use torch.empty_like(p).copy_(tensor)."
        )
