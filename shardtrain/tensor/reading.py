"""One read of a sharded tensor's whole value, and the way back for a write to that value."""

from typing import cast

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.errors import ShardingError
from shardtrain.tensor import loans
from shardtrain.tensor.group import Group
from shardtrain.tensor.ledger import Ledger
from shardtrain.tensor.schedule import Schedule
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.slices import join_slices, take_slice
from shardtrain.tensor.store import Store
from shardtrain.tensor.visit import stand_for, visit_of


def is_inside_unit(store: Store) -> bool:
    return store.slot is not None and store.world.attached(Schedule).is_inside(store.slot.group)


Sharded.is_inside_unit = is_inside_unit


def gather_dtype(store: Store) -> torch.dtype | None:
    return store.plan.gather_dtype if store.plan is not None else None


def slice_from(group: Group, number: int, rounded_to: torch.dtype | None) -> Tensor:
    """The group's copy of one tensor: exact, or else in any dtype that rounds to `rounded_to`."""
    exact = rounded_to is None and gather_dtype(group.tensors[number].store) is not None
    return group.slices(exact=exact)[number]


class Read:
    """`tensor` is for computing with. It is `value`, the gathered memory, or a view of it."""

    __slots__ = (
        "__weakref__",
        "group",
        "joined",
        "number",
        "rounded_to",
        "slices",
        "source",
        "store",
        "store_version",
        "tensor",
        "value",
        "version",
    )

    def __init__(self, source: Sharded, *, may_round: bool = False, sliced: bool = False) -> None:
        """With `sliced`, only this tensor rank's slice is read."""
        store = source.store
        self.source, self.store, self.store_version = source, store, store.version
        # This depends on the call alone, not on which copy is held, so a recompute does the same.
        self.rounded_to = _autocast_rounding(store) if may_round else None
        if is_inside_unit(store):
            assert store.slot is not None
            group, number = store.slot
            if _torch.in_backward():
                store.world.attached(Schedule).enter_backward(group)
        else:
            group, number = Group(store.name, [source], lone=True), 0
            store.world.attached(Schedule).reduction.expect_strays()
        self.group, self.number = group, number
        gathered, self.slices = slice_from(group, number, self.rounded_to), group.slices()
        cut = store.layout.cut
        if (
            cut
            and loans.by_store
            and (lent := loans.joined_on_loan(store, self.slices)) is not None
        ):
            gathered.data.copy_(take_slice(lent, store.world, cut, cut.dim, store.name))

        recording = torch.is_grad_enabled()
        if recording and source.lost_history:
            raise ShardingError(
                f"{store.name}, or a tensor made from it, was written in place from one that"
                " requires a gradient, which cannot flow through shards. Write it under"
                " torch.no_grad(), or compute out of place."
            )
        with _torch.without_subclass_handlers():
            recording = recording and source.requires_grad
        value = None
        if recording and source.is_parameter and source is group.tensors[number]:
            value = self._recorded()
        self.value = gathered.detach() if value is None else value
        if self.rounded_to is not None:
            self.value = self.value.to(self.rounded_to)
        self.joined = cut is not None and not sliced
        if cut is not None and not sliced:
            with torch.inference_mode(False), torch.set_grad_enabled(value is not None):
                self.value = join_slices(self.value, store.world, cut, cut.dim, store.name)
        if group.lone:
            group.release()
        if recording and value is None:  # a leaf that is not a parameter
            self.value = stand_for(self.value, source)
        self.version = self.value._version
        self.tensor = self.value if store.on_read is None else store.on_read(self.value)

    def _recorded(self) -> Tensor:
        visit = visit_of(self.group, self.slices)
        if self.number not in visit.recorded:  # unfrozen or assigned since its unit was entered
            self.group.visit = None
            visit = visit_of(self.group, self.slices)
        return visit.use(self.number)

    def refresh(self) -> None:
        """Bring the value up to date, for the sake of views of it that the user has kept."""
        if loans.by_store:
            loans.settle([self.store])
        # Whether anything was written through an address, a rank knows of its own elements only.
        unsure = self.store.address_was_lent and not is_inside_unit(self.store)
        if unsure or self.store_version != self.store.version:
            self.store_version = self.store.version
            self.value.data.copy_(whole_value(Sharded(self.store)))
        self.version = self.value._version

    def write_back(self, *, random: bool) -> None:
        store, value = self.store, self.value
        if value.shape != store.layout.shape:
            raise ShardingError(f"The shape of {store.name} cannot change once it is sharded.")
        if value.requires_grad and not self.source.requires_grad:
            self.source.lost_history = True
        if not random:
            store.world.attached(Ledger).note(store.name, value)
        # Ranks have their own seeds, and parts of different draws are not, say, orthogonal. Inside
        # a unit only random writes communicate, since ranks may use different weights there.
        if random or not is_inside_unit(store):
            data = value.data.to(store.world.device)
            value.data.copy_(store.world.broadcast(data, "world", f"writing {store.name}").wait())
        still_good = self.group.holds(self.slices) and not self.joined
        store.write(value)
        if still_good:
            self.group.stale = False
        self.store_version, self.version = store.version, value._version


def _autocast_rounding(store: Store) -> torch.dtype | None:
    dtype, device = gather_dtype(store), store.world.device.type
    rounds = (
        dtype and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype
    )
    return dtype if rounds else None


def whole_value(tensor: Sharded) -> Tensor:
    """The exact whole value as a plain tensor, not to be written. Every rank must call this."""
    with torch.no_grad():
        return cast(Tensor, Read(tensor).value)
