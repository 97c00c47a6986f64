"""Lets a wait for a send, a receive or a reduce-scatter on Gloo be given up.

Gloo's own wait with a timeout would close the connection, so another thread waits without one.
"""

import os
import threading
from datetime import timedelta
from queue import SimpleQueue

import torch
import torch.distributed as dist

_idle: list[SimpleQueue["Polled"]] = []  # a queue for each thread that has nothing to wait for
os.register_at_fork(after_in_child=_idle.clear)


class Polled:
    """Owns one transfer's outcome. It has a thread to itself, so none waits behind another."""

    def __init__(self, work: dist.Work) -> None:
        self._work = [work]
        self._failure: RuntimeError | None = None
        self._has_ended = False
        self._under_way = threading.Lock()
        self._under_way.acquire()
        try:
            queue = _idle.pop()
        except IndexError:
            queue = SimpleQueue()
            threading.Thread(target=_serve, args=(queue,), daemon=True).start()
        queue.put(self)

    def _see_through(self, queue: SimpleQueue["Polled"]) -> None:
        try:
            self._work.pop().wait()  # freed here too, before the program can go on to its end
        except RuntimeError as error:
            self._failure = error
        _idle.append(queue)
        self._has_ended = True
        self._under_way.release()

    def is_completed(self) -> bool:
        return self._has_ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._has_ended:
            self._under_way.acquire(timeout=timeout.total_seconds() if timeout else -1)
        if self._failure is not None and self._has_ended:
            raise self._failure
        return self._has_ended


def _serve(queue: SimpleQueue[Polled]) -> None:
    with torch.inference_mode():  # a wait may write its result into a tensor of that mode
        while True:
            queue.get()._see_through(queue)
