"""One process per rank, over NCCL or Gloo."""

import ctypes
import math
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardtrain import _torch
from shardtrain.comm import gloo_threads
from shardtrain.comm.algorithms import Native, NativeOnGloo, Pairwise
from shardtrain.comm.hosts import Hosts, trees_of, unpickled
from shardtrain.comm.lockstep import Lockstep
from shardtrain.comm.polled import Polled
from shardtrain.comm.pool import BufferPool
from shardtrain.comm.stage_links import StageLinks
from shardtrain.comm.tags import Event, Priority, Request
from shardtrain.comm.world import (
    HOST_EXCHANGE,
    Counts,
    Member,
    Objects,
    Op,
    Pending,
    Sizes,
    Tag,
    World,
    bytes_of,
)
from shardtrain.patching import patched
from shardtrain.plan.mesh import AMONG_PEERS, SPANS, Axis, Mesh, MeshCoord

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(minutes=30)
# Added to each group's timeout: ours must come first, since it says where each rank was.
GROUP_MARGIN = timedelta(seconds=30)
_SECONDS_FOR_FIRST_CAUSE = 2.0  # Gloo may notice a rank's end before its verdict arrives
_GRADIENT_AXES: tuple[Axis, ...] = (
    "shard",
    "replicate",
    "gradient",
    "expert_shard",
    "expert_gradient",
)
_TYPES_OF_EVERY_BACKEND = {
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
    torch.uint8, torch.int32, torch.int64,
}  # fmt: skip


