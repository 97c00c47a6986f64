"""The ranks that Lightning started from this process end with it, and it with them."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from lightning.pytorch import Trainer

from shardtrain.errors import OutOfStepError

_SECONDS_TO_EXIT = 60
_SECONDS_TO_REPORT = 3
_ending = threading.Event()


def watch_children(trainer: Trainer) -> None:
    """Pass on a failed rank's exit status. Lightning would end this process with SIGKILL."""
    children = _children(trainer)
    for child in children:
        threading.Thread(target=_watch, args=(child, children), daemon=True).start()


def wait_for_children(trainer: Trainer) -> None:
    for child in _children(trainer):
        child.wait(_SECONDS_TO_EXIT)


def kill_children(trainer: Trainer, error: BaseException) -> None:
    _ending.set()
    # When the cause lies on another rank, that rank is about to print its traceback.
    deadline = time.monotonic() + _SECONDS_TO_REPORT * isinstance(error, OutOfStepError)
    for child in _children(trainer):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
        child.kill()


def _children(trainer: Trainer) -> Sequence[subprocess.Popen[bytes]]:
    return getattr(trainer.strategy.launcher, "procs", ())


def _watch(child: subprocess.Popen[bytes], children: Sequence[subprocess.Popen[bytes]]) -> None:
    if (status := child.wait()) == 0 or _ending.is_set():
        return
    if status < 0:
        rank = children.index(child) + 1
        print(f"error: local rank {rank} was killed by signal {-status}.", file=sys.stderr)
    for other in children:
        other.kill()
    sys.stdout.flush()
    os._exit(status if status > 0 else 1)
