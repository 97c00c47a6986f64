"""Real ranks that many tests share, since starting torch costs more than most tests do."""

import faulthandler
import io
import math
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from contextlib import closing
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

# CPU ranks with the collectives that suit Gloo, or with those that NCCL gets; then CUDA ranks.
KINDS = ("gloo", "native", "stand-in", "gpu")
ON_CUDA = KINDS[2:]
TIMEOUT = 240  # seconds until a call counts as hung; on a busy machine the longest takes 100
_MOST_THREADS = 64  # of a rank
on_gloo = pytest.mark.ranks("gloo")
on_cpu_ranks = pytest.mark.ranks(*KINDS[:2])
on_every_kind = pytest.mark.ranks(*KINDS)
on_stand_in = pytest.mark.ranks("stand-in")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def expect_a_stuck_collective():
    """Call this on a rank. The stand-in then lets its host go on past one soon, as NCCL does."""
    if nccl := sys.modules.get("tests.stand_in.nccl"):
        nccl.patience = 1


class RankError(AssertionError):
    pass


class Ranks:
    """`ranks(3, function, *args)` lists what a module-level function returns on three ranks.

    The default process group is up, and Lightning takes the ranks as already launched. `kind` is
    one of KINDS.
    """

    def __init__(self, kind="gloo"):
        self.kind = kind
        self._pools = {}

    def __call__(self, size, function, *args, timeout=TIMEOUT, **kwargs):
        if size not in self._pools:
            self._pools[size] = _Pool(size, self.kind)
        try:
            return self._pools[size].run((function, args, kwargs), timeout)
        except BaseException:
            self._pools.pop(size).close()
            raise

    def alone(self, size, function, *args, timeout=TIMEOUT, kind=None, **kwargs):
        """On processes of its own, for a test that ruins its process groups."""
        with closing(_Pool(size, kind or self.kind)) as pool:
            return pool.run((function, args, kwargs), timeout)

    def first_to_finish(self, size, function, *args, timeout=TIMEOUT):
        """On processes of its own, for a test that leaves the other ranks stuck."""
        with closing(_Pool(size, self.kind)) as pool:
            return pool.run((function, args, {}), timeout, wanted=1)[0]

    def retire_crowded_pools(self):
        """Each mesh leaves process groups behind, and each of those wakes 100 times a second."""
        for size in [size for size, pool in self._pools.items() if pool.threads > _MOST_THREADS]:
            self._pools.pop(size).close()

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


class _Pool:
    def __init__(self, size, kind):
        if kind == "gpu" and size > torch.cuda.device_count():
            pytest.skip(f"needs {size} cards")
        self._folder = tempfile.TemporaryDirectory()
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (kind, rank, size, self._store.port, self._folder.name, theirs)
            self._processes.append(_context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, call, timeout, wanted=None):
        for pipe in self._pipes:
            pipe.send((timeout, pickle.dumps(call)))
        results, deadline = {}, time.monotonic() + timeout
        while len(results) < (wanted or len(self._pipes)):
            waiting = [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankError(
                    f"after {timeout} s only ranks {sorted(results)} had finished{self._stacks()}"
                )
            for pipe in ready:
                rank = self._pipes.index(pipe)
                try:
                    succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    raise RankError(f"rank {rank} died") from None
                if not succeeded:
                    raise RankError(f"rank {rank} raised:\n{results[rank]}")
        return [results[rank] for rank in sorted(results)]

    @property
    def threads(self):
        first = self._processes[0]
        return psutil.Process(first.pid).num_threads() if first.is_alive() else math.inf

    def _stacks(self):
        files = sorted(Path(self._folder.name).glob("*.stacks"))
        return "".join(f"\nrank {file.stem}:\n{file.read_text()}" for file in files)

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._folder.cleanup()


class _OnHost(pickle.Pickler):
    """The test's own process uses no card."""

    @classmethod
    def dumps(cls, value):
        cls(stream := io.BytesIO()).dump(value)
        return stream.getvalue()

    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _serve(kind, rank, size, port, folder, pipe):
    from lightning.pytorch.utilities import rank_zero_only

    from shardtrain.comm import algorithms, real

    if kind == "native":
        real.Pairwise = algorithms.NativeOnGloo
    if kind in ON_CUDA:
        torch.cuda.set_device(rank)
        torch.backends.cudnn.allow_tf32 = False
    backend = "nccl" if kind in ON_CUDA else "gloo"
    os.chdir(folder)
    stacks = os.open(f"{rank}.stacks", os.O_WRONLY | os.O_CREAT)
    os.environ.update(
        LOCAL_RANK=str(rank), NODE_RANK="0", WORLD_SIZE=str(size), OMP_NUM_THREADS="1"
    )
    rank_zero_only.rank = rank
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=5)
    )
    while True:
        try:
            timeout, message = pipe.recv()
        except EOFError:
            os._exit(0)
        # On a timer, since a Trainer resets the handlers of all signals.
        faulthandler.dump_traceback_later(0.9 * timeout, file=stacks)
        environment = dict(os.environ)
        try:
            function, args, kwargs = pickle.loads(message)
            reply = _OnHost.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()
        os.environ.clear()
        os.environ.update(environment)
        pipe.send_bytes(reply)
