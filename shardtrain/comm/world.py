"""The one interface to rank-dependent values and collectives.

Code above it is written once, for all ranks. Whatever depends on the rank goes through `each`, so
the same code runs as one process per rank and as all ranks in one process.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any, Generic, Literal, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from shardtrain.comm.pool import BufferPool
from shardtrain.comm.tags import Priority, Request
from shardtrain.patching import patched
from shardtrain.plan.mesh import Axis, Mesh, MeshCoord

T = TypeVar("T")
R = TypeVar("R")
Tag = str | None
Op = Literal["sum", "max", "min"]
# Elements per member of a group: None when all are equal, else a list (or `each`'s result).
Sizes = Sequence[int] | None
Member = int | None  # a number along an axis (or `each`'s result)
RandomState = tuple[Tensor, Tensor | None]  # of torch's generators on the host and the device
Counts = Mapping[Hashable, int]  # a key that is missing counts 0
HOST_EXCHANGE = "host_exchange"  # among the kinds of collective


class Pending(Generic[T]):
    """The result of a collective that may still be under way."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    @staticmethod
    def done(value: T) -> "Pending[T]":
        return Pending(lambda: value)

    def wait(self) -> T:
        if self._finish is not None:
            self._value = self._finish()
            self._finish = None
        return self._value

    def then(self, function: Callable[[T], R]) -> "Pending[R]":
        return Pending(lambda: function(self.wait()))


class Objects(Protocol):
    """Exchanges of Python values between all ranks."""

    def gather_objects(self, value: T, tag: str) -> list[T]: ...

    def broadcast_object(self, value: T, tag: str) -> T: ...


class Server(Protocol):
    """Does this rank's part in what other ranks request of one model."""

    def serve(self, request: Request) -> bool:
        """False if this rank has no such unit."""


class _Alone:
    """The exchanges of a process that plays every rank."""

    def gather_objects(self, value: T, tag: str) -> list[T]:
        return [value]

    def broadcast_object(self, value: T, tag: str) -> T:
        return value


