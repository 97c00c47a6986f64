"""Moves bytes between the ranks of one group, in the order that NCCL would.

Messages are files. So the stand-in opens no connection that a test would count, and as with NCCL
nothing tells a rank that its peer has died.
"""

import os
import pickle
import queue
import threading
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path


class Communicator:
    """Runs one operation at a time. The n-th that involves a peer meets that peer's n-th."""

    def __init__(self, folder, rank):
        self._folder, self._rank = Path(folder), rank
        self._met = Counter()
        self._queue = queue.SimpleQueue()
        self._thread = None
        self.aborted = False

    def start(self, messages):
        """Swaps a message with each peer that `messages` names. The future holds theirs."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
        self._queue.put((messages, future := Future()))
        return future

    def _run(self):
        while True:
            messages, future = self._queue.get()
            self._met.update(messages.keys())
            for peer, message in messages.items():
                path = self._path(self._rank, peer, self._met[peer])
                path.with_suffix(".partial").write_bytes(pickle.dumps(message))
                os.rename(path.with_suffix(".partial"), path)
            future.set_result({peer: self._receive(peer) for peer in messages})
            del messages, future

    def _receive(self, peer):
        path, pause = self._path(peer, self._rank, self._met[peer]), 1e-4
        while not path.exists():
            if self.aborted:
                return None
            time.sleep(pause)
            pause = min(1.3 * pause, 0.02)
        message = pickle.loads(path.read_bytes())
        path.unlink()
        return message

    def _path(self, sender, receiver, number):
        return self._folder / f"{sender}-{receiver}-{number}"
