"""The stages of a pipeline as threads that take turns, under torch's LocalRunnerMode.

That mode's own sends are not copied or checked, and a deadlock or a failed thread hangs it unseen.
So it only switches threads here, and all that stages say to each other goes through mailboxes.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from shardtrain import _torch
from shardtrain.comm import tags
from shardtrain.errors import OutOfStepError

T = TypeVar("T")
_LONGEST_WAIT = 0.1  # seconds; Python handles a signal only between waits


class Stopped(Exception):
    """This stage would wait for one that has failed."""


class Mailboxes:
    """Owns the messages between stages, and knows what each stage is waiting for.

    A stage runs until it needs a message that has not come. So the outcome does not depend on
    which thread wakes first, and when all stages wait, they would have hung on real ranks.
    """

    def __init__(self, stages: int) -> None:
        self.stages = stages
        # Around a stage's wait, for what threads must not share.
        self.while_away: Callable[[], AbstractContextManager[object]] = nullcontext
        self._own = threading.local()
        self._messages: dict[Hashable, Any] = {}
        self._numbers: Counter[Hashable] = Counter()
        self._events: dict[Hashable, tuple[int, str]] = {}
        self._waits: dict[int, tuple[Hashable, str]] = {}
        self._ended: set[int] = set()
        self._has_failed = self._is_interrupted = False
        self._deadlock: str | None = None

    @property
    def stage(self) -> int:
        """Of the calling thread."""
        return getattr(self._own, "stage", 0)

    def run(self, function: Callable[[], T]) -> list[T]:
        """`function` as every stage. Raises what the earliest stage has, other than `Stopped`."""
        results: dict[int, T] = {}
        errors: dict[int, BaseException] = {}
        done = threading.Event()

        def play(stage: int) -> None:
            self._own.stage = stage
            try:
                results[stage] = function()
            except BaseException as error:
                errors[stage], self._has_failed = error, True
            self._ended.add(stage)
            self._look_for_deadlock()
            if len(self._ended) == self.stages:
                done.set()

        self._runner = _torch.new_local_runner(self.stages, play)
        with self._runner:
            try:
                while not done.wait(_LONGEST_WAIT):
                    pass
            except BaseException:
                self._is_interrupted = True
                raise
        for _, error in sorted(errors.items(), key=lambda e: (isinstance(e[1], Stopped), e[0])):
            raise error
        return [results[stage] for stage in range(self.stages)]

    def note_failure(self) -> None:
        """Of a stage whose function goes on to return."""
        self._has_failed = True

    def next_key(self, *series: Hashable) -> tuple[Hashable, ...]:
        """Stages count alike along a series."""
        self._numbers[self.stage, series] += 1
        return *series, self._numbers[self.stage, series]

    def post(self, key: Hashable, message: object) -> None:
        self._messages[key] = message
        for stage, (wanted, _) in self._waits.items():
            if wanted == key:
                _torch.wake(self._runner, stage)

    def take(self, key: Hashable, purpose: str) -> Any:
        while key not in self._messages or self._is_interrupted:
            self._waits[self.stage] = key, purpose
            try:
                self._look_for_deadlock()
                if self._deadlock is None:
                    with self.while_away():
                        _torch.wait_to_be_woken(self._runner, self.stage)
            finally:
                del self._waits[self.stage]
            if self._deadlock is not None and (key not in self._messages or self._is_interrupted):
                is_the_cause = not (self._has_failed or self._is_interrupted)
                raise OutOfStepError(self._deadlock) if is_the_cause else Stopped()
        return self._messages.pop(key)

    def agree(self, series: str, tag: str) -> None:
        """Raise if another stage has been doing something else at this point."""
        stage, theirs = self._events.setdefault(self.next_key("event", series), (self.stage, tag))
        if theirs != tag:
            lines = sorted([(stage, theirs), (self.stage, tag)])
            raise OutOfStepError(
                "Pipeline stages took different paths through the code:\n"
                + "".join(f"  stage {number}: {event}\n" for number, event in lines)
                + tags.cure_for([theirs, tag])
            )

    def _look_for_deadlock(self) -> None:
        stuck = {n: why for n, (key, why) in self._waits.items() if key not in self._messages}
        if not (self._is_interrupted or (stuck and len(stuck) + len(self._ended) == self.stages)):
            return
        places = dict.fromkeys(self._ended, "has ended") | stuck
        self._deadlock = self._deadlock or (
            "The pipeline's stages wait for each other, so real ranks would hang:\n"
            + "".join(f"  stage {number}: {place}\n" for number, place in sorted(places.items()))
            + tags.cure_for(stuck.values())
        )
        for stage in self._waits:
            _torch.wake(self._runner, stage)
