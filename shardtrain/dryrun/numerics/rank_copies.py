"""Lets a plain tensor hold one value per rank, from the moment that ranks write it differently.

Such tensors are everywhere: metric states, `torch.tensor(0.0)`, attributes made in `__init__`.
The tensor itself stays rank 0's. The other ranks get copies of its storage, so views stay views.
"""

import weakref

import torch
from torch import Tensor, UntypedStorage


class RankCopies:
    """The other ranks' copies of plain storages. Each lives as long as its original."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._copies = weakref.WeakKeyDictionary[UntypedStorage, list[UntypedStorage]]()

    def has(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._copies

    def by_rank(self, tensor: Tensor) -> list[Tensor]:
        """Makes the copies if there are none yet. Call it with no mode in force."""
        storage = tensor.untyped_storage()
        if storage not in self._copies:
            self._copies[storage] = [storage.clone() for _ in range(1, self._ranks)]
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        with torch.inference_mode(False):
            return [
                torch.empty(0, dtype=tensor.dtype).set_(own, *geometry)
                for own in (storage, *self._copies[storage])
            ]
