"""Sums over a binary tree of hosts: three connections for each rank, and 2 log2(ranks) rounds."""

from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from shardtrain.comm.links import Links

# The values of equal keys are added with `+`. So keys that differ by rank make a gather.
Terms = Mapping[Hashable, Any]


class LostRank(Exception):
    """Its one argument is the rank."""


class Tree:
    """One rank's place among `ranks`, whose first is the root."""

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self.ranks, self.index = ranks, ranks.index(rank)
        self.parent = ranks[(self.index - 1) // 2] if self.index else None
        self.children = list(ranks[2 * self.index + 1 : 2 * self.index + 3])
        self.neighbours = self.children if self.parent is None else [self.parent, *self.children]


@dataclass
class _Exchange:
    """What has been heard of one so far."""

    future: "Future[Terms | None] | None" = None  # once this rank has come to it
    parts: dict[int, Terms] = field(default_factory=dict)  # this rank's, and its children's sums
    callers: list[int] = field(default_factory=list)


class Channel:
    """A series of exchanges, which all ranks of a tree start in one order.

    They go on in the background, on the links' thread. One that needs a lost rank raises LostRank.
    """

    def __init__(self, links: Links, tree: Tree, name: str) -> None:
        self.tree = tree
        self._links, self._name = links, name
        self._numbered = self._skipped = 0  # on the caller's thread
        self._begun = 0
        self._open: dict[int, _Exchange] = {}
        links.handlers[name] = self._hear
        links.observers.append(self._fail_where_lost)

    def start(self, terms: Terms, *, optional: bool = False) -> "Future[Terms | None]":
        """The sum over all ranks. An `optional` exchange gives None if any rank skips it."""
        future: Future[Terms | None] = Future()
        self._links.call(self._begin, self._numbered, terms, future, optional)
        self._numbered += 1
        return future

    def skip(self) -> None:
        """Pass an optional exchange by. Unless a rank starts it, no other thread even wakes."""
        self._numbered = self._skipped = self._numbered + 1
        if self._open:
            self._links.call(self._decline, self._skipped)

    def _decline(self, end: int) -> None:
        """Always through the queue, and so after whatever was started before the skip."""
        self._begun = max(self._begun, end)
        for number, exchange in list(self._open.items()):
            if number < end and exchange.future is None:
                self._finish(number, None)

    def _begin(
        self, number: int, terms: Terms, future: "Future[Terms | None]", optional: bool
    ) -> None:
        self._decline(number)
        self._begun = number + 1
        self._open.setdefault(number, _Exchange()).future = future
        # Wherever only some ranks take part, one of them is the neighbour of one that does not.
        for neighbour in self.tree.neighbours if optional else ():
            self._links.send(neighbour, self._name, ("call", number, None))
        self._add(number, self._links.rank, terms)

    def _hear(self, sender: int, message: tuple[str, int, Any]) -> None:
        kind, number, terms = message
        if number < self._begun and number not in self._open:
            if kind == "call":
                self._links.send(sender, self._name, ("result", number, None))
        elif kind == "call":
            self._open.setdefault(number, _Exchange()).callers.append(sender)
            if number < (skipped := self._skipped):
                self._links.call(self._decline, skipped)
        elif kind == "part":
            self._add(number, sender, terms)
        else:
            self._finish(number, terms)

    def _add(self, number: int, sender: int, terms: Terms) -> None:
        parts = self._open.setdefault(number, _Exchange()).parts
        parts[sender] = terms
        if len(parts) <= len(self.tree.children):
            return
        total: dict[Hashable, Any] = {}
        for part in parts.values():
            for key, value in part.items():
                total[key] = total[key] + value if key in total else value
        if self.tree.parent is None:
            self._finish(number, total)
        else:
            self._links.send(self.tree.parent, self._name, ("part", number, total))

    def _finish(self, number: int, total: Terms | None) -> None:
        exchange = self._open.pop(number)
        for rank in exchange.callers if total is None else self.tree.children:
            self._links.send(rank, self._name, ("result", number, total))
        if exchange.future is not None:
            exchange.future.set_result(total)

    def _fail_where_lost(self) -> None:
        for rank in self._links.lost:
            for number, exchange in list(self._open.items()):
                if exchange.future and rank in self.tree.neighbours and rank not in exchange.parts:
                    del self._open[number]
                    exchange.future.set_exception(LostRank(rank))
