"""Real Gloo ranks that many tests share, since starting torch costs more than most tests do."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


class RankError(AssertionError):
    pass


class Ranks:
    """`ranks(3, function, *args)` lists what a module-level function returns on three ranks.

    The default process group is up, and Lightning takes the ranks as already launched.
    """

    def __init__(self):
        self._pools = {}

    def __call__(self, size, function, *args, timeout=120, **kwargs):
        if size not in self._pools:
            self._pools[size] = _Pool(size)
        try:
            return self._pools[size].run((function, args, kwargs), timeout)
        except BaseException:
            self._pools.pop(size).close()
            raise

    def alone(self, size, function, *args, timeout=120, backend="gloo", **kwargs):
        """On processes of its own, for a test that ruins its process groups."""
        pool = _Pool(size, backend)
        try:
            return pool.run((function, args, kwargs), timeout)
        finally:
            pool.close()

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


class _Pool:
    def __init__(self, size, backend="gloo"):
        self._folder = tempfile.TemporaryDirectory()
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (backend, rank, size, self._store.port, self._folder.name, theirs)
            self._processes.append(_context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, call, timeout):
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps(call))
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankError(f"after {timeout} s only ranks {sorted(results)} had finished")
            for pipe in ready:
                rank = self._pipes.index(pipe)
                try:
                    succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    raise RankError(f"rank {rank} died") from None
                if not succeeded:
                    raise RankError(f"rank {rank} raised:\n{results[rank]}")
        return [results[rank] for rank in range(len(results))]

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._folder.cleanup()


def _serve(backend, rank, size, port, folder, pipe):
    from lightning.pytorch.utilities import rank_zero_only

    os.chdir(folder)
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
            message = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        environment = dict(os.environ)
        try:
            function, args, kwargs = pickle.loads(message)
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        os.environ.clear()
        os.environ.update(environment)
        pipe.send_bytes(reply)
