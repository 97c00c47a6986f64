"""Keeps ranks from pairing up collectives that do not belong together, at no cost per step.

Every rank learns the same script: which event followed which, last time. A rank whose next event
is the scripted one goes ahead without asking. Any other event needs all ranks to confirm it first,
so a rank that leaves the script alone never starts its collective, and no data is ever swapped.
It waits instead, and `Watch` turns that wait into an error.
"""

from collections import deque
from collections.abc import Callable, Sequence
from hashlib import blake2b

# A host may run a whole step ahead of its GPU, and so of a rank that has stopped.
_REMEMBERED_EVENTS = 4096


class Lockstep:
    def __init__(self, ranks: Sequence[int], confirm: Callable[[int], None]) -> None:
        """`confirm(digest)` returns once all of `ranks` have passed the same digest."""
        self.ranks = ranks
        self.history: deque[tuple[int, str]] = deque(maxlen=_REMEMBERED_EVENTS)
        self.count = 0
        self._confirm = confirm
        self._script: dict[tuple[str, str], str] = {}
        self._last_two = ("", "")

    def step(self, event: str) -> None:
        self.count += 1
        self.history.append((self.count, event))
        if self._script.get(self._last_two) != event:
            digest = blake2b(f"{self.count} {event}".encode(), digest_size=7).digest()
            self._confirm(int.from_bytes(digest))
            self._script[self._last_two] = event
        self._last_two = (self._last_two[1], event)
