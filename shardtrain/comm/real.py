"""One process per rank, over NCCL or Gloo."""

import atexit
import ctypes
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardtrain import _torch
from shardtrain.comm import gloo_workers
from shardtrain.comm.algorithms import Native, NativeOnGloo, Pairwise
from shardtrain.comm.lockstep import Lockstep
from shardtrain.comm.watch import Watch
from shardtrain.comm.world import Op, Pending, Sizes, World
from shardtrain.plan.mesh import Axis, Mesh, Position

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(minutes=30)
# Added to each group's timeout: ours must come first, since it says where each rank was.
GROUP_MARGIN = timedelta(seconds=30)
_ALL_FAIL_WITHIN = timedelta(seconds=2)
_AXES: tuple[Axis, ...] = ("world", "shard", "replicate", "tensor", "data", "model")
_worlds: dict[tuple[Any, ...], "RealWorld"] = {}


def join_world(
    mesh: Mesh, device: torch.device, *, native: bool = False, timeout: timedelta = DEFAULT_TIMEOUT
) -> "RealWorld":
    """The world on the default process group. Groups are costly, so Trainers share them."""
    key = (dist.group.WORLD, mesh, device, native, timeout)
    if key not in _worlds or _worlds[key].failed:
        leave_at_exit()
        if key in _worlds:
            _worlds[key].close()
        _worlds[key] = RealWorld(mesh, device, native=native, timeout=timeout)
    return _worlds[key]


def leave_at_exit() -> None:
    """Destroy all process groups when the program ends, before the exit handlers so far."""
    atexit.unregister(_leave_worlds)
    atexit.register(_leave_worlds)


def _leave_worlds() -> None:
    failed = any(world.failed for world in _worlds.values())
    while _worlds:
        _worlds.popitem()[1].close()
    if dist.is_initialized() and not failed:
        dist.destroy_process_group()
    gloo_workers.wait_until_idle()


