"""Decides which groups are whole at each moment: those in use, and the next few."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Literal, Protocol
from weakref import WeakValueDictionary

import torch

from shardtrain import _torch
from shardtrain.comm.step_exchange import StepExchange
from shardtrain.comm.tags import Entering, Request
from shardtrain.comm.world import World
from shardtrain.parallel.data import turns
from shardtrain.parallel.data.group import ParamGroup
from shardtrain.parallel.data.reducer import GradReducer
from shardtrain.parallel.data.turns import Turns
from shardtrain.patching import patched
from shardtrain.plan.plan import Options
from shardtrain.tensor.shard import LocalShard


class HasGroup(Protocol):
    """A unit. That of a deep copy makes its group when it is first asked for it."""

    @property
    def group(self) -> ParamGroup: ...


class UnshardScheduler:
    """Owns which of one model's groups are gathered, and knows where forward and backward are.

    Forwards and backwards may come in any order: a backward gathers whatever it does not find.
    """

    def __init__(self, world: World, options: Options, exchange: StepExchange) -> None:
        self.world, self._prefetch = world, options.prefetch
        self.units: WeakValueDictionary[str, HasGroup] = WeakValueDictionary()
        self._groups: WeakValueDictionary[str, ParamGroup] = WeakValueDictionary()
        self._turns = Turns(world, self._groups, self)
        self.reducer = GradReducer(
            world, self._group_named, self._turns, options.reduce_dtype, exchange
        )
        self.after_forward: list[Callable[[], None]] = []  # the outermost one
        with torch.inference_mode(False):  # a leaf from which each group's reduction hangs
            self.anchor = torch.empty(0, device=world.device, requires_grad=True)
        self.running: list[ParamGroup] = []  # forwards under way, the outermost first
        self._suspended = False
        self._orders = count()
        self._held: list[ParamGroup] = []
        self._kept: set[ParamGroup] = set()  # until their backward
        self._borrowed: set[ParamGroup] = set()  # in this forward
        self._last: ParamGroup | None = None
        self._served: ParamGroup | None = None  # gathered for others, and perhaps next here too
        self._agreed_forward = False  # whether all ranks are in the outermost one
        self._handling: BaseException | None = None  # when that began
        self._backward_open = False
        self._entered: set[ParamGroup] = set()  # in this backward

    def add(self, group: ParamGroup) -> None:
        group.order, group.before_gather = next(self._orders), self._turns.gather
        self._groups[group.name] = group

    def _group_named(self, name: str) -> ParamGroup | None:
        unit = self.units.get(name)
        return self._groups.get(name) if unit is None else unit.group

    def serve(self, request: Request) -> bool:
        """Do this rank's part for the ranks that run a unit now, while this one does not."""
        if (group := self._group_named(request.unit)) is None:
            return False
        if request.action == turns.REDUCE:
            with _torch.outside_transforms():
                self.reducer.serve(group, request.parts)
        elif request.action != turns.LEAVE:
            self._turns.require_same_values(request, group)
            self._serve_read(request.action, group)
        return True

    def _serve_read(self, action: str, group: ParamGroup) -> None:
        group.finish_sending()
        if action in (turns.GATHER, turns.GATHER_ROUNDED):
            self._release_served()
            group.serve_gather(rounded=action == turns.GATHER_ROUNDED)
            self._served = group
        elif action == turns.FORWARD and self.running:
            self._turns.note_forward(group, here=False)
            self._follow(group)  # so that all ranks prefetch alike

    def _release_served(self) -> None:
        group, self._served = self._served, None
        if group is not None and group not in self._held and not group.depth and not group.pins:
            group.reshard()

    def is_inside(self, group: ParamGroup) -> bool:
        """Whether reads of its parameters see the gathered copy.

        In backward they all do, since activation checkpointing may rerun any part of a forward.
        """
        is_pinned = group.pins and not self.world.spans_stages  # other stages have no such copy
        is_running = group.depth or (group.root is not None and group.root.depth)
        return not self._suspended and bool(is_running or is_pinned or _torch.in_backward())

    def borrow(self, group: ParamGroup) -> None:
        """An end is read outside its module. It stays whole from now on, as its root does."""
        if not group.pins and group not in self._borrowed:
            self._borrowed.add(group)
            self._enter_forward(group)
            self._turns.note_forward(group, here=True)
            self._kept.add(group)

    def enter(self, group: ParamGroup) -> None:
        if _torch.in_backward():
            self.enter_backward(group)
        else:
            scheduled = not (group.depth or group.pins) and (
                group.tensors or not self._any_pinned()
            )
            if not self.running:
                self._begin_forward(group, agreed=bool(scheduled))
            if scheduled:
                self._enter_forward(group)
            self._turns.note_forward(group, here=True)
        group.depth += 1
        self.running.append(group)

    def _any_pinned(self) -> bool:
        return any(group.pins for group in self._held)

    def _begin_forward(self, group: ParamGroup, *, agreed: bool) -> None:
        self._agreed_forward, self._handling = agreed, sys.exception()
        self._borrowed.clear()
        if agreed:
            self.reset()
            self.world.agree(Entering(f"entering {group.name}"))
        self._turns.begin_forward(group)

    def _follow(self, group: ParamGroup) -> None:
        if group is not self._last:
            if self._last is not None:
                self._last.after = group
            group.before, self._last = self._last, group

    def _enter_forward(self, group: ParamGroup) -> None:
        if self.running and (group is not self._last or group not in self._held):
            self._turns.enter(group)
        self._follow(group)
        group.outer = self.running[-1] if self.running else None
        group.wants_rounded = torch.is_autocast_enabled(self.world.device.type)
        ahead = _linked(group, "after", self._prefetch)
        for following in ahead:
            if not following.depth:
                following.wants_rounded = group.wants_rounded
        if group.keep_for_backward and torch.is_grad_enabled():
            self._kept.add(group)
        # The last block is the next that a backward needs, and nothing wants its room.
        is_head = group.root is not None and group.is_read_in_backward
        if is_head and self._prefetch and not ahead and torch.is_grad_enabled():
            self._kept.update(_linked(group, "before", 1))
        self._hold([*self.running, group, *ahead])
        self.world.pool.open()  # no idle buffer stays while activations grow

    def leave(self, inner: Collection[ParamGroup], *, backward_follows: bool = False) -> None:
        """The copy stays until something else needs the room: the same unit may be next.

        `inner` are the groups of the units inside the module that ends.
        """
        group = self.running.pop()
        group.depth -= 1
        group.end_loans()
        if _torch.in_backward():
            return
        if not self.running:
            self._turns.end_forward()
        if self._agreed_forward and sys.exception() is self._handling:
            if not self.running and not backward_follows:
                self._turns.meet("ending a forward")
            elif inner and not group.pins:
                self._turns.leave(group, inner)
        if self.running:
            return
        if self._last is not None:
            self._last.after = None
        if not backward_follows:
            self._kept.clear()
            self.world.pool.close()
        self._hold([], spare=[group, self._last] if backward_follows else [])
        for call in self.after_forward:
            call()

    def enter_backward(self, group: ParamGroup) -> None:
        self.open_backward()
        if group.pins or (group in self._entered and group in self._held):
            return
        chain = [*reversed(_linked(group, "outer", sys.maxsize)), group]
        for depth, member in enumerate(chain, 1):
            # One at a time: not every rank uses an outer unit's weights before an inner one's.
            if member is group or member not in self._entered:
                self._turns.enter_backward(member)
                self._entered.add(member)
                self._kept.discard(member)
                ahead = _linked(member, "before", self._prefetch)
                wanted = [*self.running, *chain[:depth], *ahead]
                self._hold([one for one in wanted if one.is_read_in_backward], spare=chain)
                if member not in self._held:  # for the case that it is read after all
                    self._held.append(member)

    def leave_backward(self, group: ParamGroup) -> None:
        """All gradients of one forward of this group have arrived."""
        if not group.lone:
            if group not in self._entered:
                self.enter_backward(group)  # this rank needed no weight, but others may have
            self._entered.discard(group)
            self._turns.note_backward(group)
            if not group.depth and not group.pins and group in self._held:
                self._held.remove(group)
                group.reshard()
        self.open_backward()
        self.reducer.start(group)

    def open_backward(self) -> None:
        # A backward inside this one, as reentrant checkpointing makes, ends with it.
        if not self._backward_open:
            self._backward_open = True
            self.world.pool.open()
            if self._any_pinned() or not _torch.accumulates_everywhere():
                self.reducer.expect_strays()
            if self._last is not None:
                self._kept.add(self._last)  # still whole, and next after the root's last layers
            self.forget_recordings()
            _torch.after_backward(self._close_backward)

    @torch.compiler.disable
    def _close_backward(self) -> None:
        self._backward_open = False
        self._entered.clear()
        self.release_idle()
        self.forget_recordings()
        self._turns.end_backward()
        with self.suspending(True):
            self.reducer.finish()
        self._release_served()

    def suspending(self, on: bool) -> AbstractContextManager[None]:
        """While on, no read counts as inside its unit."""
        return patched(self, "_suspended", on)

    def forget_recordings(self) -> None:
        for group in self._held:
            group.recorded = None

    def release_idle(self) -> None:
        self._kept.clear()
        self._last = None
        self.world.pool.close()
        self._hold([], spare=self.running)

    def reset(self) -> None:
        """Start afresh, also after a backward that raised."""
        if self._backward_open:
            self._backward_open = False
            self._entered.clear()
            self.reducer.abandon()
        self.release_idle()

    def pin(self, group: ParamGroup) -> None:
        if not (group.pins or self.running) and group.tensors and self.world.mesh.size("shard") > 1:
            self.world.agree(f"entering gathered(), for {group.name}")
        self.reducer.expect_strays()
        group.pins += 1
        group.slices()  # waited for now, since the shards may be written before any read
        if group not in self._held:
            self._held.append(group)

    def unpin(self, group: ParamGroup) -> None:
        group.pins -= 1
        if not group.pins and not group.depth:
            self._held.remove(group)
            group.reshard()

    def _hold(self, wanted: Sequence[ParamGroup], spare: Sequence[ParamGroup | None] = ()) -> None:
        """Gather what is wanted, in that order, after freeing all else that is not spared."""
        held = []
        for group in self._held:
            if group in wanted or group in spare or group.pins or group in self._kept:
                held.append(group)
            else:
                group.reshard()
        self._held = held
        for next_group in wanted:
            if not next_group.pins:
                if next_group not in held:
                    held.append(next_group)
                next_group.unshard()
        self._release_served()


def scheduler_of(shard: LocalShard) -> UnshardScheduler:
    scheduler: UnshardScheduler = shard.owner.scheduler  # type: ignore[attr-defined]  # DataParallel
    return scheduler


def _linked(
    group: ParamGroup, link: Literal["outer", "before", "after"], most: int
) -> list[ParamGroup]:
    """The groups that follow it along a link, which leads in a circle if units are used twice."""
    found = {group: None}
    while len(found) <= most and (group := getattr(group, link)) is not None and group not in found:
        found[group] = None
    return list(found)[1:]
