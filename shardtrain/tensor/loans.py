"""Whole values that native code may write. It counts no version, so its writes must be looked for.

Only this rank's elements are compared, on the device, so a loan needs no collective and no wait.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, Self, cast

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import bytes_of
from shardtrain.tensor.shard import LocalShard, local_part

ADDRESSES = [
    getattr(Tensor, name) for name in ("data_ptr", "const_data_ptr") if hasattr(Tensor, name)
]


class Gathered(Protocol):
    """One read of a sharded tensor."""

    shard: LocalShard
    value: Tensor

    @property
    def joined_from(self) -> list[Tensor] | None:
        """The unit's copy, if the value was joined from tensor peers' slices of it."""


class LentAddress(int):
    """Keeps the memory at this address, and its loan, alive."""

    read: Gathered

    def __new__(cls, address: int, read: Gathered) -> Self:
        self = super().__new__(cls, address)
        self.read = read
        return self


@dataclass
class Audit:
    """What happened to the values that were gathered while everything was on loan."""

    read: set[LocalShard] = field(default_factory=set)
    changes: list[Tensor] = field(default_factory=list)  # whether each look found a write


class _Loan:
    """Holds the memory for as long as it is listed, and this rank's bytes as they last were."""

    def __init__(self, read: Gathered) -> None:
        self.read = weakref.ref(read)
        self.has_address = False
        self._shard, self.value = read.shard, read.value.detach()
        self.joined_from = read.joined_from
        self._before = self._own_bytes()

    def _own_bytes(self) -> Tensor:
        shard = self._shard
        local = shard.near(local_part(self.value, shard.layout, shard.world))
        return cast(Tensor, shard.world.each(_as_bytes, local))

    def settle(self) -> None:
        """Only what has changed is written, so later writes to the shard itself stand."""
        before, self._before = self._before, self._own_bytes()
        self._shard.before_write()
        changed = self._shard.world.each(_merge, self._shard.local, before, self._before)
        for audit in audits:
            audit.changes.append(changed)


by_shard: dict[LocalShard, list[_Loan]] = {}
audits: list[Audit] = []


def lend(read: Gathered, *, address: bool = False) -> None:
    """An `address` may outlive its tensor, so that memory stays until the loan is ended."""
    if _torch.is_faking() or not read.value.numel():
        return
    for audit in audits:
        audit.read.add(read.shard)
    with torch.no_grad():
        _drop(list(by_shard), with_addresses=False)
        loans = by_shard.setdefault(read.shard, [])
        if (loan := next((loan for loan in loans if loan.read() is read), None)) is None:
            loans.append(loan := _Loan(read))
        loan.has_address |= address
        read.shard.address_was_lent |= address


@torch.no_grad()
def settle(shards: Iterable[LocalShard]) -> None:
    """Bring what has been written into the shards."""
    for shard in shards:
        for loan in by_shard.get(shard, ()):
            loan.settle()


def joined_on_loan(shard: LocalShard, slices: list[Tensor]) -> Tensor | None:
    """The whole value that was last lent in place of a tensor rank's slice in this unit's copy."""
    found = (loan.value for loan in reversed(by_shard.get(shard, ())) if loan.joined_from is slices)
    return next(found, None)


def end(shards: Iterable[LocalShard]) -> None:
    """Settle, and let go of the memory that nobody holds a tensor or an address object of."""
    if by_shard:
        shards = [shard for shard in shards if shard in by_shard]
        _drop(shards, with_addresses=True)
        settle(shards)


@contextmanager
def auditing() -> Iterator[Audit]:
    """Lend every value that is gathered in here."""
    end(by_shard)
    audits.append(audit := Audit())
    try:
        yield audit
    finally:
        end(by_shard)
        audits.pop()


@contextmanager
def not_auditing() -> Iterator[None]:
    paused, audits[:] = audits[:], []
    try:
        yield
    finally:
        audits[:] = paused


@torch.no_grad()
def _drop(shards: list[LocalShard], *, with_addresses: bool) -> None:
    for shard in shards:
        for loan in list(by_shard[shard]):
            if loan.read() is None and (with_addresses or not loan.has_address):
                loan.settle()
                by_shard[shard].remove(loan)
        if not by_shard[shard]:
            del by_shard[shard]


def _as_bytes(at: object, local: Tensor) -> Tensor:
    return bytes_of(local)


def _merge(at: object, local: Tensor, before: Tensor, now: Tensor) -> Tensor:
    own, changed = _as_bytes(at, local.data), now != before
    with torch.inference_mode(own.is_inference()):
        own.copy_(torch.where(changed, now, own))
    return changed.any()
