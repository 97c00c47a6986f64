"""The elements behind a sharded tensor. Aliases such as `p.data` share one shard."""

import weakref
from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.plan.layout import Layout, Region
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.plan import ParameterPlan

if TYPE_CHECKING:
    from shardtrain.parallel.data.group import ParamGroup


class Slot(NamedTuple):
    """A parameter's place in the group that gathers it."""

    group: "ParamGroup"
    number: int


class LocalShard:
    __slots__ = (
        "address_was_lent",
        "layout",
        "local",
        "name",
        "on_read",
        "plan",
        "slot",
        "source",
        "steps",
        "version",
        "world",
    )

    def __init__(
        self,
        local: Tensor,
        layout: Layout,
        world: World,
        name: str,
        plan: ParameterPlan | None = None,
    ) -> None:
        self.name = name  # of the parameter that it is, or was computed from
        self.local = local  # 1-D and possibly empty; never requires a gradient
        self.layout = layout
        self.world = world
        self.plan = plan  # only of the parameter itself, not of what is computed from it
        self.slot: Slot | None = None
        self.on_read: Callable[[Tensor], Tensor] | None = None
        self.source: weakref.ref[Tensor] | None = None  # of which `.data =` has made it a copy
        self.version = 0  # counts writes
        self.address_was_lent = False  # native code counts no writes
        self.steps = 0  # counts those by an optimizer

    def like(self, local: Tensor) -> "LocalShard":
        return LocalShard(local, self.layout, self.world, self.name)

    def matches(self, other: "LocalShard") -> bool:
        return self.world is other.world and (
            self.layout is other.layout or self.layout == other.layout
        )

    def source_version(self) -> int | None:
        source = self.source() if self.source else None
        return None if source is None else _torch.version_of(source)

    def changed(self) -> None:
        """Every write must end with this call, or gathered copies go stale unseen."""
        self.version += 1
        if self.slot is not None:
            self.slot.group.stale = True

    def write(self, whole: Tensor) -> None:
        self.world.each(_fill, self.layout, self.local, whole.detach())
        self.changed()


def local_part(whole: Tensor, layout: Layout, world: World) -> Tensor:
    """A copy of this rank's elements of `whole`, which is broadcast to the layout's shape."""

    def take(at: MeshCoord, whole: Tensor) -> Tensor:
        local = torch.empty(layout.local_numel(at), dtype=whole.dtype, device=whole.device)
        _fill(at, layout, local, whole.expand(layout.shape))
        return local

    return cast(Tensor, world.each(take, whole.detach()))


def region_of(local: Tensor, region: Region) -> Tensor:
    """The view of a rank's plain local tensor that holds one box."""
    return local.narrow(0, region.start, prod(region.block)).view(region.block)[region.within.index]


def _fill(at: MeshCoord, layout: Layout, local: Tensor, whole: Tensor) -> None:
    for region in layout.regions(at):
        region_of(local, region).copy_(whole[region.box.index])