class RealWorld(World):
    """Owns this rank's process groups. They are not a DeviceMesh's, which may be the default group:
    there a user's collective on one rank could pair up with ours on another."""

    def __init__(
        self, mesh: Mesh, device: torch.device, *, native: bool, timeout: timedelta
    ) -> None:
        self.rank = dist.get_rank()
        self._coord = mesh.coord(self.rank)
        super().__init__(mesh, device, (self._coord,))
        backend = str(dist.get_backend())
        self._fake = backend == "fake"
        self.on_gloo = not self._fake and (device.type == "cpu" or "nccl" not in backend)
        on_gloo = NativeOnGloo if native else Pairwise
        self._algorithms = on_gloo() if self.on_gloo else Native()
        is_tuned = self.on_gloo and not native
        self._making = gloo_threads.never_preempting if is_tuned else nullcontext
        # CUDA's allocator keeps freed blocks itself.
        self.pool = BufferPool(device, recycles=device.type == "cpu" and not self._fake)
        self._timeout = timeout
        self._made: dict[tuple[object, ...], dist.ProcessGroup] = {}
        self._groups = {axis: self._group(axis, "any") for axis in SPANS if mesh.size(axis) > 1}
        # A communicator runs one collective at a time. Gloo's has threads for several.
        self._reducers = self._groups | {
            axis: self._group(axis, "reducing")
            for axis in _GRADIENT_AXES
            if axis in self._groups and not self.on_gloo
        }
        self._connected: set[dist.ProcessGroup] = set()
        self._links: StageLinks | None = None
        if mesh.pipeline > 1 and not self._fake:
            patience = timeout + GROUP_MARGIN
            with self._making():
                self._links = StageLinks(mesh, device, patience, on_gloo=self.on_gloo)
        self._hosts: Hosts | None = None
        if self._groups and not self._fake:
            prefix = f"shardtrain/{self._groups['world'].group_name}"
            store = dist.PrefixStore(prefix, _torch.default_store())
            self._hosts = Hosts(store, self, self.rank, timeout)
            self._locksteps = self._hosts.locksteps
        else:  # for their share of a step's time
            trees = trees_of(mesh, self.rank)
            self._locksteps = {axis: Lockstep(None) for axis in trees}

    def _group(self, axis: Axis, purpose: Literal["any", "reducing"]) -> dist.ProcessGroup:
        key = (self.mesh.groups(axis), purpose)
        if key not in self._made:
            with self._making():
                self._made[key], _ = dist.new_subgroups_by_enumeration(
                    [list(ranks) for ranks in key[0]], timeout=self._timeout + GROUP_MARGIN
                )
        return self._made[key]

    @override
    def close_ring_of_stages(self) -> None:
        if self._links is not None:
            with self._making():
                self._links.close_ring()

    @property
    @override
    def failed(self) -> bool:
        return self._hosts is not None and self._hosts.watchdog.verdict is not None

    @override
    def guard(self, on: bool) -> None:
        if self._hosts is not None:
            self._hosts.watchdog.guarding = on

    @override
    def abandon(self, error: BaseException) -> None:
        if self._hosts is not None:
            self._hosts.abandon(error, self._links.unpaired if self._links else {})

    def close(self) -> None:
        if self._hosts is not None:
            self._hosts.links.close()
        if self.failed:
            # Never freed: a group's destructor waits for collectives that will not finish.
            groups = [*self._made.values(), *(self._links.groups if self._links else ())]
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(groups))
        self._made, self._groups, self._reducers, self._connected = {}, {}, {}, set()
        if self._links is not None:
            self._links.close()

    @property
    @override
    def process_group(self) -> dist.ProcessGroup | None:
        return self._groups.get("shard", dist.group.WORLD if self.mesh.size() == 1 else None)

    @override
    def each(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self._coord, *args)

    @override
    def split(self, value: object) -> list[Any]:
        return [value]

    @override
    def reseed(self, seed: Callable[[MeshCoord], int]) -> None:
        value = seed(self._coord)
        torch.default_generator.manual_seed(value)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(value)

    @override
    def agree(self, tag: str, axis: Axis = "world") -> None:
        if axis == "pipeline" or axis in AMONG_PEERS:
            self._step("pipeline" if axis == "pipeline" else "peers", tag)
        else:
            self._step(self.scope, tag)
            self.meetings += 1

    @override
    def request(self, request: Request, priority: Priority, ask: bool = False) -> None:
        self._step(self.scope, request, priority, ask)

    def _step(self, axis: Axis, event: Event, priority: Priority = (), ask: bool = False) -> None:
        if self._hosts is not None:
            self._hosts.watchdog.check()
        if lockstep := self._locksteps.get(axis):
            lockstep.step(event, priority, ask=ask)

    @override
    def begin_run(self) -> None:
        super().begin_run()
        for voters in self._hosts.voters.values() if self._hosts else ():
            voters.parted = False

    @override
    def begin_step(self, tag: str) -> None:
        for lockstep in self._locksteps.values():
            lockstep.begin(tag)

    @override
    def add_up(self, counts: Counts, tag: str) -> Pending[Counts]:
        axis, ranks = self.scope, self.mesh.size(self.scope)
        if ranks > 1:
            self._begin(HOST_EXCHANGE, axis, tag, 8 * len(counts))
        if self._hosts is None or ranks == 1:
            return Pending.done({key: count * ranks for key, count in counts.items()})
        return Pending(partial(self._hosts.result, self._hosts.channels[axis].start(counts)))

    @override
    def imbalance(self, digest: Any) -> Any:
        return 0 if self._fake else super().imbalance(digest)

    @override
    def gather_objects(self, value: object, tag: str, axis: Axis = "world") -> list[Any]:
        if self.mesh.size(axis := self._scoped(axis)) == 1:
            return [value]
        self.agree(tag, axis)
        return cast(list[Any], self._gather(value, axis))

    @override
    def gather_if_all_ask(self, value: object, axis: Axis) -> list[Any] | None:
        if value is not None:
            return self._gather(value, axis, optional=True)
        if self._hosts is not None:
            self._hosts.channels[axis].skip()
        return None

    def _gather(self, value: object, axis: Axis, *, optional: bool = False) -> list[Any] | None:
        members, data = self.mesh.size(axis), pickle.dumps(value)
        self._count(HOST_EXCHANGE, axis, members * len(data))
        if self._hosts is None:
            return [value] * members
        channel = self._hosts.channels[axis]
        found = self._hosts.result(channel.start({channel.tree.index: data}, optional=optional))
        return None if found is None else unpickled(found)

    @override
    def broadcast_object(self, value: T, tag: str, source: int = 0, axis: Axis = "world") -> T:
        if self.mesh.size(axis := self._scoped(axis)) == 1:
            return value
        self.agree(tag, axis)
        if self._hosts is None:
            self._count(HOST_EXCHANGE, axis, 0)
            return value
        channel = self._hosts.channels[axis]
        sending = channel.tree.index == source
        data = self._hosts.result(channel.start({0: pickle.dumps(value)} if sending else {}))[0]
        self._count(HOST_EXCHANGE, axis, len(data))
        return value if sending else cast(T, pickle.loads(data))

    @property
    @override
    def background(self) -> Objects:
        return super().background if self._hosts is None else self._hosts.background

    @override
    def without_timeout(self) -> AbstractContextManager[None]:
        if self._hosts is None:
            return super().without_timeout()
        return patched(self._hosts.watchdog, "timeout", math.inf)

    def _pending(self, works: Sequence[Any], result: Callable[[], Tensor]) -> Pending[Tensor]:
        def finish() -> Tensor:
            for work in works:
                if self.on_gloo:
                    self._wait_for_gloo(work)
                elif work is not None:
                    work.wait()  # orders the streams; the host goes on
            return result()

        return Pending(finish)

    def _wait_for_gloo(self, work: dist.Work) -> None:
        assert self._hosts is not None
        watchdog, failures = self._hosts.watchdog, []

        def finished(seconds: float) -> bool:
            try:
                return bool(work.wait(timedelta(seconds=seconds)))
            except RuntimeError:
                if not work.is_completed():
                    return False
            try:
                return bool(work.wait())
            except RuntimeError as error:
                failures.append(str(error).splitlines()[0])
                return True

        watchdog.wait(finished)
        if failures:
            cause = f"A collective failed on rank {self.rank}: {failures[0]}"
            watchdog.fail(cause, unless_within=_SECONDS_FOR_FIRST_CAUSE)

    @override
    def _all_gather(self, local: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]:
        if local.dtype not in _TYPES_OF_EVERY_BACKEND:
            dtype, in_bytes = local.dtype, sizes and [size * local.itemsize for size in sizes]
            joined = self._all_gather(bytes_of(local), axis, in_bytes)
            return joined.then(lambda whole: whole.view(dtype) if len(whole) else whole.to(dtype))
        whole = local.new_empty(len(local) * self.mesh.size(axis) if sizes is None else sum(sizes))
        return self._pending(*self._algorithms.all_gather(self._groups[axis], local, whole, sizes))

    @override
    def gather_shards(
        self, flat: Tensor, dtype: torch.dtype, axis: Axis, tag: Tag, sizes: Sizes
    ) -> Pending[Tensor]:
        members, length = self.mesh.size(axis), len(flat)
        if members == 1 or sizes is not None or dtype not in _TYPES_OF_EVERY_BACKEND:
            return super().gather_shards(flat, dtype, axis, tag, sizes)
        self._begin("all_gather", axis, tag, members * length * dtype.itemsize)
        group, whole = self._groups[axis], self.pool.empty(members * length, dtype)
        if (flat.dtype, flat.device) != (dtype, self.device) or flat.is_inference():
            flat = whole.narrow(0, group.rank() * length, length).copy_(flat)  # sent from there
        return self._pending(*self._algorithms.all_gather(group, flat, whole, None))

    @override
    def _reduce_scatter(self, whole: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]:
        if whole.is_complex():  # which this collective, unlike the others, does not take
            doubled = sizes and [2 * size for size in sizes]
            pairs = self._reduce_scatter(torch.view_as_real(whole).view(-1), axis, doubled)
            return pairs.then(lambda own: torch.view_as_complex(own.view(-1, 2)))
        return self._pending(*self._algorithms.reduce_scatter(self._reducers[axis], whole, sizes))

    @override
    def _all_reduce(self, tensor: Tensor, axis: Axis, op: Op) -> Pending[Tensor]:
        return self._pending(*self._algorithms.all_reduce(self._reducers[axis], tensor, op))

    @override
    def _broadcast(self, tensor: Tensor, axis: Axis, source: int) -> Pending[Tensor]:
        work = dist.broadcast(
            bytes_of(tensor), group=self._groups[axis], async_op=True, group_src=source
        )
        return self._pending([work], lambda: tensor)

    @override
    def _all_to_all(
        self, tensor: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[Tensor]:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        work = dist.all_to_all_single(
            result, tensor, list(received), list(sent), self._groups[axis], async_op=True
        )
        return self._pending([work], lambda: result)

    @override
    def _send_receive(
        self, sent: Tensor, to: Member, into: Tensor, source: Member, axis: Axis
    ) -> Pending[Tensor]:
        group = self._groups[axis]
        if group not in self._connected:  # NCCL makes a communicator in a call of all its members
            self._connected.add(group)
            self._broadcast(torch.zeros(1, device=self.device), axis, 0).wait()
        calls = [(dist.isend, sent, to), (dist.irecv, into, source)]
        batch = [
            dist.P2POp(call, tensor, group=group, group_peer=peer)
            for call, tensor, peer in calls
            if peer is not None
        ]
        works = dist.batch_isend_irecv(batch) if batch and not self._fake else []
        return self._in_pairs(works, into)

    @override
    def send_to_stage(self, tensor: Tensor, direction: int) -> Pending[Tensor]:
        self._count("send", "pipeline", tensor.nbytes)
        return self._with_neighbour(tensor, direction, sends=True)

    @override
    def receive_from_stage(self, into: Tensor, direction: int) -> Pending[Tensor]:
        return self._with_neighbour(into, direction, sends=False)

    def _with_neighbour(self, tensor: Tensor, direction: int, *, sends: bool) -> Pending[Tensor]:
        if self._links is None or not tensor.numel():
            return Pending.done(tensor)
        if self.on_gloo and tensor.is_cuda:  # which sends only from the host's memory
            on_host = self._with_neighbour(tensor.cpu(), direction, sends=sends)
            return on_host.then((lambda _: tensor) if sends else tensor.copy_)
        return self._in_pairs(self._links.start(bytes_of(tensor), direction, sends=sends), tensor)

    def _in_pairs(self, works: list[dist.Work], into: Tensor) -> Pending[Tensor]:
        return self._pending(list(map(Polled, works)) if self.on_gloo else works, lambda: into)
