"""Turns a wait that can never end into an error that says where each rank was.

It works on the links' thread, so it also speaks for a rank that is stuck where Python cannot reach
it, as in `.item()` behind a collective. Ranks that make progress send nothing.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

from shardtrain import _torch
from shardtrain.comm import diagnosis, tags
from shardtrain.comm.diagnosis import Finding
from shardtrain.comm.links import TICK, Links
from shardtrain.comm.lockstep import Lockstep
from shardtrain.comm.tree import Channel, Tree
from shardtrain.errors import OutOfStepError

PARTED = "Ranks took different paths through the code"
# In seconds.
_LONGEST_PAUSE = 4.0  # between a stalled rank's notes to its neighbours
_CROSSED_FOR = 3.0  # a collective that is merely started early is over by then
_SURVEY = 5.0  # for all ranks to answer
_GRACE = 5.0  # for the main thread to notice that the job has failed, before the process is ended
_ABORT = 10.0  # for NCCL to abort


class _Stalled(NamedTuple):
    """A rank's note to its neighbours."""

    axis: str
    events: int
    events_of_all: int  # in the world's lockstep
    collectives: dict[str, int]


class Watchdog:
    """Owns the verdict: the first cause of the job's failure, which reaches every rank.

    Once there is one it stays, and this rank raises it at its next event or wait.
    """

    def __init__(
        self,
        links: Links,
        trees: Mapping[str, Tree],
        locksteps: Mapping[str, Lockstep],
        timeout: timedelta,
    ) -> None:
        self.verdict: str | None = None
        # While true, a rank that is stuck out of our reach is ended when the job fails.
        self.guarding = False
        self.timeout = timeout.total_seconds()
        self._links, self._trees, self._locksteps = links, trees, locksteps
        self._neighbours = trees["world"].neighbours
        self._main_thread = threading.get_ident()
        self._waiting_thread: int | None = None  # on CUDA, backward has a thread of its own
        self._decided = threading.Event()
        self._noticed = False
        self._progress, self._progress_at, self._next_note = 0, time.monotonic(), TICK
        self._survey = Channel(links, trees["world"], "survey")
        self._finding: Finding | None = None
        self._surveyed_at = 0.0
        self._answered: set[int] = set()
        links.handlers.update(
            stalled=self._compare, finding=self._hear_finding, verdict=self._hear_verdict
        )
        links.observers.append(self._look)
        links.on_fault = self._decide

    # On the caller's thread.

    def wait(self, finished: Callable[[float], bool]) -> None:
        """`finished(seconds)` waits at most that long."""
        began = time.monotonic()
        self._waiting_thread = threading.get_ident()
        try:
            while not finished(TICK):
                self.check()
                if time.monotonic() - began > self.timeout:
                    heading = f"Rank {self._links.rank} waited {self.timeout:g} s for the others"
                    cure = (
                        "Every rank must reach a collective, and reading a sharded tensor is one."
                        " If a rank is only slow, raise the strategy's timeout."
                    )
                    self.explain(Finding(heading, cure))
        finally:
            self._waiting_thread = None

    def check(self) -> None:
        if self.verdict is not None:
            self.fail(self.verdict)

    def explain(self, finding: Finding) -> NoReturn:
        """Raise, with where each rank is."""
        self._waiting_thread = threading.get_ident()
        self._links.call(self._begin_survey, finding)
        self.fail(f"{finding.heading}.", unless_within=3 * _SURVEY)

    def fail(self, verdict: str, unless_within: float = 0.0) -> NoReturn:
        """Raise this, or a verdict that comes first."""
        self._decided.wait(unless_within)
        self.announce(verdict)
        raise OutOfStepError(self.verdict)  # with whatever this rank was handling as its context

    def fail_without(self, rank: int) -> NoReturn:
        """After training, the usual cause is a collective that only this rank has reached."""
        if self.guarding:
            self.fail(lost(rank))
        heading = f"{lost(rank)} It never came to this"
        finding = Finding(heading, count=self._locksteps["world"].count)
        self.fail(finding.verdict(self._answer(finding)))

    def announce(self, verdict: str) -> None:
        """End the other ranks' waits, and free this rank's device for whatever cleans up."""
        if self._noticed:
            return
        self._noticed = True
        self._links.call(self._decide, verdict)
        self._decided.wait(_GRACE)
        self.verdict = self.verdict or verdict
        # A stuck collective would block teardown where no signal reaches.
        aborting = threading.Thread(target=_torch.abort_nccl, daemon=True)
        aborting.start()
        aborting.join(_ABORT)
        if aborting.is_alive():
            self._end_process()

    # On the links' thread.

    @property
    def _thread(self) -> int:
        return self._waiting_thread or self._main_thread

    def _look(self) -> None:
        if self.verdict is not None:
            return
        if self._links.lost and self.guarding:
            self._decide(lost(self._links.lost[0]))
        elif self._finding is not None:
            self._give_up_on_survey(self._finding)
        elif (seconds := self._seconds_stalled()) >= self._next_note:
            self._next_note = seconds + min(seconds, _LONGEST_PAUSE)
            if seconds >= _CROSSED_FOR:
                self._tell_neighbours()

    def _seconds_stalled(self) -> float:
        progress, now = sum(step.count for step in self._locksteps.values()), time.monotonic()
        if progress != self._progress:
            self._progress, self._progress_at, self._next_note = progress, now, TICK
        return now - self._progress_at

    def _tell_neighbours(self) -> None:
        """That is enough: wherever ranks differ, two neighbours do."""
        in_our_wait = self._waiting_thread is not None
        started = diagnosis.collectives_started(self._thread, in_our_wait=in_our_wait)
        for axis, lockstep in self._locksteps.items():
            for neighbour in self._trees[axis].neighbours:
                note = _Stalled(axis, lockstep.count, self._locksteps["world"].count, started)
                self._links.send(neighbour, "stalled", note)

    def _compare(self, sender: int, theirs: _Stalled) -> None:
        is_ahead = self._locksteps[theirs.axis].count > theirs.events
        if is_ahead and self._seconds_stalled() >= _CROSSED_FOR:
            if self._locksteps["world"].count < theirs.events_of_all:  # each waits for the other
                self._begin_survey(Finding(PARTED, count=theirs.events_of_all))
            own = _torch.collectives_started(("nccl", "gloo"))
            if any(begun > own.get(name, begun) for name, begun in theirs.collectives.items()):
                heading = (
                    f"Rank {self._links.rank} waits in a collective of the sharded model, and rank"
                    f" {sender} in another one"
                )
                cure = (
                    f"{tags.ANY_CURE} Look for data that ends sooner on some ranks, or for a metric"
                    " or torch.distributed call that only some ranks reach."
                )
                self._begin_survey(Finding(heading, cure))

    def _hear_finding(self, sender: int, finding: Finding) -> None:
        self._answered.add(sender)
        self._begin_survey(finding)

    def _begin_survey(self, finding: Finding) -> None:
        if self._finding is not None or self.verdict is not None:
            return
        self._finding, self._surveyed_at = finding, time.monotonic()
        for neighbour in self._neighbours:
            self._links.send(neighbour, "finding", finding)

        def conclude(survey: Future[Any]) -> None:
            if survey.exception() is None:
                self._decide(finding.verdict(survey.result()))

        concerned = finding.ranks is None or self._links.rank in finding.ranks
        self._survey.start(self._answer(finding) if concerned else {}).add_done_callback(conclude)

    def _answer(self, finding: Finding) -> dict[Any, list[int]]:
        history = self._locksteps[finding.axis].history.copy()
        return {diagnosis.answer(finding, history, self._thread): [self._links.rank]}

    def _give_up_on_survey(self, finding: Finding) -> None:
        """The neighbours of a rank that does not answer speak first."""
        silent = [rank for rank in self._neighbours if rank not in self._answered]
        if time.monotonic() - self._surveyed_at > _SURVEY * (1 if silent else 2):
            others = {("no answer", ""): silent} if silent else {}
            self._decide(finding.verdict(self._answer(finding) | others))

    def _hear_verdict(self, sender: int, verdict: str) -> None:
        self._decide(verdict)

    def _decide(self, verdict: str) -> None:
        if self._decided.is_set():
            return
        for neighbour in self._neighbours:
            self._links.send(neighbour, "verdict", verdict)
        self.verdict = verdict
        self._decided.set()
        timer = threading.Timer(_GRACE, self._end_if_stuck)
        timer.daemon = True
        timer.start()

    def _end_if_stuck(self) -> None:
        # No abort first: that would let the main thread go on, with garbage for results.
        if self.guarding and not self._noticed:
            self._end_process()

    def _end_process(self) -> NoReturn:
        print(f"Rank {self._links.rank} stops. {self.verdict}", file=sys.stderr, flush=True)
        os._exit(1)


def lost(rank: int) -> str:
    return f"Rank {rank} is gone: it was killed, crashed or exited early. See its own output."
