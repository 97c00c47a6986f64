"""The one exchange between hosts that a steady training step makes."""

from typing import Protocol

from shardtrain.comm.world import Counts, Pending, World


class Participant(Protocol):
    """Something that the ranks must agree on in every step, though not at once."""

    def counts(self) -> Counts: ...

    def settle(self, totals: Counts) -> None:
        """Called on every rank at the same point, with all ranks' counts added up."""


class StepExchange:
    """Owns the exchange that is under way. It starts when a backward ends, and goes on behind the
    last reductions and the optimizer. Participants hear each result before the next one starts."""

    def __init__(self, world: World) -> None:
        self.participants: list[Participant] = []
        self._world = world
        self._unsettled: tuple[Pending[Counts], list[Participant]] | None = None

    def start(self, counts: Counts, tag: str) -> Pending[Counts]:
        self.settle()
        for participant in self.participants:
            counts = {**counts, **participant.counts()}
        totals = self._world.add_up(counts, tag)
        self._unsettled = totals, list(self.participants)
        return totals

    def settle(self) -> None:
        if self._unsettled is not None:
            (pending, participants), self._unsettled = self._unsettled, None
            totals = pending.wait()
            for participant in participants:
                participant.settle(totals)

    def reset(self) -> None:
        self.participants, self._unsettled = [], None
