"""The part of a strategy that starts ranks and lets Lightning talk between them."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.rank_zero import rank_zero_only as fabric_rank_zero_only
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from typing_extensions import override

from shardtrain.comm import network
from shardtrain.comm.joining import join_world, refuse_after_abort
from shardtrain.comm.real import GROUP_MARGIN
from shardtrain.comm.world import World
from shardtrain.errors import ConfigError
from shardtrain.plan.config import ShardingConfig
from shardtrain.plan.mesh import Mesh
from shardtrain.strategy import internals, launcher, packages
from shardtrain.strategy.collectives import How, gather_metric, reduce_metric

T = TypeVar("T")
Group = dist.ProcessGroup | None
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
before_leaving: dict[object, Callable[[], None]] = {}  # at exit, while the ranks are still in touch

if TYPE_CHECKING:

    class _EitherParallelStrategy:
        """What the Trainer's and Fabric's have in common."""

        cluster_environment: ClusterEnvironment | None
        parallel_devices: list[torch.device] | None

        @property
        def global_rank(self) -> int: ...
        @property
        def local_rank(self) -> int: ...
        @property
        def node_rank(self) -> int: ...
        @property
        def world_size(self) -> int: ...
        @property
        def is_global_zero(self) -> bool: ...
        def setup_environment(self) -> None: ...
        def all_gather(self, tensor: Tensor, group: Group, sync_grads: bool) -> Tensor: ...

else:
    _EitherParallelStrategy = object


class MeshRanks(_EitherParallelStrategy):
    """Owns the config and the world. It goes ahead of either ParallelStrategy among the bases."""

    def __init__(
        self, config: ShardingConfig, timeout: timedelta | float, backend: str | None
    ) -> None:
        super().__init__()
        self.config = config
        self.num_nodes = 1
        self._timeout = _as_timedelta(timeout)
        self._backend = backend
        self._world: World | None = None
        launcher.follow_launcher()

    @property
    def world(self) -> World:
        assert self._world is not None, "the ranks have not been launched"
        return self._world

    @property
    def mesh(self) -> Mesh:
        if self._world is not None:
            return self._world.mesh
        return self.config.resolve_mesh(self.world_size, self.num_processes)

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        mesh = self.mesh
        return {
            "num_replicas": mesh.size("data"),
            "rank": mesh.data_rank(mesh.coord(self.global_rank)),
        }

    def set_world_ranks(self) -> None:
        if self.cluster_environment is not None:
            self.cluster_environment.set_global_rank(
                self.node_rank * self.num_processes + self.local_rank
            )
            self.cluster_environment.set_world_size(self.num_nodes * self.num_processes)
        for holder in (rank_zero_only, fabric_rank_zero_only):
            vars(holder)["rank"] = self.global_rank

    def _script_launcher(self) -> launcher.Launcher | None:
        """None if there are no other ranks to start."""
        assert self.cluster_environment is not None
        _ = self.mesh  # refuse a wrong one before any process is started
        if self.cluster_environment.creates_processes_externally or self.world_size == 1:
            return None
        return launcher.Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self.set_world_ranks()
        self._world = self._join_world()
        self._world.guard(True)
        launcher.joined()
        atexit.unregister(_leave)
        atexit.register(_leave)  # anew, to run ahead of the handler that closes the worlds

    def _join_world(self) -> World:
        assert self.cluster_environment is not None
        device = self.root_device
        if device.type not in ("cpu", "cuda"):
            raise ConfigError(
                f"trainer.accelerator: sharding runs on cpu or cuda, not {device.type}."
                " Set one of those."
            )
        if not dist.is_initialized() or dist.get_backend() != "fake":
            self._connect(self._backend or ("nccl" if device.type == "cuda" else "gloo"))
        if dist.get_world_size() != self.world_size:
            raise ConfigError(
                f"trainer.devices: this Trainer has {self.world_size} ranks, but the process"
                f" already belongs to a group of {dist.get_world_size()}. Use the same devices and"
                " num_nodes for every Trainer in one script."
            )
        native = self.config.options.collectives == "native"
        return join_world(self.mesh, device, native=native, timeout=self._timeout)

    def _connect(self, backend: str) -> None:
        cluster = self.cluster_environment
        assert cluster is not None
        refuse_after_abort()
        network.allow_connections(self.world_size)
        is_one_node = self.world_size == self.num_processes
        network.choose_interface(None if is_one_node else cluster.main_address)
        try:
            # With `device_id`, each of the many subgroups would be a collective of all ranks.
            internals.init_dist_connection(cluster, backend, timeout=self._timeout + GROUP_MARGIN)
        except RuntimeError as error:
            if "gloo" not in str(error).lower():
                raise
            raise ConfigError(f"The ranks cannot connect: {error}\n{network.advice()}") from None

    @torch.compiler.disable
    def barrier(self, name: str | None = None) -> None:
        if self._world is not None:
            self._world.barrier(f"a barrier ({name})" if name else "a barrier")

    @torch.compiler.disable
    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj if self._world is None else self._world.broadcast_object(obj, "a broadcast", src)

    @torch.compiler.disable
    def reduce(self, tensor: Any, group: Group = None, reduce_op: How = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self._world is None:
            return tensor
        if group not in (None, dist.group.WORLD):
            return internals.sync_ddp_if_available(tensor, group, reduce_op)
        return reduce_metric(tensor, self._world, reduce_op)

    @override
    @torch.compiler.disable
    def all_gather(self, tensor: Tensor, group: Group = None, sync_grads: bool = False) -> Tensor:
        if self._world is None or group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        return gather_metric(tensor, self._world, sync_grads)

    @torch.compiler.disable
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._world is None:
            return decision
        (dissent,) = self._world.any_rank([bool(decision) != all], "agreeing on a decision")
        return dissent != all


class MeshStrategy(MeshRanks, internals.LauncherHook, ParallelStrategy):
    """The ranks of a Trainer, from either of Lightning's packages."""

    is_distributed = True  # without it, Lightning silently leaves out the sampler and `sync_dist`

    @override
    def connect(self, model: LightningModule) -> None:
        packages.adapt(self, model)
        super().connect(model)

    @override
    def make_launcher(self) -> launcher.Launcher | None:
        return self._script_launcher()


def _leave() -> None:
    try:
        for call in list(before_leaving.values()):
            call()
    except Exception:  # Python would print it, and report success
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)


def _as_timedelta(timeout: timedelta | float) -> timedelta:
    if isinstance(timeout, int | float) and not isinstance(timeout, bool):
        timeout = timedelta(seconds=timeout)
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ConfigError(
            f"strategy.timeout: {timeout!r} is not a time. Give a positive number of seconds,"
            " or a timedelta."
        )
    return timeout
