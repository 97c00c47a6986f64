"""Keeps ranks from pairing up collectives that do not belong together, at no cost per step.

Every rank learns the same script from the same events. A rank whose next event is the scripted one
goes ahead without asking. Any other asks for a vote, and hears either every rank's event, or that
one has gone ahead. So all ranks know the same winner, and nobody starts another collective. A rank
that has lost serves the winner if that is a `Request`, and tries again. If it is not, the job ends.
"""

from collections import deque
from collections.abc import Collection
from typing import NoReturn, Protocol

from shardtrain.comm.tags import Event, Priority, Request

# A host may run a whole step ahead of its GPU, and so of a rank that has stopped.
_REMEMBERED_EVENTS = 4096
_MOST_REPEATS = 4096  # that are told apart, which bounds the script of a loop without steps
Context = tuple[Event, Event]
Vote = tuple[Event, Priority]


class Voters(Protocol):
    """The other ranks. For each event, a rank calls either `goes_ahead` with success, or `vote`."""

    def goes_ahead(self, scripted: Event) -> bool:
        """False where another rank may well want something else first."""

    def vote(self, own: Vote) -> Collection[Vote] | None:
        """All ranks' distinct votes, or None if one has gone ahead."""

    def serve(self, request: Request) -> bool:
        """Do this rank's part in another's request, if it can."""

    def fail(self) -> NoReturn: ...


class Lockstep:
    """Owns the series of events, which is the same on every rank, and the script learnt from it.

    It expects after two events what last followed them, unless it has learnt better for this very
    place in a step: a recompute repeats its forward's events, and then goes another way. The third
    of three equal steps needs no vote, however long they are.
    """

    def __init__(self, voters: Voters | None) -> None:
        self.history: deque[tuple[int, Event]] = deque(maxlen=_REMEMBERED_EVENTS)
        self.count = 0
        self._voters = voters
        self._context: Context = ("", "")
        self._kind_of_step = ""
        self._repeats: dict[Context, int] = {}  # in this step
        self._latest: dict[Context, Event] = {}
        self._learnt: dict[tuple[str, Context, int], Event] = {}

    def step(self, event: Event, priority: Priority = (), *, ask: bool = False) -> None:
        """Returns when it is this event's turn on every rank. `ask` votes even if scripted."""
        while True:
            self.count += 1
            self.history.append((self.count, event))
            context = self._context
            repeats = self._repeats[context] = min(self._repeats.get(context, 0) + 1, _MOST_REPEATS)
            place = (self._kind_of_step, context, repeats)
            scripted = self._learnt.get(place) or self._latest.get(context, "")
            winner = self._elect((event, priority), scripted, ask)
            if winner != scripted:
                self._learnt[place] = winner
            self._latest[context] = winner
            self._context = (context[1], winner)
            if winner == event:
                return

    def _elect(self, own: Vote, scripted: Event, ask: bool) -> Event:
        voters, event = self._voters, own[0]
        if voters is None or (event == scripted and not ask and voters.goes_ahead(scripted)):
            return event
        votes = voters.vote(own)
        winner = scripted if votes is None else _winner(votes)
        if winner is None or not (
            winner == event or (isinstance(winner, Request) and voters.serve(winner))
        ):
            voters.fail()
        return winner

    def begin(self, event: str) -> None:
        """An event from which places are counted anew."""
        self.step(event)
        self._kind_of_step, self._repeats = event, {}


def _winner(votes: Collection[Vote]) -> Event | None:
    """Requests go first, since any other event needs every rank to have come to it."""
    requests = [(priority, event) for event, priority in votes if isinstance(event, Request)]
    if requests:
        return min(requests)[1]
    return next(iter(votes))[0] if len(votes) == 1 else None
