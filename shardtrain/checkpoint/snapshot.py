"""Takes Lightning's checkpoint dict apart into what this process must write."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import Tensor

from shardtrain import _torch
from shardtrain.checkpoint import format, pickles
from shardtrain.checkpoint.metadata import StoredTensor
from shardtrain.comm.world import World
from shardtrain.engine.state import shards_in
from shardtrain.plan.layout import Box
from shardtrain.tensor import subclasses
from shardtrain.tensor.shard import LocalShard, region_of
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Path, rebuild


@dataclass
class Snapshot:
    """`tensors` has every key, with no chunks yet; the rest is this process's share."""

    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    pieces: list[tuple[str, Box, Tensor]] = field(default_factory=list)
    values: dict[str, bytes] = field(default_factory=dict)

    def distrust(self) -> str | None:
        """Why loading this would be refused, if it would."""
        for key, data in self.values.items():
            try:
                with _torch.without_modes():
                    pickles.load(io.BytesIO(data), f"Its {format.describe(key)}")
            except pickles.UntrustedError as error:
                return str(error)
        return None

    def detach(self) -> None:
        """Copy the pieces to the host, so that training can go on."""
        with _torch.without_modes():
            self.pieces = [
                (key, box, piece.to("cpu", copy=True, memory_format=torch.contiguous_format))
                for key, box, piece in self.pieces
            ]


def take_snapshot(
    checkpoint: Mapping[Any, Any], world: World, notes: Mapping[str, Any], own: Any
) -> Snapshot:
    """Values that are not sharded are rank 0's, except `own`, which is kept for every rank."""
    splitter = _Splitter(world)
    values = {key: rebuild(value, splitter.visit, (key,)) for key, value in checkpoint.items()}
    entries = {
        format.rank_key(world.mesh.rank(at)): rebuild(own, splitter.as_rank(number))
        for number, at in enumerate(world.coords)
    }
    if splitter.leads:
        entries[format.HEADER] = {"version": format.VERSION, "keys": list(values), **notes}
        entries.update({format.value_key(key): value for key, value in values.items()})
    with _torch.without_modes():
        for key, value in entries.items():
            splitter.snapshot.values[key] = pickles.dumps(value, f"Its {format.describe(key)}")
    return splitter.snapshot


def _detached(config: Container) -> Container:
    """Without its parents, which are the whole job's config, and without typed nodes."""
    try:
        plain: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException:
        plain = OmegaConf.to_container(config)
    return OmegaConf.create(plain, flags={"allow_objects": True})


class _Splitter:
    """Moves tensors into the snapshot, and leaves references in their places."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.leads = world.mesh.rank(world.coords[0]) == 0
        self.snapshot = Snapshot()
        self._seen: dict[LocalShard, StoredTensor] = {}

    def as_rank(self, number: int) -> Any:
        return lambda value, path: (
            self.world.split(value)[number] if isinstance(value, Tensor) else value
        )

    def visit(self, value: Any, path: Path) -> Any:
        if isinstance(value, Sharded):
            return self._sharded(self._key(path), value.shard)
        if isinstance(value, Container) and str(path[0]).endswith("hyper_parameters"):
            return _detached(value)
        if not isinstance(value, Tensor):
            return value
        if _torch.is_made_of_tensors(value) and shards_in(value):
            return rebuild(subclasses.taken_apart(value), self.visit, path)
        value = self.world.split(value)[0]
        is_dense = value.layout == torch.strided and not value.is_quantized
        if len(path) == 2 and path[0] == format.WEIGHTS and is_dense:
            return self._whole(self._key(path), value)
        return value

    def _key(self, path: Path) -> str:
        key = ".".join(map(str, path))
        while key in self.snapshot.tensors:  # ("a.b", "c") and ("a", "b.c") are spelt alike
            key += "_"
        return key

    def _whole(self, key: str, tensor: Tensor) -> dict[str, Any]:
        shape = tuple(tensor.shape)
        self.snapshot.tensors[key] = StoredTensor(shape, tensor.dtype)
        if self.leads and tensor.numel():
            self.snapshot.pieces.append((key, Box.whole(shape), tensor))
        return format.reference(key, None)

    def _sharded(self, key: str, shard: LocalShard) -> dict[str, Any]:
        if shard not in self._seen:
            self._seen[shard] = StoredTensor(shard.layout.shape, shard.local.dtype)
            held = zip(shard.world.coords, shard.world.split(shard.local), strict=True)
            with _torch.without_modes():
                self.snapshot.pieces += [
                    (key, region.box, region_of(local, region))
                    for at, local in held
                    if shard.layout.is_first_copy(at)
                    for region in shard.layout.regions(at)
                ]
        self.snapshot.tensors[key] = self._seen[shard]
        return format.reference(key, shard.parameter_name)
