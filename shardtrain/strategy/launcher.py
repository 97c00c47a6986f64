"""Ranks that rank 0 has started end with it, also before they are in touch with it."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil  # type: ignore[import-untyped]
from typing_extensions import override

from shardtrain.strategy.internals import ScriptLauncher

_VARIABLE = "SHARDTRAIN_LAUNCHER_PID"
_SECONDS_BETWEEN_LOOKS = 1.0
_joined = threading.Event()


class Launcher(ScriptLauncher):
    """Lightning's, which starts the script once for each other rank of the node."""

    @override
    def _call_children_scripts(self) -> None:
        with launching():
            super()._call_children_scripts()


@contextmanager
def launching() -> Iterator[None]:
    """Processes that are started in here learn by whom."""
    os.environ[_VARIABLE] = str(os.getpid())
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)


def follow_launcher() -> None:
    """Until `joined()`. Torch would wait for a dead rank 0's store for the whole timeout."""
    pid = int(os.environ.get(_VARIABLE, os.getpid()))
    if pid != os.getpid():
        del os.environ[_VARIABLE]
        threading.Thread(target=_follow, args=(pid,), daemon=True).start()


def joined() -> None:
    """From here on the ranks watch each other, and rank 0 may finish first."""
    _joined.set()


def _follow(pid: int) -> None:
    while not _joined.wait(_SECONDS_BETWEEN_LOOKS):
        if not _is_running(pid):
            rank = os.environ.get("LOCAL_RANK")
            print(f"Rank {rank} stops. Rank 0 ended during start-up.", file=sys.stderr, flush=True)
            os._exit(1)


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
