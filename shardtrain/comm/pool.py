"""The buffers in which units' weights and gradients travel."""

import weakref
from collections import deque

import torch
from torch import Tensor

from shardtrain import _torch

_WORTH_KEEPING = 2**18  # bytes


class BufferPool:
    """Owns the host memory of buffers that have just been freed, until the next ones take it.

    The C library hands large blocks back to the system, so each new one would fault in all its
    pages. A block comes back only when its storage has died, so no view sees another's values.
    Idle and used blocks together never exceed the most that have been in use at once.
    """

    def __init__(self, device: torch.device, *, recycles: bool) -> None:
        self._device, self._recycles = device, recycles
        self._idle: deque[Tensor] = deque(maxlen=0)  # another thread may append

    def open(self) -> None:
        """Free what is idle, and keep what is freed from now on."""
        self._idle = deque()

    def close(self) -> None:
        self._idle = deque(maxlen=0)

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        if not self._recycles or nbytes < _WORTH_KEEPING:
            return torch.empty(numel, dtype=dtype, device=self._device)
        with _torch.outside_transforms():
            block = self._block(nbytes)
            lease = block.numpy()  # which only the new storage refers to
            weakref.finalize(lease, self._take_back, block).atexit = False
            return torch.frombuffer(lease, dtype=dtype)

    def _block(self, nbytes: int) -> Tensor:
        idle, freed = self._idle, 0
        for number in reversed(range(len(idle))):  # the newest may still be in the CPU's cache
            if idle[number].nbytes == nbytes:
                block = idle[number]
                del idle[number]
                return block
        while idle and freed < nbytes:
            freed += idle.popleft().nbytes
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def _take_back(self, block: Tensor) -> None:
        self._idle.append(block)
