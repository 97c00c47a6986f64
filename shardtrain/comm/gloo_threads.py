"""Keeps Gloo's threads from wasting a busy core, and from aborting a job that has finished."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_THREAD_NAME = "pt_gloo_runloop"
_LONGEST_WAIT = 10.0  # seconds


@contextmanager
def never_preempting() -> Iterator[None]:
    """Threads that start in here inherit a policy under which they interrupt no other on waking.

    Gloo's socket thread spins while another holds a connection's lock. If it has just taken that
    one's core, it does so for a whole time slice.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def wait_until_idle(pause: float = 0.02) -> None:
    """A worker frees a collective's tensors after the caller has gone on, and needs the GIL for it.

    If Python begins to shut down in between, the process dies of SIGABRT. Destroying a group stops
    its workers only when nothing else refers to it, and DDP or a user's variable often does. Where
    there is no /proc to look at, this only leaves the GIL free for a moment.
    """
    deadline, idle_looks = time.monotonic() + _LONGEST_WAIT, 0
    # More than one look: a worker also sleeps while it waits for the GIL that a look holds.
    while idle_looks < 3 and time.monotonic() < deadline:
        time.sleep(pause)
        busy = any(map(_is_busy_worker, Path("/proc/self/task").glob("*")))
        idle_looks = 0 if busy else idle_looks + 1


def _is_busy_worker(thread: Path) -> bool:
    try:
        status = (thread / "stat").read_text(errors="replace")
    except OSError:  # the thread has ended
        return False
    return f"({_THREAD_NAME}) R " in status