class World(ABC):
    """The ranks of a job.

    Collectives take contiguous tensors and record no gradient. `tag` says what for ("gathering
    net.blocks.0"): ranks that are doing different things get an error before any data moves. It is
    None only for a collective that follows from an event on which the ranks have already agreed.
    """

    def __init__(self, mesh: Mesh, device: torch.device, coords: Sequence[MeshCoord]) -> None:
        self.mesh = mesh
        self.device = device
        self.coords = coords  # the ranks that this process plays
        self.pool = BufferPool(device, recycles=False)
        # By collective and axis. Bytes are those of the larger of input and output, on one rank.
        self.calls: Counter[tuple[str, Axis]] = Counter()
        self.bytes: Counter[tuple[str, Axis]] = Counter()
        self.servers: WeakValueDictionary[int, Server] = WeakValueDictionary()
        self.wary: set[int] = set()  # servers of which other ranks may yet request more
        self.scope: Axis = "world"  # the ranks that "world" stands for just now
        self.meetings = 0  # events other than requests: every rank has come to these itself
        self.draws_apart = False  # whether peers have random streams of their own just now
        self.warned_at: set[tuple[str, int]] = set()  # lines of the user's
        self._server_numbers = count(1)

    def add_server(self, server: Server) -> int:
        self.servers[number := next(self._server_numbers)] = server
        return number

    def __deepcopy__(self, memo: object) -> "World":
        return self

    def within_stage(self) -> AbstractContextManager[None]:
        """In here the ranks of this stage are on their own, while other stages are elsewhere."""
        return patched(self, "scope", "stage") if self.mesh.pipeline > 1 else nullcontext()

    @property
    def spans_stages(self) -> bool:
        return self.mesh.pipeline > 1 and self.scope == "world"

    def _scoped(self, axis: Axis) -> Axis:
        return self.scope if axis == "world" else axis

    @property
    @abstractmethod
    def process_group(self) -> ProcessGroup | None:
        """The shard axis, for users' own handlers."""

    @abstractmethod
    def each(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(coord, *args)` as each rank, on that rank's plain tensors.

        A tensor, or list of them, in the result is used like any other. Any other result that
        differs between ranks may only be passed back to this class.
        """

    @abstractmethod
    def split(self, value: object) -> list[Any]:
        """The value that each of `coords` has."""

    def agree(self, tag: str, axis: Axis = "world") -> None:  # noqa: B027
        """Raise, here or at a later wait, unless all ranks come to this. Usually free."""

    def request(self, request: Request, priority: Priority, ask: bool = False) -> None:  # noqa: B027
        """Returns when every rank is doing this, for itself or as a service. Usually free.

        With `ask`, it first waits for the others, and serves all their more urgent requests.
        """

    def begin_run(self) -> None:
        """Forget that ranks have entered different units."""
        self.wary.clear()

    def begin_step(self, tag: str) -> None:  # noqa: B027
        """Agree that a step begins, which is expected to go like the last one with this text."""

    # Exchanges between hosts. None of them waits for the device.

    @abstractmethod
    def add_up(self, counts: Counts, tag: str) -> Pending[Counts]:
        """All ranks' sums. It goes on in the background, and need not be waited for."""

    def any_rank(self, flags: Sequence[bool], tag: str) -> list[bool]:
        """For each flag, whether some rank set it."""
        totals = self.add_up({n: flag for n, flag in enumerate(flags) if flag}, tag).wait()
        return [bool(totals.get(number)) for number in range(len(flags))]

    def imbalance(self, digest: Any) -> Any:
        """A count whose sum over all ranks is 0 only if peers have equal digests."""

        def term(at: MeshCoord, digest: int) -> int:
            salted = hash((digest, self.mesh.data_rank(at)))
            is_first = self.mesh.index(at, "peers") == 0
            return salted * (1 - self.mesh.size("peers")) if is_first else salted

        return self.each(term, digest)

    def gather_if_all_ask(self, value: object, axis: Axis) -> list[Any] | None:
        """Every member's value, or None unless all give one. Who gives None does not wait."""
        return None if value is None else self.gather_objects(value, "asking the others", axis)

    @property
    def background(self) -> Objects:
        """For one other thread, whose exchanges must not mix with those of training."""
        return _Alone()

    def without_timeout(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def gather_objects(self, value: object, tag: str, axis: Axis = "world") -> list[Any]:
        """Every member's value, in rank order."""

    @abstractmethod
    def broadcast_object(self, value: T, tag: str, source: int = 0, axis: Axis = "world") -> T:
        """The value of the member numbered `source`."""

    def barrier(self, tag: str) -> None:
        self.any_rank([False], tag)

    def all_gather(
        self, local: Tensor, axis: Axis, tag: Tag, sizes: Sizes = None
    ) -> Pending[Tensor]:
        """Join the members' 1-D tensors. Alone on the axis, this returns `local` itself."""
        if self.mesh.size(axis) == 1:
            return Pending.done(local)
        own = self.split(sizes)[0]
        total = self._numel(local) * self.mesh.size(axis) if own is None else sum(own)
        self._begin("all_gather", axis, tag, total * local.element_size())
        return self._all_gather(local, axis, sizes)

    def gather_shards(
        self, flat: Tensor, dtype: torch.dtype, axis: Axis, tag: Tag, sizes: Sizes
    ) -> Pending[Tensor]:
        """`all_gather` of a unit's weights, which travel as `dtype`. The result counts writes."""
        flat = flat.to(self.device, dtype, copy=flat.is_inference())
        return self.all_gather(flat, axis, tag, sizes)

    def reduce_scatter(
        self, whole: Tensor, axis: Axis, tag: Tag, sizes: Sizes = None
    ) -> Pending[Tensor]:
        """Sum a 1-D tensor, and keep this member's part. With `sizes`, the tensor is used up."""
        if self.mesh.size(axis) == 1:
            return Pending.done(whole)
        self._begin("reduce_scatter", axis, tag, self._numel(whole) * whole.element_size())
        return self._reduce_scatter(whole, axis, sizes)

    def all_reduce(self, tensor: Tensor, axis: Axis, tag: Tag, op: Op = "sum") -> Pending[Tensor]:
        """Reduce in place."""
        if self.mesh.size(axis := self._scoped(axis)) == 1:
            return Pending.done(tensor)
        self._begin("all_reduce", axis, tag, self._numel(tensor) * tensor.element_size())
        return self._all_reduce(tensor, axis, op)

    def broadcast(self, tensor: Tensor, axis: Axis, tag: Tag, source: int = 0) -> Pending[Tensor]:
        """Overwrite with the values of the member numbered `source`."""
        if self.mesh.size(axis := self._scoped(axis)) == 1:
            return Pending.done(tensor)
        self._begin("broadcast", axis, tag, self._numel(tensor) * tensor.element_size())
        return self._broadcast(tensor, axis, source)

    def all_to_all(
        self, tensor: Tensor, axis: Axis, tag: str, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[Tensor]:
        """Send `sent[i]` rows to member `i`, and join the `received[i]` rows that it sends here."""
        if self.mesh.size(axis) == 1:
            return Pending.done(tensor)
        rows = max(sum(self.split(sent)[0]), sum(self.split(received)[0]))
        self._begin(
            "all_to_all", axis, tag, rows * tensor.shape[1:].numel() * tensor.element_size()
        )
        return self._all_to_all(tensor, axis, sent, received)

    def send_receive(
        self, sent: Tensor, to: Member, into: Tensor, source: Member, axis: Axis, tag: Tag
    ) -> Pending[Tensor]:
        """Send to one member, and fill `into` from another. Every member calls it, perhaps with
        None for either. One call does both, since on NCCL two ranks that send first would hang."""
        nbytes = max(self._numel(tensor) * tensor.element_size() for tensor in (sent, into))
        self._begin("send_receive", axis, tag, nbytes)
        return self._send_receive(sent, to, into, source, axis)

    def close_ring_of_stages(self) -> None:  # noqa: B027
        """From now on the first stage comes after the last. Every rank must call this."""

    def send_to_stage(self, tensor: Tensor, direction: int) -> Pending[Tensor]:
        """To the next stage (1) or the one before (-1). Each direction keeps its own order, and
        neither holds up the other."""
        raise NotImplementedError

    def receive_from_stage(self, into: Tensor, direction: int) -> Pending[Tensor]:
        """What a neighbour has sent in this direction. Use the result, which may not be `into`."""
        raise NotImplementedError

    def _numel(self, tensor: Tensor) -> int:
        return int(self.split(tensor)[0].numel())

    def _begin(self, kind: str, axis: Axis, tag: Tag, nbytes: int) -> None:
        if tag is not None:
            self.agree(tag, axis)
        self._count(kind, axis, nbytes)

    def _count(self, kind: str, axis: Axis, nbytes: int) -> None:
        name = self.mesh.first_names[axis]
        self.calls[kind, name] += 1
        self.bytes[kind, name] += nbytes

    @abstractmethod
    def _all_gather(self, local: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]: ...

    @abstractmethod
    def _reduce_scatter(self, whole: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]: ...

    @abstractmethod
    def _all_reduce(self, tensor: Tensor, axis: Axis, op: Op) -> Pending[Tensor]: ...

    @abstractmethod
    def _broadcast(self, tensor: Tensor, axis: Axis, source: int) -> Pending[Tensor]: ...

    @abstractmethod
    def _all_to_all(
        self, tensor: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[Tensor]: ...

    @abstractmethod
    def _send_receive(
        self, sent: Tensor, to: Member, into: Tensor, source: Member, axis: Axis
    ) -> Pending[Tensor]: ...

    def random_state(self) -> RandomState:
        """Each rank's torch generators, as a value for `set_random_state` or the object calls."""
        on_device = self.device.type == "cuda"
        return torch.get_rng_state(), torch.cuda.get_rng_state(self.device) if on_device else None

    def set_random_state(self, state: RandomState) -> None:
        torch.set_rng_state(state[0])
        if state[1] is not None:
            torch.cuda.set_rng_state(state[1], self.device)

    @abstractmethod
    def reseed(self, seed: Callable[[MeshCoord], int]) -> None:
        """Seed each rank's torch generators. `seed` may draw from the rank's CPU generator."""

    @property
    def failed(self) -> bool:
        """True once collectives may have been left unanswered, which ruins the groups."""
        return False

    def own(self, tensor: Tensor) -> Tensor:
        """A tensor with these values that each rank may write for itself."""
        return tensor

    def guard(self, on: bool) -> None:  # noqa: B027
        """While on, this process ends within seconds of another rank's failure, even if stuck."""

    def abandon(self, error: BaseException) -> None:  # noqa: B027
        """Tell the other ranks that this one has failed, unless they all have."""


def concatenated(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, which under the CPU's autocast would refuse any other half type than its own."""
    with torch.autocast("cpu", enabled=False):
        return torch.cat(list(tensors), dim)


def bytes_of(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor, since neither backend takes every dtype."""
    flat = tensor.view(-1)
    if len(flat) == 1:  # which counts as contiguous with any stride
        flat = flat.as_strided((1,), (1,))
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)
