"""Keeps ranks from pairing up collectives that do not belong together, at no cost per step.

Every rank learns the same script from the same events. A rank whose next event is the scripted one
goes ahead without asking. Any other event needs all ranks to confirm it first, so a rank that
leaves the script alone never starts its collective, and no data is ever swapped. It waits instead,
and `Watchdog` turns that wait into an error.
"""

from collections import deque
from collections.abc import Callable

# A host may run a whole step ahead of its GPU, and so of a rank that has stopped.
_REMEMBERED_EVENTS = 4096
_MOST_REPEATS = 4096  # that are told apart, which bounds the script of a loop without steps
Context = tuple[str, str]


class Lockstep:
    """Expects after two events what last followed them, unless it has learnt better for this very
    place in a step: a recompute repeats its forward's events, and then goes another way.

    The third of three equal steps needs no confirmation, however long they are.
    """

    def __init__(self, confirm: Callable[[int, str], None]) -> None:
        """`confirm(count, event)` returns once all ranks have passed the same."""
        self.history: deque[tuple[int, str]] = deque(maxlen=_REMEMBERED_EVENTS)
        self.count = 0
        self._confirm = confirm
        self._context: Context = ("", "")
        self._kind_of_step = ""
        self._repeats: dict[Context, int] = {}  # in this step
        self._latest: dict[Context, str] = {}
        self._learnt: dict[tuple[str, Context, int], str] = {}

    def step(self, event: str) -> None:
        self.count += 1
        self.history.append((self.count, event))
        context = self._context
        repeats = self._repeats[context] = min(self._repeats.get(context, 0) + 1, _MOST_REPEATS)
        place = (self._kind_of_step, context, repeats)
        if (self._learnt.get(place) or self._latest.get(context)) != event:
            self._confirm(self.count, event)
            self._learnt[place] = event
        self._latest[context] = event
        self._context = (context[1], event)

    def begin(self, event: str) -> None:
        """An event from which places are counted anew."""
        self.step(event)
        self._kind_of_step, self._repeats = event, {}
