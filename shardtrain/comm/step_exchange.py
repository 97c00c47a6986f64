"""The one exchange between hosts that a steady training step makes."""

from typing import Protocol

from shardtrain.comm.world import Counts, Pending, World


class Rider(Protocol):
    """Something that the ranks must agree on in every step, though not at once."""

    def counts(self) -> Counts: ...

    def settle(self, totals: Counts) -> None:
        """Called on every rank at the same point, with all ranks' counts added up."""


class StepExchange:
    """Owns the exchange that is under way. It starts when a backward ends, and goes on behind the
    last reductions and the optimizer. Riders hear each result before the next exchange starts."""

    def __init__(self, world: World) -> None:
        self.riders: list[Rider] = []
        self._world = world
        self._unsettled: tuple[Pending[Counts], list[Rider]] | None = None

    def start(self, counts: Counts, doing: str) -> Pending[Counts]:
        self.settle()
        for rider in self.riders:
            counts = {**counts, **rider.counts()}
        totals = self._world.add_up(counts, doing)
        self._unsettled = totals, list(self.riders)
        return totals

    def settle(self) -> None:
        if self._unsettled is not None:
            (pending, riders), self._unsettled = self._unsettled, None
            totals = pending.wait()
            for rider in riders:
                rider.settle(totals)

    def reset(self) -> None:
        self.riders, self._unsettled = [], None
