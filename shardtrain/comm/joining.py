"""The real worlds of this process: shared between Trainers, and left when the program ends."""

import atexit
from datetime import timedelta

import torch
import torch.distributed as dist

from shardtrain.comm import gloo_threads
from shardtrain.comm.real import DEFAULT_TIMEOUT, RealWorld
from shardtrain.errors import ShardingError
from shardtrain.plan.mesh import Mesh

_worlds: dict[tuple[object, ...], RealWorld] = {}


def join_world(
    mesh: Mesh, device: torch.device, *, native: bool = False, timeout: timedelta = DEFAULT_TIMEOUT
) -> RealWorld:
    """The world on the default process group. Groups are costly, so Trainers share them."""
    key = (dist.group.WORLD, mesh, device, native, timeout)
    if key not in _worlds or _worlds[key].failed:
        leave_at_exit()
        if key in _worlds:
            _worlds[key].close()
        _worlds[key] = RealWorld(mesh, device, native=native, timeout=timeout)
    return _worlds[key]


def refuse_after_abort() -> None:
    """Torch would name the next groups as it did the last, and find their dead ids in its store."""
    if not dist.is_initialized() and any(w.failed and not w.on_gloo for w in _worlds.values()):
        raise ShardingError(
            "NCCL was aborted after an earlier failure, so this process cannot train again. Start"
            " the job anew, from its last checkpoint."
        )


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
    gloo_threads.wait_until_idle()
