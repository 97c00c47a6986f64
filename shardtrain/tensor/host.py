"""Copies between the card and the host's memory, for `sharding.offload`.

CPU ranks make the same copies, so that they and the dry run execute what a card's rank does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
from torch import Tensor

from shardtrain.comm.world import Pending, World

T = TypeVar("T")


class Transfer:
    """Copies under way. It holds the card's tensors until then, or their memory could be reused."""

    def __init__(self, device: torch.device, held: object) -> None:
        self.event: torch.cuda.Event | None = None
        self._device, self._held = device, held

    def wait_on_card(self) -> None:
        """Later kernels wait for the copies. The host goes on."""
        if self.event is not None:
            torch.cuda.current_stream(self._device).wait_event(self.event)
        self._held = None

    def wait_on_host(self) -> None:
        if self.event is not None:
            self.event.synchronize()
        self.event = self._held = None


class Host:
    """Owns a stream for each direction, so that copies run beside kernels and beside each other.

    A stream first waits for all kernels so far. So it reads finished values, and whatever memory
    it allocates is no longer in use, with no need for `record_stream`.
    """

    def __init__(self, world: World) -> None:
        self.is_stepping = False  # what an optimizer makes now rests on the host
        self._world, self._card = world, world.device
        self._on_cuda = world.device.type == "cuda"
        self._up = torch.cuda.Stream(self._card) if self._on_cuda else None
        self._down = torch.cuda.Stream(self._card) if self._on_cuda else None
        self._last_upload = Transfer(self._card, None)

    def __deepcopy__(self, memo: object) -> "Host":
        return self

    def pinned_like(self, tensor: Tensor) -> Tensor:
        """Without values. Only from and to such memory does a copy leave the host free."""

        def empty(at: object, like: Tensor) -> Tensor:
            return torch.empty_like(like, device="cpu", pin_memory=self._on_cuda)

        return cast(Tensor, self._world.each(empty, tensor))

    def on_card_like(self, tensor: Tensor) -> Tensor:
        def empty(at: object, like: Tensor) -> Tensor:
            return torch.empty_like(like, device=self._card)

        return cast(Tensor, self._world.each(empty, tensor))

    def to_host(self, tensor: Tensor) -> Tensor:
        """At once."""
        return self._moved(tensor, torch.device("cpu"))

    def to_card(self, tensor: Tensor) -> Tensor:
        """At once."""
        return self._moved(tensor, self._card)

    def _moved(self, tensor: Tensor, device: torch.device) -> Tensor:
        if self._on_cuda or not tensor.ndim:
            return tensor.to(device)
        return cast(Tensor, self._world.each(lambda at, own: own.clone(), tensor))

    def download(self, sources: Sequence[Tensor], pinned: Sequence[Tensor]) -> Transfer:
        with self._copying(self._down, list(sources)) as transfer:
            self._world.each(_copy, list(pinned), list(sources))
        return transfer

    def upload_into(self, pinned: Sequence[Tensor], targets: Sequence[Tensor]) -> Transfer:
        with self._copying(self._up, list(targets)) as transfer:
            self._world.each(_copy, list(targets), list(pinned))
        return transfer

    def upload(self, pinned: Tensor, then: Callable[[Tensor], Pending[T]]) -> Pending[T]:
        """`then` follows on the copy's stream, so a collective can start without holding up any
        kernel. The host may write `pinned` only after `finish_uploads`."""
        with self._copying(self._up, None) as transfer:
            self._world.each(_copy, [target := self.on_card_like(pinned)], [pinned])
            started = then(target)
        self._last_upload = transfer

        def finish() -> T:
            transfer.wait_on_card()
            return started.wait()

        return Pending(finish)

    def finish_uploads(self) -> None:
        self._last_upload.wait_on_host()

    @contextmanager
    def _copying(self, stream: "torch.cuda.Stream | None", held: object) -> Iterator[Transfer]:
        transfer = Transfer(self._card, held)
        if stream is None:
            yield transfer
            return
        stream.wait_stream(torch.cuda.current_stream(self._card))
        with torch.cuda.stream(stream):
            yield transfer
        transfer.event = stream.record_event()


def _copy(at: object, targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
