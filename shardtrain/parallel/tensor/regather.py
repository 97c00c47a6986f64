"""Under sequence parallelism, a column split saves its own positions and gathers them again."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from math import prod
from typing import cast
from weakref import WeakMethod

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import Pending
from shardtrain.tensor.sequence.split import Split


class Regather:
    """Owns this rank's part of one input, and in backward the whole until its last layer has it."""

    def __init__(self, local: Tensor, split: Split) -> None:
        self._local, self._version, self._split = local.detach(), _torch.version_of(local), split
        self._whole: Pending[Tensor] | None = None
        self._layers = self._waiting = 0

    def in_place_of(self, whole: Tensor) -> AbstractContextManager[None]:
        if _torch.saved_tensor_hooks_in_force() or not _torch.saved_tensor_hooks_allowed():
            return nullcontext()  # a checkpoint saves nothing anyway
        return self.replacing(whole)

    @contextmanager
    def replacing(self, whole: Tensor) -> Iterator[None]:
        wholes = [whole]  # autograd keeps the hooks, which must let go of it

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            is_all = prod(tensor.shape) == prod(wholes[0].shape) and tensor.is_contiguous()
            if not (
                is_all and wholes[0].is_contiguous() and _torch.shares_storage(tensor, wholes[0])
            ):
                return partial(Tensor.detach, tensor.detach())
            self._layers += 1
            return partial(self._again, tensor.shape)

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
                yield
        finally:
            wholes.clear()

    def overlap_with(self, product: Tensor) -> None:
        """The gather is then under way during the backward of this later product."""
        if self._layers and product.grad_fn is not None:
            # A backward frees what was saved, but not hooks.
            product.grad_fn.register_prehook(partial(_if_alive, WeakMethod(self._start)))

    @torch.compiler.disable
    def _start(self) -> None:
        if self._whole is None:
            self._whole, self._waiting = self._split.start_joining(self._local), self._layers

    @torch.compiler.disable
    def _again(self, shape: torch.Size) -> Tensor:
        if _torch.version_of(self._local) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an"
                " inplace operation: the input of a column split."
            )
        self._start()
        whole = cast(Pending[Tensor], self._whole)
        self._waiting -= 1
        self._whole = whole if self._waiting else None
        return whole.wait().reshape(shape)


def _if_alive(method: WeakMethod[Callable[[], None]], gradients: object) -> None:
    if (call := method()) is not None:
        call()
