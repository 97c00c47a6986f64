"""Runs a stage with few micro-batches in flight, and counts the others without running them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shardtrain.dryrun.capacity.memory import MemoryTracker
from shardtrain.dryrun.capacity.meter import Counts
from shardtrain.parallel.pipeline.executor import Executor
from shardtrain.plan.schedule import Action, Schedule

_RUN = 3  # in flight: the second shows what one keeps, before any backward


@dataclass(frozen=True)
class _Shallower(Schedule):
    """With fewer forwards ahead."""

    fewer: int = 0

    def ahead(self, stage: int) -> float:
        return super().ahead(stage) - self.fewer


class InFlight:
    """Owns the memory that stands for the micro-batches which are left out of each window.

    A window of `length` then has the real one's peak. Its second micro-batch is like those.
    """

    def __init__(
        self,
        executor: Executor,
        stage: int,
        window: int,
        memory: MemoryTracker,
        counts: Callable[[], Counts],
    ) -> None:
        real, self._memory, self._counts = executor.schedule, memory, counts
        most = int(min(real.ahead(stage) + 1, window))
        # An interleaved stage's chunks differ in what they keep.
        self._left_out = max(most - _RUN, 0) if real.rounds == 1 else 0
        steady = 2 if real.rounds == 1 else real.stages
        self.length = min(window, most + steady) - self._left_out
        self.of_one: Counts = Counter()  # the collectives of the second
        self._of_passes: Counts = Counter()  # during this batch, whoever's they are
        self._release: Callable[[], None] = lambda: None
        self._after_first = 0
        executor.schedule = _Shallower(real.name, real.stages, real.rounds, self._left_out)
        executor.forget()
        vars(executor)["run"] = partial(self._watch, executor.run)

    def after_batch(self, window: list[Counts]) -> None:
        """`window` has the collectives of each batch so far."""
        if len(window) == 1:
            self._release()  # of a window that was cut short
            self._after_first, self.of_one = self._memory.total, Counter()
        elif len(window) == 2:
            self.of_one += window[1] - self._of_passes
            if self._left_out:
                kept = self._memory.total - self._after_first
                self._release = self._memory.reserve(self._left_out * kept)
        self._of_passes = Counter()

    def _watch(self, run: Callable[[Action], None], action: Action) -> None:
        if action.is_backward and action.batch == self.length - 1:
            self._release()
        before = self._counts()
        run(action)
        self._of_passes += (made := self._counts() - before)
        if action.batch == 1:
            self.of_one += made
