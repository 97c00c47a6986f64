"""The job's batches for each rank: read once, and handed to every run alike."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader

from shardtrain import _torch
from shardtrain.dryrun.batches import all_equal, tensors_in, with_tensors
from shardtrain.dryrun.job import seed_all
from shardtrain.patching import patched
from shardtrain.plan.mesh import Mesh, MeshCoord

Seat = tuple[int, int]  # data rank and tensor rank, which mean the same on the reference's mesh
Batches = dict[Seat, Any]
SEARCHED = 16  # batches, for the largest


class Reader:
    """One rank's view of the world while its loaders are built and read."""

    acting: "Reader | None" = None

    def __init__(self, mesh: Mesh, at: MeshCoord) -> None:
        self.mesh, self.at = mesh, at
        self.asked_for_rank = False
        self._random: Any = None

    def global_rank(self) -> int:
        self.asked_for_rank = True
        return self.mesh.rank(self.at)

    @contextmanager
    def act(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_torch.without_modes())
            stack.enter_context(patched(Reader, "acting", self))
            stack.enter_context(patched(dist, "get_rank", lambda group=None: self.global_rank()))
            stack.callback(_set_random_state, _random_state())
            if self._random is None:
                seed_all(1 + self.mesh.data_rank(self.at))
            else:
                _set_random_state(self._random)
            yield
            self._random = _random_state()


def _random_state() -> Any:
    return torch.default_generator.get_state(), random.getstate(), np.random.get_state()


def _set_random_state(state: Any) -> None:
    torch.default_generator.set_state(state[0])
    random.setstate(state[1])
    np.random.set_state(state[2])


class _Pass:
    """One rank's pass over one loader, read as far as any run has come."""

    def __init__(self, reader: Reader, loader: Any, epoch: int) -> None:
        self._reader, self.read = reader, list[Any]()
        self._error: Exception | None = None
        with reader.act():
            _set_sampler_epoch(loader, epoch)
            self._iterator: Iterator[Any] | None = iter(loader)

    def has(self, index: int) -> bool:
        while self._iterator is not None and len(self.read) <= index:
            if self._error is not None:
                raise self._error
            with self._reader.act():
                try:
                    self.read.append(next(self._iterator))
                except StopIteration:
                    self._iterator = None
                except Exception as error:  # every run must meet it, and the iterator is spent
                    self._error = error
        return index < len(self.read)


class Source:
    """One of the job's loaders, as each rank would build it."""

    def __init__(self, mesh: Mesh, build: Callable[[Reader], Any], seats: list[Seat]) -> None:
        self._mesh, self._build = mesh, build
        self._loaders: dict[Seat, tuple[Reader, Any]] = {}
        self._passes: dict[tuple[Seat, int], _Pass] = {}
        self._seats = seats
        self._data_seats = [seat for seat in seats if seat[1] == seats[0][1]]
        self.lengths = [sized_len(self._loader(seat)[1]) for seat in self._data_seats]
        self.staggered = False

    def _loader(self, seat: Seat) -> tuple[Reader, Any]:
        if seat not in self._loaders:
            reader = Reader(self._mesh, self._mesh.coord(seat[0] * self._mesh.tensor + seat[1]))
            self._loaders[seat] = reader, self._build(reader)
        return self._loaders[seat]

    def _pass(self, seat: Seat, epoch: int) -> _Pass:
        if (seat, epoch) not in self._passes:
            self._passes[seat, epoch] = _Pass(*self._loader(seat), epoch)
        return self._passes[seat, epoch]

    def largest(self, epoch: int, index: int) -> Batches | None:
        """For one rank, the largest of its first batches in place of each."""
        own = self._pass(self._seats[0], epoch)
        if not own.has(index):
            return None
        own.has(SEARCHED - 1)
        found = max(
            [own.read[index], *own.read[:SEARCHED]],
            key=lambda batch: sum(tensor.numel() for tensor in tensors_in(batch)),
        )
        return {self._seats[0]: found}

    def batches(self, epoch: int, index: int) -> Batches | None:
        first = self._pass(self._seats[0], epoch)
        if not first.has(index):
            return None
        if not self.staggered:
            # Peers read for themselves only if they could tell each other apart.
            peers_differ = self._loader(self._seats[0])[0].asked_for_rank
            seats = self._seats if peers_differ else self._data_seats
            passes = {seat: self._pass(seat, epoch) for seat in seats}
            found = {s: (p if p.has(index) else first).read[index] for s, p in passes.items()}
            if (epoch, index) != (0, 0) or len(found) == 1 or not all_equal(list(found.values())):
                return found
            self.staggered = len(self._data_seats) > 1
        first.has(index + len(self._data_seats) - 1)
        return {seat: first.read[(index + seat[0]) % len(first.read)] for seat in self._data_seats}


