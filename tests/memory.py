"""Counts the bytes of every tensor that is alive, those that only autograd holds included."""

import gc

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._sizes = {}
        self.peak = 0

    def __enter__(self):
        gc.disable()  # memory that only the collector frees is a leak as far as a step can tell
        return super().__enter__()

    def __exit__(self, *error):
        gc.enable()
        return super().__exit__(*error)

    def now(self):
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        return sum(self._sizes.values())

    def take_peak(self):
        peak, self.peak = self.peak, self.now()
        return peak

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is Tensor and tensor.untyped_storage().nbytes() > 4096:
                storage = tensor.untyped_storage()
                self._sizes[StorageWeakRef(storage)] = storage.nbytes()
                self.peak = max(self.peak, self.now())
        return result
