"""Real tensors that recorded operations read."""

import gc
import hashlib
from bisect import bisect_right
from pathlib import Path
from weakref import WeakSet

import torch
from torch import Tensor

from shardtrain._torch import version_of
from shardtrain.errors import ShardingError

_WORTH_MAPPING = 2**12  # bytes
_WORTH_COLLECTING = 2**24
_MAPS = Path("/proc/self/maps")

_copies: "WeakSet[Constant]" = WeakSet()


class Constant:
    """A tensor's value now. It is copied, unless it is a mapped file, which costs no memory."""

    def __init__(self, tensor: Tensor, *, file: str | None = None) -> None:
        self.file = file or (mapped_file(tensor) if tensor.nbytes >= _WORTH_MAPPING else None)
        self._tensor = tensor if self.file else tensor.detach().to("cpu", copy=True)
        self._version = version_of(self._tensor)
        self.nbytes = tensor.nbytes
        if not self.file:
            _copies.add(self)

    @property
    def value(self) -> Tensor:
        if version_of(self._tensor) != self._version:
            raise ShardingError(
                f"A tensor read from {self.file} was changed in place after a deferred weight was "
                "set from it. Change it first, or load the file inside deferred_init()."
            )
        return self._tensor.detach()

    def describe(self) -> str:
        """Equal for equal constants. Of a file it reads only the start of the tensor."""
        value = self.value
        layout = (self.file, value.dtype, value.shape, value.stride(), value.storage_offset())
        raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage())
        digest = hashlib.sha256((raw[:256] if self.file else raw).numpy().data).hexdigest()
        return f"{layout} {digest}"


def free_unused_copies() -> None:
    """Histories are cycles, so what they copied outlives them until a full collection."""
    if sum(constant.nbytes for constant in _copies) > _WORTH_COLLECTING:
        gc.collect()


def mapped_file(tensor: Tensor) -> str | None:
    """The file whose pages a tensor shows. Only Linux tells."""
    if not tensor.is_cpu or not tensor.numel() or not _MAPS.exists():
        return None
    if tensor.untyped_storage().resizable():  # torch allocated it
        return None
    regions = _MAPS.read_text(errors="replace").splitlines()
    after = bisect_right(regions, tensor.data_ptr(), key=lambda line: int(line.split("-")[0], 16))
    _, permissions, _, _, inode, *name = regions[after - 1].split(maxsplit=5)
    # A shared mapping shows other people's writes, so it is no constant.
    return name[0] if name and inode != "0" and permissions.endswith("p") else None