@dataclass(eq=False)
class _Replay:
    """What the Trainer takes for the loader."""

    source: Source
    epoch: Callable[[], int]
    pick: Callable[[Source, int, int], Batches | None]
    serve: Callable[[Batches], Any]

    def __iter__(self) -> Iterator[Any]:
        epoch, index = self.epoch(), 0
        while (batches := self.pick(self.source, epoch, index)) is not None:
            yield self.serve(batches)
            index += 1

    def __len__(self) -> int:
        if (length := self.source.lengths[0]) is None:
            raise TypeError("The loader has no length.")
        return length


class Feed:
    def __init__(self, *, largest: bool = False) -> None:
        self._pick = Source.largest if largest else Source.batches
        self.sources: dict[RunningStage, list[Source]] = {}
        self._shapes: dict[RunningStage, Any] = {}  # what the first rank's hook returned
        self._generators: dict[torch.Generator, Tensor] = {}

    def attach(self, trainer: Any, serve: Callable[[Batches], Any]) -> None:
        """`serve` makes the Trainer's batch from the ranks', which it must leave unchanged."""
        loops = {
            RunningStage.TRAINING: (trainer.fit_loop, lambda: trainer.current_epoch),
            RunningStage.VALIDATING: (trainer.fit_loop.epoch_loop.val_loop, lambda: 0),
        }
        for stage, (loop, epoch) in loops.items():
            origin = loop._data_source
            replay = partial(_Replay, epoch=epoch, pick=self._pick, serve=serve)
            origin.dataloader = partial(self._request, trainer, stage, origin.dataloader, replay)

    def close(self) -> None:
        """Stop the loaders' workers, and rewind generators that training will use."""
        self.sources, self._shapes = {}, {}
        for generator, state in self._generators.items():
            generator.set_state(state)

    def _request(self, trainer: Any, stage: RunningStage, hook: Any, replay: Any) -> Any:
        if stage not in self.sources:
            self._open(trainer, stage, hook)
        given = self._shapes[stage]
        combined = copy.copy(_combined(given))
        combined.flattened = [replay(source) for source in self.sources[stage]]
        return combined if isinstance(given, CombinedLoader) else combined.iterables

    def _open(self, trainer: Any, stage: RunningStage, hook: Callable[[], Any]) -> None:
        world, built = trainer.strategy.world, dict[MeshCoord, Any]()

        def request(reader: Reader) -> Any:
            if reader.at not in built:
                with reader.act():
                    built[reader.at] = hook()
            return built[reader.at]

        def build(number: int, reader: Reader) -> Any:
            loader = _combined(request(reader)).flattened[number]
            reader.asked_for_rank |= first.asked_for_rank
            with reader.act():
                shuffle = stage == RunningStage.TRAINING and not trainer.overfit_batches
                loader = trainer._data_connector._prepare_dataloader(loader, shuffle, stage)
            return self._tamed(loader, alone=len(world.coords) == 1)

        mesh = world.mesh
        first = Reader(mesh, world.coords[0])
        self._shapes[stage] = request(first)
        seats = [(mesh.data_rank(at), at.tensor) for at in world.coords]
        count = len(_combined(self._shapes[stage]).flattened)
        self.sources[stage] = [Source(mesh, partial(build, n), seats) for n in range(count)]

    def _tamed(self, loader: Any, alone: bool) -> Any:
        """Many ranks' workers would swamp one machine. Some datasets need theirs, though."""
        if not isinstance(loader, DataLoader):
            return loader
        if loader.generator is not None:
            self._generators.setdefault(loader.generator, loader.generator.get_state())
        loader = copy.copy(loader)
        vars(loader).update(pin_memory=False, persistent_workers=False)
        if loader.worker_init_fn is None:
            vars(loader).update(num_workers=0, prefetch_factor=None, timeout=0)
        elif not alone:
            vars(loader).update(num_workers=min(loader.num_workers, 1))
        return loader


def _combined(loaders: Any) -> CombinedLoader:
    return loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)


def own_batch(batches: Batches) -> Any:
    """For a process that plays one rank."""
    (batch,) = batches.values()
    return with_tensors(batch, torch.clone)
