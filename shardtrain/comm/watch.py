"""Turns a wait that can never end into an error that says where each rank was.

Ranks talk through the rendezvous store here, because their process groups are what is stuck.
"""

import json
import os
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import PurePath
from typing import Any, NoReturn

import torch.distributed as dist

from shardtrain.comm.lockstep import Lockstep
from shardtrain.errors import OutOfStepError

_TICK = 0.25  # seconds
_LONGEST_PAUSE = 4.0  # between inquiries, which all ranks make while one of them is slow
_GRACE = 5.0  # for the main thread to notice that the job has failed, before the process is ended
_LIBRARIES = {"shardtrain", "torch", "lightning", "lightning_utilities", "torchmetrics"}


class Watch:
    def __init__(
        self, store: dist.Store, rank: int, locksteps: Mapping[str, Lockstep], timeout: timedelta
    ) -> None:
        self.failed = False
        # While true, a rank that is stuck out of our reach is ended when the job fails.
        self.guarding = False
        self._store = store
        self._rank = rank
        self._locksteps = locksteps
        self._timeout = timeout.total_seconds()
        self._main_thread = threading.get_ident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._stand_by, name="shardtrain", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_GRACE)

    def wait(self, work: dist.Work) -> None:
        """Wait for a Gloo collective."""

        def finished(seconds: float) -> bool:
            try:
                return bool(work.wait(timedelta(seconds=seconds)))
            except RuntimeError:
                if not work.is_completed():
                    return False
            try:
                return bool(work.wait())
            except RuntimeError as error:
                self._lost_contact(error)

        if not finished(_TICK):
            self._wait_and_inquire(finished)

    def explain_disagreement(self) -> None:
        """Raise, on ranks that know that they are out of step but not yet how."""
        self._wait_and_inquire(lambda seconds: self._closed.wait(seconds))

    def announce(self, verdict: str) -> None:
        """End the other ranks' waits with this message. The first one announced stands."""
        self.failed = True
        with suppress(RuntimeError):
            self._store.compare_set("verdict", "", verdict)

    def _wait_and_inquire(self, finished: Callable[[float], bool]) -> None:
        began, pause = time.monotonic(), _TICK
        while True:
            try:
                verdict = self._inquire(time.monotonic() - began + _TICK > self._timeout)
            except dist.DistError as error:
                if finished(_TICK):
                    return
                self._lost_contact(error)
            if verdict is not None:
                self._fail(verdict)
            if finished(pause):
                return
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _inquire(self, out_of_time: bool) -> str | None:
        if (verdict := self._verdict()) is not None:
            return verdict
        self._store.add("inquiries", 1)
        self._publish()
        for name, lockstep in self._locksteps.items():
            # Asking one neighbour is enough: wherever ranks differ, two neighbours do.
            ranks = lockstep.ranks
            neighbour = ranks[(ranks.index(self._rank) + 1) % len(ranks)]
            theirs = dict(self._status(neighbour).get(name, ()))
            for count, event in list(lockstep.history):
                if theirs.get(count, event) != event:
                    return self._report(
                        "Ranks took different paths through the code",
                        name,
                        count,
                        "Every rank must run the same units and reach the same collectives, in one"
                        " order. Move the branch inside a unit (sharding.units), or give every rank"
                        " the same one.",
                    )
        if not out_of_time:
            return None
        return self._report(
            f"Rank {self._rank} waited {self._timeout:g} s for the others",
            "world",
            None,
            "Every rank must reach a collective, and reading a sharded tensor is one. If a rank is"
            " only slow, raise the strategy's timeout.",
        )

    def _report(self, what: str, name: str, count: int | None, advice: str) -> str:
        self._store.add("inquiries", 1)
        time.sleep(4 * _TICK)  # for the others to answer
        ranks_by_place: dict[str, list[int]] = {}
        for rank in self._locksteps[name].ranks:
            status = self._status(rank)
            events = dict(status.get(name, ()))
            if count in events:
                place = events[count]
            elif status:
                place = (
                    f"at {status['place']}, last {events[max(events)] if events else 'starting'}"
                )
            else:
                place = "no answer"
            ranks_by_place.setdefault(place, []).append(rank)
        lines = [f"  {_name_ranks(ranks)}: {place}" for place, ranks in ranks_by_place.items()]
        return "\n".join([f"{what}:", *lines, advice])

    def _fail(self, verdict: str) -> NoReturn:
        self.announce(verdict)
        with suppress(RuntimeError):
            verdict = self._verdict() or verdict
            # The store lives in a rank's process: stay until the others have read it.
            self._store.add("informed", 1)
            deadline = time.monotonic() + _LONGEST_PAUSE
            everyone = len(self._locksteps["world"].ranks)
            while self._store.add("informed", 0) < everyone and time.monotonic() < deadline:
                time.sleep(_TICK / 5)
        raise OutOfStepError(verdict) from None

    def _lost_contact(self, error: Exception) -> NoReturn:
        self.failed, verdict = True, None
        with suppress(RuntimeError):
            verdict = self._verdict()
        cause = str(error).splitlines()[0]
        raise OutOfStepError(
            verdict
            or f"Rank {self._rank} lost contact with another rank, which has probably failed"
            f" or been killed: {cause}"
        ) from None

    def _verdict(self) -> str | None:
        return self._store.get("verdict").decode() if self._store.check(["verdict"]) else None

    def _status(self, rank: int) -> dict[str, Any]:
        key = f"status/{rank}"
        return json.loads(zlib.decompress(self._store.get(key))) if self._store.check([key]) else {}

    def _publish(self) -> None:
        status: dict[str, Any] = {
            name: list(step.history) for name, step in self._locksteps.items()
        }
        status["place"] = self._place()
        self._store.set(f"status/{self._rank}", zlib.compress(json.dumps(status).encode()))  # type: ignore[arg-type]

    def _place(self) -> str:
        """The innermost line of the user's own code that the main thread is in."""
        for frame, line in traceback.walk_stack(sys._current_frames().get(self._main_thread)):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in _LIBRARIES and package not in sys.stdlib_module_names:
                return f"{PurePath(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name}"
        return "Lightning's loop"

    def _stand_by(self) -> None:
        """Answer inquiries for a main thread that is stuck where it cannot, as in `.item()`."""
        progress, answered, doomed_since = 0, 0, None
        while not self._closed.wait(_TICK):
            before, progress = progress, sum(step.count for step in self._locksteps.values())
            if progress != before:
                continue
            try:
                if (inquiries := self._store.add("inquiries", 0)) > answered:
                    self._publish()
                    answered = inquiries
                verdict = self._verdict() if self.guarding else None
            except RuntimeError:
                verdict = "The process that hosts the job's rendezvous, usually rank 0, is gone."
                if not self.guarding:
                    return
            if verdict is None or self.failed:
                continue
            doomed_since = doomed_since or time.monotonic()
            if time.monotonic() - doomed_since > _GRACE:
                print(f"Rank {self._rank} stops. {verdict}", file=sys.stderr, flush=True)
                os._exit(1)


def _name_ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + more
