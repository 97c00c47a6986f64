"""All ranks in one process, under LocalTensorMode: each tensor holds one value per rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from shardtrain import _torch, trees
from shardtrain.comm.algorithms import COMBINE
from shardtrain.comm.world import (
    Counts,
    Member,
    Op,
    Pending,
    RandomState,
    Sizes,
    World,
    concatenated,
)
from shardtrain.errors import OutOfStepError, ShardingError
from shardtrain.plan.mesh import Axis, Mesh, MeshCoord

T = TypeVar("T")


@dataclass(frozen=True)
class PerRank:
    """A Python value that differs between simulated ranks."""

    values: list[Any]


@contextmanager
def simulate(mesh: Mesh, mode: Any = None) -> Iterator["SimulatedWorld"]:
    """Play every rank of `mesh`, which has one stage. No mode or process group is left behind."""
    if dist.is_initialized():
        raise ShardingError(
            "Ranks cannot be simulated in a process that has a process group. Simulate before"
            " training starts, or in a process of its own."
        )
    _torch.init_fake_process_group(mesh.size())
    try:
        with mode or _torch.LocalTensorMode(mesh.size()) as mode:
            world = SimulatedWorld(mesh, mode)
            with _every_ranks_random_state(world):
                yield world
    finally:
        dist.destroy_process_group()


@contextmanager
def _every_ranks_random_state(world: World) -> Iterator[None]:
    """Activation checkpointing replays dropout from what these two functions save and restore."""
    get_state, set_state = torch.get_rng_state, torch.set_rng_state

    def get_all() -> Tensor:
        state = get_state()
        if not _torch.inside_dispatch_mode():  # the mode itself calls these, once per rank
            return state
        return world.random_state()[0]

    def set_all(new_state: Tensor) -> None:
        if _torch.inside_dispatch_mode():
            world.set_random_state((new_state, None))
        else:
            set_state(new_state)

    def seed_all(seed: int) -> torch.Generator:
        with _torch.without_modes():  # or the mode would take `get_all`'s result for one state
            return manual_seed(seed)

    manual_seed = torch.manual_seed
    torch.manual_seed = torch.random.manual_seed = seed_all
    torch.get_rng_state, torch.set_rng_state = get_all, set_all
    try:
        yield
    finally:
        torch.get_rng_state, torch.set_rng_state = get_state, set_state
        torch.manual_seed = torch.random.manual_seed = manual_seed


class SimulatedWorld(World):
    """Python runs once for all ranks. A collective is arithmetic on their tensors."""

    def __init__(self, mesh: Mesh, mode: Any, stage: int = 0) -> None:
        coords = list(map(mesh.coord, mesh.groups("stage")[stage]))
        super().__init__(mesh, torch.device("cpu"), coords)
        self._mode, self._within = mode, replace(mesh, pipeline=1)
        self.groups = cache(self._within.groups)

    @cached_property
    @override
    def process_group(self) -> dist.ProcessGroup | None:
        return cast(dist.ProcessGroup, dist.new_group(list(self.groups("shard")[0])))

    @override
    def each(self, function: Callable[..., Any], *args: Any) -> Any:
        by_rank = zip(self.coords, *map(self.split, args), strict=True)
        with _torch.without_modes():
            return self.join([function(*own) for own in by_rank])

    @override
    def split(self, value: Any) -> list[Any]:
        if isinstance(value, _torch.LocalTensor):
            return _torch.tensors_by_rank(value)
        if isinstance(value, PerRank):
            return value.values
        if type(value) in (list, tuple) and value:
            return [type(value)(own) for own in zip(*map(self.split, value), strict=True)]
        return [value] * len(self.coords)

    def join(self, values: list[Any]) -> Any:
        """One value that stands for these, one per rank: the inverse of `split`."""
        first = values[0]
        if isinstance(first, Tensor):
            return _torch.local_tensor([value.detach() for value in values])
        if type(first) in (list, tuple) and any(True for _ in trees.leaves(first, Tensor)):
            return type(first)(self.join(list(items)) for items in zip(*values, strict=True))
        return first if all(value == first for value in values) else PerRank(values)

    @override
    def own(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, _torch.LocalTensor):
            return tensor
        return cast(Tensor, self.each(lambda at, shared: shared.clone(), tensor))

    @override
    def random_state(self) -> RandomState:
        states = _torch.random_states_by_rank(self._mode)
        with _torch.without_modes():
            return self.join([states[rank][0].clone() for rank in range(len(states))]), None

    @override
    def set_random_state(self, state: RandomState) -> None:
        for rank, own in enumerate(self.split(state[0])):
            _torch.random_states_by_rank(self._mode)[rank] = (own, {})

    @override
    def reseed(self, seed: Callable[[MeshCoord], int]) -> None:
        def reseeded(at: MeshCoord, state: Tensor) -> Tensor:
            torch.default_generator.set_state(state)
            return torch.default_generator.manual_seed(seed(at)).get_state()

        self.set_random_state((self.each(reseeded, self.random_state()[0]), None))

    @override
    def add_up(self, counts: Counts, tag: str) -> Pending[Counts]:
        return Pending.done({key: sum(self.split(count)) for key, count in counts.items()})

    @override
    def gather_objects(self, value: object, tag: str, axis: Axis = "world") -> list[Any]:
        return [self._from(source, value, axis) for source in range(self._within.size(axis))]

    @override
    def broadcast_object(self, value: T, tag: str, source: int = 0, axis: Axis = "world") -> T:
        return self._from(source, value, axis)

    def _from(self, source: int, value: T, axis: Axis) -> T:
        if self._within.size(axis) == 1 or all(own is value for own in self.split(value)):
            return value
        return cast(T, self._by_group(axis, lambda own: [own[source]] * len(own), value))

    def _by_group(self, axis: Axis, collective: Callable[..., Sequence[Any]], *args: Any) -> Any:
        """`collective` maps the lists of one group's arguments to the list of its results."""
        by_rank = [self.split(arg) for arg in args]
        results: dict[int, Any] = {}
        with _torch.without_modes(), torch.no_grad():
            for group in self.groups(axis):
                own = ([values[rank] for rank in group] for values in by_rank)
                results.update(zip(group, collective(*own), strict=True))
            return self.join([results[rank] for rank in range(len(results))])

    @override
    def _all_gather(self, local: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]:
        return Pending.done(
            self._by_group(axis, lambda own: [concatenated(own) for _ in own], local)
        )

    @override
    def _reduce_scatter(self, whole: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]:
        def collective(wholes: list[Tensor], sizes: list[Sizes]) -> list[Tensor]:
            total = reduce(torch.add, wholes)
            lengths = sizes[0] or [len(total) // len(wholes)] * len(wholes)
            return [part.clone() for part in total.split_with_sizes(list(lengths))]

        return Pending.done(self._by_group(axis, collective, whole, sizes))

    def _overwrite(
        self, tensor: Tensor, axis: Axis, result: Callable[[list[Tensor]], Tensor]
    ) -> Pending[Tensor]:
        def collective(tensors: list[Tensor]) -> list[Tensor]:
            value = result(tensors).clone()
            return [own.copy_(value) for own in tensors]

        tensor = self.own(tensor)
        self._by_group(axis, collective, tensor)
        return Pending.done(tensor)

    @override
    def _all_reduce(self, tensor: Tensor, axis: Axis, op: Op) -> Pending[Tensor]:
        return self._overwrite(tensor, axis, lambda own: reduce(COMBINE[op], own))

    @override
    def _broadcast(self, tensor: Tensor, axis: Axis, source: int) -> Pending[Tensor]:
        return self._overwrite(tensor, axis, lambda own: own[source])

    @override
    def _all_to_all(
        self, tensor: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[Tensor]:
        def collective(tensors: list[Tensor], sent: list[list[int]]) -> list[Tensor]:
            parts = [own.split_with_sizes(sizes) for own, sizes in zip(tensors, sent, strict=True)]
            return [concatenated(arriving) for arriving in zip(*parts, strict=True)]

        return Pending.done(self._by_group(axis, collective, tensor, sent))

    @override
    def _send_receive(
        self, sent: Tensor, to: Member, into: Tensor, source: Member, axis: Axis
    ) -> Pending[Tensor]:
        def collective(
            sent: list[Tensor], to: list[Member], into: list[Tensor], sources: list[Member]
        ) -> list[Tensor]:
            sends = {(member, other) for member, other in enumerate(to) if other is not None}
            receives = {(other, own) for own, other in enumerate(sources) if other is not None}
            if unpaired := sorted(sends ^ receives):
                raise OutOfStepError(
                    f"Members {unpaired[0]} of the {axis} axis do not pair a send with a receive,"
                    " so real ranks would hang."
                )
            for sender, receiver in sends:
                into[receiver].copy_(sent[sender])
            return into

        into = self.own(into)
        self._by_group(axis, collective, sent, to, into, source)
        return Pending.done(into)
