"""The elements behind a sharded tensor. Aliases such as `p.data` share one shard."""

import weakref
from collections.abc import Callable
from math import prod
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.plan.layout import Layout, Region
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.plan import ParameterPlan
from shardtrain.tensor import initialisers

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Slot(Protocol):
    """A parameter's place in the group that gathers it."""

    def holds(self, tensor: Tensor) -> bool:
        """False for an alias, which shares the parameter's shard."""

    def before_write(self) -> None: ...

    def changed(self) -> None: ...

    def replaced(self, whole: Tensor | None) -> None:
        """The parameter has a new shard, whose `whole` value spares a gather if it is at hand."""

    def remove(self) -> None: ...


class Owner(Protocol):
    """Makes one model's sharded tensors whole, and completes their gradients.

    This layer says what an operation means. When values travel is the owner's business.
    """

    world: World
    before_new_role: Callable[[str], None]  # a parameter is about to be frozen, unfrozen or hooked

    def is_inside_unit(self, slot: Slot) -> bool:
        """Whether reads see a copy that is gathered anyway, and so are no collective."""

    def call_gathered(
        self,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        *,
        sliced: bool = False,
        may_round: bool = False,
    ) -> Any:
        """`func` on whole values, or on this tensor rank's slices. Writes reach the shards."""

    def call_below_autograd(self, func: Function, args: Args, kwargs: Kwargs) -> Any: ...

    def whole_value(self, tensor: Tensor) -> Tensor: ...

    def collect_gradients_of(self, parameter: Tensor) -> None: ...

    def add_gradient(self, parameter: Tensor, local: Tensor) -> None:
        """During a backward: this rank's part of a gradient that is averaged already."""

    def complete_gradients(self) -> None:
        """Reduce those that `defer_reduce` holds back."""

    def when_gradients_complete(self, call: Callable[[], object]) -> None: ...


class Style(Protocol):
    """How a kind of parallelism computes with one weight."""

    def on_read(self, whole: Tensor) -> Tensor: ...


class LocalShard:
    """Owns this rank's elements of one tensor, and counts every write to them."""

    def __init__(
        self,
        local: Tensor,
        layout: Layout,
        owner: Owner,
        parameter_name: str,
        plan: ParameterPlan | None = None,
    ) -> None:
        self.parameter_name = parameter_name  # that it is, or was copied or computed from
        self.name = parameter_name  # for messages
        self.local = local  # 1-D and possibly empty; never requires a gradient
        self.layout = layout
        self.owner, self.world = owner, owner.world
        self.plan = plan  # only of the parameter itself, not of what is computed from it
        self.slot: Slot | None = None
        self.style: Style | None = None
        self.source: weakref.ref[Tensor] | None = None  # of which `.data =` has made it a copy
        self.version = 0  # counts writes
        self.address_was_lent = False  # native code counts no writes
        self.steps = 0  # counts those by an optimizer
        initialisers.watch()  # not at import: a process that shards nothing keeps torch as it is

    def like(self, local: Tensor) -> "LocalShard":
        shard = LocalShard(local, self.layout, self.owner, self.parameter_name)
        shard.name = self.name
        return shard

    def take_role_of(self, other: "LocalShard") -> None:
        """From now on it is computed with as `other` is."""
        self.name, self.parameter_name = other.name, other.parameter_name
        self.owner, self.plan, self.style = other.owner, other.plan, other.style

    @property
    def is_inside_unit(self) -> bool:
        return self.slot is not None and self.owner.is_inside_unit(self.slot)

    def matches(self, other: "LocalShard") -> bool:
        return self.world is other.world and (
            self.layout is other.layout or self.layout == other.layout
        )

    def source_version(self) -> int | None:
        source = self.source() if self.source else None
        return None if source is None else _torch.version_of(source)

    def before_write(self) -> None:
        """Every write must begin with this call, since a prefetch may still be reading."""
        if self.slot is not None:
            self.slot.before_write()

    def changed(self) -> None:
        """Every write must end with this call, or gathered copies go stale unseen."""
        self.version += 1
        if self.slot is not None:
            self.slot.changed()

    def write(self, whole: Tensor) -> None:
        self.before_write()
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
