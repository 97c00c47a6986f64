"""Catches an optimizer that works on memory from which nothing reaches the shards."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.tensor.loans import Audit
from shardtrain.tensor.sharded import Sharded

# Some optimizers only gather statistics in their first steps.
_IDLE_STEPS, _IDLE_STEPS_OF_A_WHOLE_RUN = 32, 2
_CURE = (
    "A sharded weight shares no memory with other tensors, and a copy or pointer taken earlier does"
    " not follow it. Write each step's result with p.copy_(...) or another in-place operation on p."
)


class LostWrites:
    """Owns the count of one optimizer's steps that should have written a weight, before any did."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._idle_steps = 0
        self._has_written = False
        self._name = ""

    def before(self, parameters: Sequence[Sharded]) -> None:
        self._before = [(p, p.shard, p.shard.version, p.shard.source_version()) for p in parameters]

    def after(self, optimizer: Optimizer, audit: Audit) -> None:
        """Every rank must call this. It communicates only until the first write."""
        if _torch.is_faking():
            return
        before, self._before = self._before, []
        for parameter, shard, version, source_version in before:
            if parameter.shard is not shard or shard.version != version:
                self._has_written = True
            if parameter.shard is shard and shard.source_version() not in (source_version, None):
                raise ShardingError(
                    f"{type(optimizer).__name__} changed the tensor that was assigned to"
                    f" {shard.name}.data, and so not the weight. {_CURE}"
                )
        # A step that gathered nothing, as when it only accumulates, has written no plain memory.
        if not self._has_written and audit.read:
            self._judge(optimizer, audit)

    def _judge(self, optimizer: Optimizer, audit: Audit) -> None:
        world, groups = self._world, optimizer.param_groups
        due = [
            parameter
            for group in groups
            if group.get("lr") is None or group["lr"] != 0
            for parameter in group["params"]
            if parameter.sharded_grad is not None
        ]
        gradients = [parameter.sharded_grad.shard.local for parameter in due]
        own = world.each(_found, audit.changes, gradients)
        totals = world.add_up(
            {n: world.each(lambda at, own, n=n: own[n], own) for n in range(3)},
            "checking an optimizer's step",
        ).wait()
        self._has_written = bool(totals[0])
        if self._has_written or not totals[1] or totals[2]:
            return
        self._idle_steps += 1
        self._name = f"{type(optimizer).__name__} has not changed {due[0].shard.name}"
        if self._idle_steps >= _IDLE_STEPS or any(p.shard in audit.read for p in due):
            raise self._error()

    def end_of_run(self) -> None:
        if not self._has_written and self._idle_steps >= _IDLE_STEPS_OF_A_WHOLE_RUN:
            raise self._error()

    def _error(self) -> ShardingError:
        return ShardingError(
            f"{self._name}, or any other weight, in {self._idle_steps} step(s) whose gradients and"
            f" rate were not zero. {_CURE}"
        )


def _found(at: object, changes: list[torch.Tensor], gradients: list[torch.Tensor]) -> list[int]:
    """A write, a gradient that is not zero, and one for which an optimizer may skip its step."""
    return [
        any(changes),
        any(gradient.any() for gradient in gradients),
        not all(gradient.isfinite().all() for gradient in gradients),
    ]
