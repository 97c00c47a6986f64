"""A rank's connections to a few other ranks' hosts.

They are not a Gloo group: its all-reduce takes rounds in proportion to the ranks, it connects each
rank to every other, and it tells of a dead peer only a rank that is waiting for that peer.
"""

import os
import pickle
import secrets
import socket
import threading
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from shardtrain.comm import network
from shardtrain.errors import ConfigError, OutOfStepError

TICK = 0.25  # seconds
_SECONDS_TO_CONNECT = 30
_TOKEN_BYTES = 16


class Links:
    """Owns the connections, and one thread on which every handler runs and every message is sent.

    Messages from one neighbour arrive in order, and its loss is reported after the last of them.
    """

    def __init__(
        self, store: dist.Store, rank: int, neighbours: Collection[int], timeout: timedelta
    ) -> None:
        self.rank = rank
        self.lost: list[int] = []
        self.handlers: dict[str, Callable[[int, Any], None]] = {}  # by channel
        self.observers: list[Callable[[], None]] = []  # called after each message, loss and tick
        self.on_fault: Callable[[str], None] = print
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="shardtrain", daemon=True)
        self._connections = _connect(store, rank, neighbours, timeout)
        _open.add(self)

    def start(self) -> None:
        """Once every channel has its handler."""
        self._thread.start()
        for neighbour in self._connections:
            threading.Thread(target=self._read, args=(neighbour,), daemon=True).start()

    def call(self, task: Callable[..., None], *args: Any) -> None:
        """From any thread: run this on the links' own."""
        self._tasks.put(partial(task, *args))

    def send(self, neighbour: int, channel: str, message: Any) -> None:
        with suppress(OSError):  # its reader reports the loss
            self._connections[neighbour].send_bytes(pickle.dumps((channel, message)))

    def close(self) -> None:
        """After sending what is due."""
        self._tasks.put(None)
        self._thread.join(20 * TICK)
        for connection in self._connections.values():
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as same:
                same.shutdown(socket.SHUT_RDWR)

    def _read(self, neighbour: int) -> None:
        """A thread each, so that two ranks that send much to each other cannot both block."""
        with suppress(OSError, EOFError):
            while True:
                channel, message = pickle.loads(self._connections[neighbour].recv_bytes())
                self.call(self.handlers[channel], neighbour, message)
        self.call(self.lost.append, neighbour)

    def _work(self) -> None:
        while True:
            try:
                with suppress(Empty):
                    if (task := self._tasks.get(timeout=TICK)) is None:
                        return
                    task()
                for observer in self.observers:
                    observer()
            except Exception:  # without this thread, every rank would wait for good
                self.on_fault(f"shardtrain failed on rank {self.rank}:\n{traceback.format_exc()}")


_open: WeakSet[Links] = WeakSet()


def _close_in_forked_child() -> None:
    """Or a loader's workers would keep a killed rank's connections alive."""
    for links in _open:
        for connection in links._connections.values():
            connection.close()


os.register_at_fork(after_in_child=_close_in_forked_child)


def _connect(
    store: dist.Store, rank: int, neighbours: Collection[int], timeout: timedelta
) -> dict[int, Connection]:
    """The higher rank calls the lower, with a token from the store that shows who it is."""
    address = network.own_address()
    family = socket.getaddrinfo(address, 0)[0][0]
    callers = {secrets.token_bytes(_TOKEN_BYTES): other for other in neighbours if other > rank}
    sockets: dict[int, socket.socket] = {}
    with socket.create_server((address, 0), family=family) as server:
        for token, other in callers.items():
            store.set(f"{rank}-{other}", f"{address} {server.getsockname()[1]} {token.hex()}")
        for other in neighbours:
            if other < rank:
                sockets[other] = _call(store, f"{other}-{rank}", other)
        server.settimeout(timeout.total_seconds())
        while callers:
            try:
                accepted, _ = server.accept()
            except TimeoutError:
                raise OutOfStepError(
                    f"Rank {min(callers.values())} never connected to rank {rank} at {address}."
                    f" {network.advice()}"
                ) from None
            accepted.settimeout(_SECONDS_TO_CONNECT)
            with suppress(OSError, KeyError):  # a stranger
                sockets[callers.pop(accepted.recv(_TOKEN_BYTES))] = accepted
    for connected in sockets.values():
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(None)
    return {other: Connection(connected.detach()) for other, connected in sockets.items()}


def _call(store: dist.Store, key: str, other: int) -> socket.socket:
    address, port, token = store.get(key).decode().split()
    store.delete_key(key)  # torchrun hands the same store to a restarted job
    try:
        connected = socket.create_connection((address, int(port)), _SECONDS_TO_CONNECT)
        connected.sendall(bytes.fromhex(token))
    except OSError as error:
        raise ConfigError(
            f"Rank {other} cannot be reached at {address}: {error}. {network.advice()}"
        ) from None
    return connected
