"""DCP's `.metadata` file, which says where every piece of a checkpoint lies."""

import io
import pickle
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp

from shardtrain import _torch
from shardtrain.plan.layout import Box, Shape

FILE = ".metadata"


class Extent(NamedTuple):
    """A run of bytes that `torch.save` wrote."""

    file: str
    offset: int
    length: int


@dataclass
class StoredTensor:
    """A tensor in a checkpoint that is not read yet: where each box of it lies."""

    shape: Shape
    dtype: torch.dtype
    chunks: dict[Box, Extent] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_covered(self) -> bool:
        return sum(box.numel for box in self.chunks) == prod(self.shape)


@dataclass
class Index:
    """The keys of a tied weight share one StoredTensor."""

    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    values: dict[str, Extent] = field(default_factory=dict)

    def file_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        chunks = (extent for tensor in self.tensors.values() for extent in tensor.chunks.values())
        for file, offset, length in (*self.values.values(), *chunks):
            sizes[file] = max(sizes.get(file, 0), offset + length)
        return sizes


def encode(index: Index) -> bytes:
    entries: dict[str, dcp.STORAGE_TYPES] = {k: dcp.BytesStorageMetadata() for k in index.values}
    places = {dcp.MetadataIndex(key): _torch.StorageInfo(*at) for key, at in index.values.items()}
    for key, tensor in index.tensors.items():
        chunks = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for box in tensor.chunks]
        properties = dcp.TensorProperties(dtype=tensor.dtype)
        entries[key] = dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)
        for box, extent in tensor.chunks.items():
            places[dcp.MetadataIndex(key, box.offsets)] = _torch.StorageInfo(*extent)
    paths = {key: tuple(key.split(".", 1)) for key in entries}  # how DCP's converter nests them
    return pickle.dumps(dcp.Metadata(entries, paths, places, version="1.0.0"), protocol=4)


def decode(data: bytes) -> Index:
    metadata = _InertUnpickler(io.BytesIO(data)).load()
    places = {
        (at.fqn, getattr(at, "offset", None)): Extent(to.relative_path, to.offset, to.length)
        for at, to in metadata.storage_data.items()
    }
    index = Index()
    by_place: dict[Extent, StoredTensor] = {}
    for key, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            chunks = {Box(at.offsets, at.sizes): places[key, at.offsets] for at in entry.chunks}
            tensor = StoredTensor(entry.size, entry.properties.dtype, chunks)
            first = next(iter(chunks.values()), None)
            index.tensors[key] = by_place.setdefault(first, tensor) if first else tensor
        else:
            index.values[key] = places[key, None]
    return index


class _Record:
    """Stands in for each of DCP's classes, so that those of any torch version can be read."""

    def __init__(self, *arguments: object) -> None:
        pass


class _Properties(_Record):
    """DCP's TensorProperties, of which only the dtype is needed."""

    def __setstate__(self, state: Any) -> None:
        self.dtype = state["dtype"] if isinstance(state, dict) else state[0]


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("torch", "Size"):
            return tuple
        if module.partition(".")[0] in ("torch", "pathlib"):
            # A class of its own each time, since a pickle can set attributes on what it is given.
            return type(name, (_Properties if name == "TensorProperties" else _Record,), {})
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of DCP")
