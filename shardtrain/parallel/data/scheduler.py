"""Decides which groups are whole at each moment: those in use, and the next one.

Every decision follows from events that the ranks have agreed on, so all ranks decide alike.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, cast
from weakref import WeakValueDictionary

import torch

from shardtrain import _torch
from shardtrain.comm.step_exchange import StepExchange
from shardtrain.comm.tags import Entering
from shardtrain.comm.world import World
from shardtrain.parallel.data.group import ParamGroup
from shardtrain.parallel.data.reducer import GradReducer
from shardtrain.tensor.shard import LocalShard


class UnshardScheduler:
    """Owns which of one model's groups are gathered, and knows where forward and backward are.

    Forwards and backwards may come in any order: a backward gathers whatever it does not find.
    """

    def __init__(self, world: World, reduce_dtype: torch.dtype, exchange: StepExchange) -> None:
        self.world = world
        self.groups: WeakValueDictionary[int, ParamGroup] = WeakValueDictionary()
        self.reducer = GradReducer(world, self.groups, reduce_dtype, exchange)
        self.after_forward: list[Callable[[], None]] = []  # the outermost one
        with torch.inference_mode(False):  # a leaf from which each group's reduction hangs
            self.anchor = torch.empty(0, device=world.device, requires_grad=True)
        self.running: list[ParamGroup] = []  # forwards under way, the outermost first
        self._suspended = False
        self._serials = count()
        self._held: list[ParamGroup] = []
        self._kept: set[ParamGroup] = set()  # until their backward
        self._last: ParamGroup | None = None
        self._backward_open = False
        self._entered: set[ParamGroup] = set()  # in this backward

    def add(self, group: ParamGroup) -> None:
        group.serial = next(self._serials)
        self.groups[group.serial] = group

    def is_inside(self, group: ParamGroup) -> bool:
        """Whether reads of its parameters see the gathered copy.

        In backward they all do, since activation checkpointing may rerun any part of a forward.
        """
        return not self._suspended and bool(group.depth or group.pins or _torch.in_backward())

    def enter(self, group: ParamGroup) -> None:
        if _torch.in_backward():
            self.enter_backward(group)
        elif not group.depth and not group.pins and (group.tensors or not self._any_pinned()):
            self._enter_forward(group)
        group.depth += 1
        self.running.append(group)

    def _any_pinned(self) -> bool:
        return any(group.pins for group in self._held)

    def _enter_forward(self, group: ParamGroup) -> None:
        if not self.running:
            self.reset()
        if group is not self._last or group not in self._held:
            self.world.agree(Entering(f"entering {group.name}"))
        if group is not self._last:
            if self._last is not None:
                self._last.after = group
            group.before, self._last = self._last, group
        group.outer = self.running[-1] if self.running else None
        group.wants_rounded = torch.is_autocast_enabled(self.world.device.type)
        if group.after is not None and not group.after.depth:
            group.after.wants_rounded = group.wants_rounded
        if group.keep_for_backward and torch.is_grad_enabled():
            self._kept.add(group)
        self._hold([*self.running, group, group.after])

    def leave(self, *, backward_follows: bool = False) -> None:
        """The copy stays until something else needs the room: the same unit may be next."""
        group = self.running.pop()
        group.depth -= 1
        group.end_loans()
        if self.running or _torch.in_backward():
            return
        if self._last is not None:
            self._last.after = None
        if not backward_follows:
            self._kept.clear()
        self._hold([], spare=[group, self._last] if backward_follows else [])
        for call in self.after_forward:
            call()

    def enter_backward(self, group: ParamGroup) -> None:
        self.open_backward()
        if group.pins or (group in self._entered and group in self._held):
            return
        chain = list(_outermost_first(group))
        for depth, member in enumerate(chain, 1):
            # One at a time: not every rank uses an outer unit's weights before an inner one's.
            if member is group or member not in self._entered:
                self.world.agree(Entering(f"entering the backward of {member.name}"))
                self._entered.add(member)
                self._kept.discard(member)
                self._hold([*self.running, *chain[:depth], member.before], spare=chain)

    def leave_backward(self, group: ParamGroup) -> None:
        """All gradients of one forward of this group have arrived."""
        if not group.lone:
            if group not in self._entered:
                self.enter_backward(group)  # this rank needed no weight, but others may have
            self._entered.discard(group)
            if not group.depth and not group.pins and group in self._held:
                self._held.remove(group)
                group.reshard()
        self.open_backward()
        self.reducer.start(group)

    def open_backward(self) -> None:
        # A backward inside this one, as reentrant checkpointing makes, ends with it.
        if not self._backward_open:
            self._backward_open = True
            if self._any_pinned() or not _torch.accumulates_everywhere():
                self.reducer.expect_strays()
            if self._last is not None:
                self._kept.add(self._last)  # still whole, and next after the root's last layers
            self._forget_recordings()
            _torch.after_backward(self._close_backward)

    def _close_backward(self) -> None:
        self._backward_open = False
        self._entered.clear()
        self.release_idle()
        self._forget_recordings()
        with self.suspending(True):
            self.reducer.finish()

    @contextmanager
    def suspending(self, on: bool) -> Iterator[None]:
        """While on, no read counts as inside its unit."""
        before, self._suspended = self._suspended, on
        try:
            yield
        finally:
            self._suspended = before

    def _forget_recordings(self) -> None:
        for group in self._held:
            group.recorded = None

    def release_idle(self) -> None:
        self._kept.clear()
        self._last = None
        self._hold([], spare=self.running)

    def reset(self) -> None:
        """Start afresh, also after a backward that raised."""
        if self._backward_open:
            self._backward_open = False
            self._entered.clear()
            self.reducer.abandon()
        self.release_idle()

    def pin(self, group: ParamGroup) -> None:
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

    def _hold(
        self, wanted: Sequence[ParamGroup | None], spare: Sequence[ParamGroup | None] = ()
    ) -> None:
        """Gather what is wanted, in that order, after freeing all else that is not spared."""
        held = []
        for group in self._held:
            if group in wanted or group in spare or group.pins or group in self._kept:
                held.append(group)
            else:
                group.reshard()
        self._held = held
        for next_group in wanted:
            if next_group is not None and not next_group.pins:
                if next_group not in held:
                    held.append(next_group)
                next_group.unshard()


def scheduler_of(shard: LocalShard) -> UnshardScheduler:
    return cast(UnshardScheduler, cast(Any, shard.owner).scheduler)  # a `DataParallel`'s


def _outermost_first(group: ParamGroup) -> Iterator[ParamGroup]:
    chain: list[ParamGroup] = []
    member: ParamGroup | None = group
    while member is not None and member not in chain:
        chain.append(member)
        member = member.outer
    return reversed(chain)
