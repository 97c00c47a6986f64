"""Runs with all ranks in this process."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from typing_extensions import override

from shardtrain.comm.simulated import simulate
from shardtrain.dryrun import places
from shardtrain.dryrun.batches import with_tensors
from shardtrain.dryrun.feed import Batches, Reader
from shardtrain.dryrun.job import Job
from shardtrain.dryrun.numerics.mode import EveryRank, SimulatorLimit
from shardtrain.dryrun.numerics.recorder import Record
from shardtrain.dryrun.numerics.reference import Unsharded
from shardtrain.dryrun.numerics.runs import Bench, Ranks, Run
from shardtrain.dryrun.numerics.serving import Server
from shardtrain.dryrun.playing import Playing, one_rank_of
from shardtrain.patching import patched
from shardtrain.plan.mesh import Mesh
from shardtrain.strategy.strategy import ShardedStrategy

_SIGNS_OF_THE_SIMULATOR = (
    *("LocalTensor", "_local_tensor", "LocalIntNode", "SymInt", "symbolic", "sym_node"),
    *("tensor subclass", "data pointer", "invalid python storage", "FakeProcessGroup"),
    "data is not allocated",
)
_RANK_PROPERTIES = {"global_rank", "local_rank", "is_global_zero"}


class _EveryRankAtOnce(Playing):
    """Python runs as rank 0, except while it reads another rank's data."""

    mode: EveryRank

    @property
    @override
    def global_rank(self) -> int:
        return _asked_for_rank(self.mode)

    @property
    @override
    def local_rank(self) -> int:
        return _asked_for_rank(self.mode) if Reader.acting is None else 0

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        rank = 0 if Reader.acting is None else self.mesh.data_rank(Reader.acting.at)
        return {"num_replicas": self.mesh.size("data"), "rank": rank}

    @override
    def setup(self, trainer: Trainer) -> None:
        self.mode.resume()
        super().setup(trainer)

    @override
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.mode.resume()
        return super().load_checkpoint(*args, **kwargs)


class _Sharded(_EveryRankAtOnce, ShardedStrategy):
    pass


class _Reference(_EveryRankAtOnce, Unsharded):
    pass


class _Alone(Playing, Unsharded):
    pass


def _asked_for_rank(mode: EveryRank, group: Any = None) -> int:
    if Reader.acting is not None:
        return Reader.acting.global_rank()
    frame = next(f for f in places.callers() if f.f_code.co_name not in _RANK_PROPERTIES)
    if places.owner(frame) == "user":
        mode.guesses.setdefault(places.place(frame), "rank")
    return 0


class Simulation(Bench):
    def __init__(self, job: Job, steps: int) -> None:
        super().__init__(job, steps)
        self.start(shared=False)

    def start(self, *, shared: bool) -> None:
        self.server = Server(shared=shared)
        self.guesses: dict[str, str] = {}

    @override
    @contextmanager
    def ranks(self, job: Job, *, sharded: bool) -> Iterator[Ranks]:
        if not sharded:
            job = replace(job, mesh=Mesh(shard=job.mesh.size("data")))
        mode, server = EveryRank(job.mesh.size()), self.server
        mode.guesses, mode.instead_of_drawing = self.guesses, self.dropout.keeps_everything

        def new_strategy() -> Any:
            config = job.pinned_config
            strategy = _Sharded(config, **job.strategy_args) if sharded else _Reference(config)
            strategy.mode = mode
            return strategy.play(world)

        def building() -> Any:
            world.reseed(lambda at: 1)  # for the weights that `configure_model` draws
            return mode.paused()

        with (
            simulate(job.mesh, mode) as world,
            mode.answering(world),
            patched(dist, "get_rank", partial(_asked_for_rank, mode)),
        ):
            yield Ranks(
                job.mesh.size(),
                new_strategy,
                partial(server.serve, world),
                share_a_batch=lambda: bool(server.shared or server.alike),
                building=building,
            )

    @override
    def is_own_limit(self, error: Exception) -> bool:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        file = frame.f_code.co_filename
        return (
            isinstance(error, SimulatorLimit)
            or any(sign in f"{error} {file}" for sign in _SIGNS_OF_THE_SIMULATOR)
            or places.raised_by_dry_run(error)
        )

    def alone(self, data_rank: int) -> Run:
        """The unsharded job on one rank's batches, with nothing simulated."""

        def serve(batches: Batches) -> Any:
            return with_tensors(batches.get((data_rank, 0), batches[0, 0]), torch.clone)

        @contextmanager
        def ranks(job: Job, *, sharded: bool) -> Iterator[Ranks]:
            config = replace(job, mesh=Mesh()).pinned_config
            with one_rank_of(Mesh(), 0) as world:
                yield Ranks(1, lambda: _Alone(config).play(world), serve)

        return self.run(ranks, Record(), None)
