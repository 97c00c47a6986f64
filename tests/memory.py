"""Counts the bytes of every tensor that is alive, those that only autograd holds included."""

import gc
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardtrain.comm import gloo_threads
from shardtrain.comm.algorithms import NativeOnGloo
from shardtrain.comm.real import RealWorld
from shardtrain.patching import patched


@contextmanager
def without_late_workers():
    """Gloo's threads stage an all-gather in a copy, and let go of a collective's tensors, when they
    get to it. A count of bytes must not depend on when that is."""
    wait, all_gather = RealWorld._wait_for_gloo, NativeOnGloo.all_gather

    def wait_for_workers_too(world, work):
        wait(world, work)
        gloo_threads.wait_until_idle(pause=0.002)

    def all_gather_at_once(*args):
        works, result = all_gather(*args)
        for work in works:
            work.wait()
        return works, result

    with (
        patched(RealWorld, "_wait_for_gloo", wait_for_workers_too),
        patched(NativeOnGloo, "all_gather", all_gather_at_once),
    ):
        yield


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._sizes = {}
        self.peak = 0

    def __enter__(self):
        gc.disable()  # memory that only the collector frees is a leak as far as a step can tell
        self._undo = ExitStack()
        self._undo.callback(gc.enable)
        self._undo.enter_context(without_late_workers())
        return super().__enter__()

    def __exit__(self, *error):
        self._undo.close()
        return super().__exit__(*error)

    def now(self):
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        return sum(size for _, size in set(self._sizes.values()))  # a pool's block has two storages

    def take_peak(self):
        peak, self.peak = self.peak, self.now()
        return peak

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is Tensor and tensor.untyped_storage().nbytes() > 4096:
                storage = tensor.untyped_storage()
                self._sizes[StorageWeakRef(storage)] = storage.data_ptr(), storage.nbytes()
                self.peak = max(self.peak, self.now())
        return result