class RealWorld(World):
    """Its groups are its own, not a DeviceMesh's, which may be the default group: there a user's
    collective on one rank could pair up with ours on another."""

    def __init__(
        self, mesh: Mesh, device: torch.device, *, native: bool, timeout: timedelta
    ) -> None:
        super().__init__(mesh, device)
        self.rank = dist.get_rank()
        self._position = mesh.position(self.rank)
        backend = str(dist.get_backend())
        self._fake = backend == "fake"
        self._on_gloo = not self._fake and (device.type == "cpu" or "nccl" not in backend)
        on_gloo = NativeOnGloo if native else Pairwise
        self._algorithms = on_gloo() if self._on_gloo else Native()
        self._timeout = timeout
        self._made: dict[tuple[Any, ...], dist.ProcessGroup] = {}
        self._groups = {axis: self._group(axis, "data") for axis in _AXES if mesh.size(axis) > 1}
        hosts: list[Axis] = [axis for axis in ("world", "tensor") if mesh.size(axis) > 1]
        self._host_groups = {
            axis: self._group(axis, "data" if self._on_gloo else "host") for axis in hosts
        }
        self._locksteps: dict[str, Lockstep] = {}
        for axis in hosts:
            group = self._group(axis, "lockstep")
            ranks = dist.get_process_group_ranks(group)
            self._locksteps[axis] = Lockstep(ranks, partial(self._confirm, group))
        self._watch: Watch | None = None
        if hosts and not self._fake:
            prefix = f"shardtrain/{self._groups['world'].group_name}"
            store = dist.PrefixStore(prefix, _torch.default_store())
            self._watch = Watch(store, self.rank, self._locksteps, timeout)

    def _group(self, axis: Axis, purpose: str) -> dist.ProcessGroup:
        key = (self.mesh.groups(axis), purpose)
        if key not in self._made:
            self._made[key], _ = dist.new_subgroups_by_enumeration(
                [list(ranks) for ranks in key[0]],
                timeout=self._timeout + GROUP_MARGIN,
                backend=None if purpose == "data" or self._fake else "gloo",
            )
        return self._made[key]

    @property
    @override
    def failed(self) -> bool:
        return self._watch is not None and self._watch.failed

    @override
    def guard(self, on: bool) -> None:
        if self._watch is not None:
            self._watch.guarding = on

    @override
    def abandon(self, error: BaseException) -> None:
        if self._watch is None or self.failed:
            return
        # If all ranks stop at the same point, the groups stay good for whoever catches the error.
        count = self._locksteps["world"].count
        counts = torch.tensor([-count, count], device="cpu")  # negative first: unlike any digest
        with suppress(RuntimeError):
            group = self._group("world", "lockstep")
            dist.all_reduce(counts, dist.ReduceOp.MAX, group, async_op=True).wait(_ALL_FAIL_WITHIN)
            if counts.tolist() == [-count, count]:
                return
        self._watch.announce(f"Rank {self.rank} failed with {type(error).__name__}: {error}")

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()
        if self.failed:
            # Never freed: a group's destructor waits for collectives that will not finish.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(self._made.values())))
        self._made, self._groups, self._host_groups, self._locksteps = {}, {}, {}, {}
        self._watch = None

    @property
    @override
    def positions(self) -> Sequence[Position]:
        return (self._position,)

    @property
    @override
    def process_group(self) -> dist.ProcessGroup | None:
        return self._groups.get("shard", dist.group.WORLD if self.mesh.size() == 1 else None)

    @override
    def each(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self._position, *args)

    @override
    def split(self, value: Any) -> list[Any]:
        return [value]

    @override
    def reseed(self, seed: Callable[[Position], int]) -> None:
        value = seed(self._position)
        torch.default_generator.manual_seed(value)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(value)

    @override
    def agree(self, doing: str, axis: Axis = "world") -> None:
        # Data ranks may use different weights inside a unit: tensor peers agree among themselves.
        lockstep = self._locksteps.get("tensor" if axis == "tensor" else "world")
        if lockstep is not None:
            lockstep.step(doing)

    def _confirm(self, group: dist.ProcessGroup, digest: int) -> None:
        if self._watch is not None:
            highest, lowest = self._host_max([digest, -digest], torch.int64, group)
            if highest != -lowest:
                self._watch.explain_disagreement()

    def _host_max(
        self, values: Sequence[int], dtype: torch.dtype, group: dist.ProcessGroup
    ) -> list[int]:
        tensor = torch.tensor(values, dtype=dtype, device="cpu")
        self._wait_on_host(dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True))
        return tensor.tolist()

    def _wait_on_host(self, work: Any) -> None:
        assert self._watch is not None
        self._watch.wait(work)

    @override
    def any_rank(self, flags: Sequence[bool], doing: str) -> list[bool]:
        self.agree(doing)
        if self._watch is None:
            return list(flags)
        return list(map(bool, self._host_max(flags, torch.uint8, self._host_groups["world"])))

    @override
    def gather_objects(self, value: Any, doing: str, axis: Axis = "world") -> list[Any]:
        members = self.mesh.size(axis)
        if members == 1 or self._watch is None:
            return [value] * members
        self.agree(doing, axis)
        group, data = self._host_groups[axis], _pickled(value)
        (longest,) = self._host_max([len(data)], torch.int64, group)
        padded = torch.zeros(members, longest, dtype=torch.uint8, device="cpu")
        own = torch.nn.functional.pad(data, (0, longest - len(data)))
        self._wait_on_host(dist.all_gather(list(padded), own, group, async_op=True))
        return [pickle.loads(row.numpy().tobytes()) for row in padded]

    @override
    def broadcast_object(self, value: T, doing: str, source: int = 0, axis: Axis = "world") -> T:
        if self.mesh.size(axis) == 1 or self._watch is None:
            return value
        self.agree(doing, axis)
        group = self._host_groups[axis]
        sending = group.rank() == source
        data = _pickled(value if sending else None)
        (length,) = self._host_max([len(data) * sending], torch.int64, group)
        data = data if sending else data.new_empty(length)
        self._wait_on_host(dist.broadcast(data, group=group, async_op=True, group_src=source))
        return value if sending else cast(T, pickle.loads(data.numpy().tobytes()))

    def _pending(self, works: Sequence[Any], result: Callable[[], Tensor]) -> Pending[Tensor]:
        def finish() -> Tensor:
            for work in works:
                if self._on_gloo:
                    self._wait_on_host(work)
                elif work is not None:
                    work.wait()  # orders the streams; the host goes on
            return result()

        return Pending(finish)

    @override
    def _all_gather(self, local: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]:
        return self._pending(*self._algorithms.all_gather(self._groups[axis], local, sizes))

    @override
    def _reduce_scatter(self, whole: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]:
        if whole.is_complex():  # which this collective, unlike the others, does not take
            doubled = sizes and [2 * size for size in sizes]
            pairs = self._reduce_scatter(torch.view_as_real(whole).view(-1), axis, doubled)
            return pairs.then(lambda own: torch.view_as_complex(own.view(-1, 2)))
        return self._pending(*self._algorithms.reduce_scatter(self._groups[axis], whole, sizes))

    @override
    def _all_reduce(self, tensor: Tensor, axis: Axis, op: Op) -> Pending[Tensor]:
        return self._pending(*self._algorithms.all_reduce(self._groups[axis], tensor, op))

    @override
    def _broadcast(self, tensor: Tensor, axis: Axis) -> Pending[Tensor]:
        # As bytes, since neither backend takes every dtype.
        data = tensor.view(-1).view(torch.uint8) if tensor.numel() else tensor
        work = dist.broadcast(data, group=self._groups[axis], async_op=True, group_src=0)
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


def _pickled(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
