"""A rendezvous store for each start of a torchrun job.

torchrun hands restarted workers the same store again, where they can find a dead rank's address,
or the last start's word of failure, before it is overwritten.
"""

import os
import time
import uuid

from torch.distributed import TCPStore

from shardtrain.comm.real import DEFAULT_TIMEOUT
from shardtrain.errors import OutOfStepError

_hosted: list[TCPStore] = []  # kept open, for the process group to share


def agent_store() -> TCPStore | None:
    """torchrun's own store, which outlives the workers."""
    env = os.environ
    if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=DEFAULT_TIMEOUT)


def move_to_fresh_store() -> None:
    """Every rank calls this before its process group is made."""
    if (store := agent_store()) is None:
        return
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    port = _ask(store, rank) if rank else _host(store, ranks)
    os.environ.update(MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="False")


def _ask(store: TCPStore, rank: int) -> str:
    """The answer comes under a new name, so that it cannot be an earlier start's."""
    name = f"shardtrain/answer/{uuid.uuid4().hex}"
    store.set(f"shardtrain/question/{rank}", name)
    port, heard = store.get(name).decode().split()
    store.set(f"{heard}/{rank}", "yes")
    return port


def _host(store: TCPStore, ranks: int) -> str:
    """A question may be an earlier start's, so each is answered until its rank has heard."""
    address = os.environ["MASTER_ADDR"]
    _hosted.append(TCPStore(address, 0, is_master=True, wait_for_workers=False, multi_tenant=True))
    port, waiting = str(_hosted[-1].port), set(range(1, ranks))
    deadline = time.monotonic() + DEFAULT_TIMEOUT.total_seconds()
    heard = f"shardtrain/heard/{uuid.uuid4().hex}"
    while waiting:
        for rank in list(waiting):
            if store.check([f"{heard}/{rank}"]):
                waiting.remove(rank)
            elif store.check([question := f"shardtrain/question/{rank}"]):
                store.set(store.get(question).decode(), f"{port} {heard}")
        if time.monotonic() > deadline:
            raise OutOfStepError(f"Rank {min(waiting)} never started. See that node's output.")
        time.sleep(0.05)
    return port
