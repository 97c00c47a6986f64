"""Counts the bytes of every storage from its first use to its end."""

import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf

from torch import Tensor

from shardtrain.comm.world import Pending
from shardtrain.dryrun.capacity.activations import IN_FLIGHT, OTHER, Origin, present_place
from shardtrain.parallel.data.bucket import Bucket
from shardtrain.patching import patched
from shardtrain.trees import Tree

PARTS = ("weights", "gradients", "optimizer_state", "gathered_units", "activations")
HOST_PARTS = ("weights", "gradients", "optimizer_state", "saved_inputs")
_UNSEEN = Origin(IN_FLIGHT)


@dataclass(slots=True)
class Allocation:
    """One storage. Time is counted in allocations."""

    size: int
    born: int
    known: bool  # whether it holds real values
    part: str | None = None
    died: float = inf
    on_host: bool = False
    origin: Origin = _UNSEEN


class MemoryTracker:
    """Keeps every allocation, so that one can be given its part long after the peak."""

    def __init__(self) -> None:
        self._allocations: list[Allocation] = []
        self._live: dict[int, tuple[Allocation, object]] = {}
        self.total = self.peak = self._peak_time = 0
        self.origin_of: Callable[[Tensor], Origin] = lambda tensor: Origin(OTHER)
        self.peak_place = ""
        self._part: str | None = None  # of what is allocated now
        self.on_host = self.pinning = False  # likewise
        self.follows_operands = False  # whether what is computed from the host's tensors is its own
        self.host_total = self.host_peak = self._host_peak_time = 0  # none of it is in the above

    @property
    def now(self) -> int:
        return len(self._allocations)

    def allocation(self, tensor: Tensor) -> Allocation | None:
        entry = self._live.get(id(tensor.untyped_storage()))
        return None if entry is None else entry[0]

    def track(self, tensor: Tensor, *, known: bool = True) -> Allocation:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            allocation = self._allocate(storage.nbytes(), known)
            allocation.origin = self.origin_of(tensor)
            self._live[key] = allocation, weakref.ref(storage, lambda _: self._leave(key))
        return self._live[key][0]

    def reserve(self, size: int) -> Callable[[], None]:
        """Count bytes that no tensor holds, until the result is called."""
        return partial(self._free, self._allocate(size, known=False))

    def _allocate(self, size: int, known: bool) -> Allocation:
        if self.pinning and size:  # torch's allocator rounds up to a power of two
            size = 1 << (size - 1).bit_length()
        allocation = Allocation(size, self.now, known, self._part, on_host=self.on_host)
        self._allocations.append(allocation)
        if self.on_host:
            self.host_total += size
            if self.host_total > self.host_peak:
                self.host_peak, self._host_peak_time = self.host_total, allocation.born
            return allocation
        self.total += size
        if self.total > self.peak:
            self.peak, self._peak_time = self.total, allocation.born
            self.peak_place = present_place()
        return allocation

    def _leave(self, key: int) -> None:
        self._free(self._live.pop(key)[0])

    def _free(self, allocation: Allocation) -> None:
        if allocation.died == inf:
            allocation.died = self.now
            if allocation.on_host:
                self.host_total -= allocation.size
            else:
                self.total -= allocation.size

    @contextmanager
    def labelling_buckets(self) -> Iterator[None]:
        """What gathers and reduces allocate, in any of their steps, is no activation."""
        gather, reduce = Bucket.gather, Bucket.reduce
        as_gathered = patched(self, "_part", "gathered_units")
        as_gradients = patched(self, "_part", "gradients")

        def gathering(*args: Tree, **kwargs: Tree) -> Pending[list[Tensor]]:
            return Pending(as_gathered(as_gathered(gather)(*args, **kwargs).wait))

        def stepping(steps: Generator[None, None, Tree]) -> Generator[None, None, Tree]:
            try:
                while True:
                    yield as_gradients(next)(steps)
            except StopIteration as end:
                return end.value

        with (
            patched(Bucket, "gather", gathering),
            patched(Bucket, "reduce", lambda *args, **kwargs: stepping(reduce(*args, **kwargs))),
        ):
            yield

    def forget_peak(self) -> None:
        self.peak, self._peak_time = self.total, self.now - 1
        self.host_peak, self._host_peak_time = self.host_total, self.now - 1

    def label_lasting(self, born_before: int, part: str) -> None:
        for allocation, _ in list(self._live.values()):
            if allocation.part is None and allocation.born < born_before:
                allocation.part = part

    def peak_parts(self) -> dict[str, int]:
        sizes = self._parts_at(self._peak_time, on_host=False)
        return {part: sizes[part] + sizes[None] * (part == "activations") for part in PARTS}

    def activations_at_peak(self) -> Iterator[tuple[Origin, int]]:
        for allocation in self._allocations[: self._peak_time + 1]:
            if allocation.died > self._peak_time and not (allocation.on_host or allocation.part):
                yield allocation.origin, allocation.size

    def host_peak_parts(self) -> dict[str, int]:
        sizes = self._parts_at(self._host_peak_time, on_host=True)
        named = {part: sizes[part] for part in HOST_PARTS}
        return named | {"temporaries": sizes.total() - sum(named.values())}

    def _parts_at(self, time: int, *, on_host: bool) -> Counter[str | None]:
        sizes: Counter[str | None] = Counter()
        for allocation in self._allocations[: time + 1]:
            if allocation.died > time and allocation.on_host == on_host:
                sizes[allocation.part] += allocation.size
        return sizes

    def labelled(self, part: str) -> AbstractContextManager[None]:
        return patched(self, "_part", part)
