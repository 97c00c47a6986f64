"""Stops a stage before this machine runs out of memory."""

from contextlib import suppress
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from shardtrain.dryrun.report import size

_SPARE = 2**29
_LOOK_EVERY = 2**27  # bytes allocated
_CGROUP = Path("/sys/fs/cgroup")


class TooLarge(BaseException):
    """Not an Exception, so that the job's own handlers let it pass."""


def free_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # no container, or one without a limit
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]))
    return max(free - _SPARE, 0)


def require(needed: int) -> None:
    if needed > (free := free_bytes()):
        raise TooLarge(f"it needs about {size(needed)} more, and {size(free)} are free")


class MemoryGuard:
    """Looks at the free memory once in a while, as tensors are allocated."""

    def __init__(self) -> None:
        self._unseen = 0

    def need(self, count: int) -> None:
        self._unseen += count
        if self._unseen > _LOOK_EVERY:
            self._unseen = 0
            require(count + _LOOK_EVERY)
