"""A pipeline's schedule: in which order each stage runs its forwards and backwards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

SCHEDULES = ("1f1b", "gpipe", "interleaved")
_BACKWARD_COST = 2  # in forwards


class Action(NamedTuple):
    """One micro-batch's forward or backward through one chunk."""

    is_backward: bool
    batch: int
    chunk: int


@dataclass(frozen=True)
class Schedule:
    """A chunk is a run of blocks. Chunks are dealt to the stages in turn, `rounds` to each."""

    name: str = "1f1b"
    stages: int = 1
    rounds: int = 1

    @property
    def last_chunk(self) -> int:
        return self.stages * self.rounds - 1

    def stage_of(self, chunk: int) -> int:
        return chunk % self.stages

    def ahead(self, stage: int) -> float:
        """How many forwards a stage is ahead of its backwards.

        Megatron interleaves with more. With these, no stage waits for a batch that has yet to come.
        """
        return inf if self.name == "gpipe" else self.last_chunk - stage

    def action(self, stage: int, number: int, *, backward: bool) -> Action:
        """As many micro-batches as there are stages take each round together."""
        group, within = divmod(number, self.stages * self.rounds)
        turn, member = divmod(within, self.stages)
        turn = self.rounds - 1 - turn if backward else turn
        return Action(backward, group * self.stages + member, turn * self.stages + stage)


class Cursor:
    """Owns one stage's place in a schedule, whose number of micro-batches is known only at its end.

    Those that the last group lacks keep their places, so a short window cannot deadlock.
    """

    def __init__(self, schedule: Schedule, stage: int) -> None:
        self._schedule, self._stage = schedule, stage
        self._forwards = self._backwards = 0

    def due(self, batches: int, *, is_end: bool) -> Iterator[Action]:
        """What can run now that so many micro-batches have come."""
        schedule, stage = self._schedule, self._stage
        places = (batches + -batches % schedule.stages) * schedule.rounds if is_end else inf
        while self._backwards < places:
            if self._forwards - self._backwards > schedule.ahead(stage) or self._forwards >= places:
                action = schedule.action(stage, self._backwards, backward=True)
                self._backwards += 1
            else:
                action = schedule.action(stage, self._forwards, backward=False)
                if action.batch >= batches and not is_end:
                    return
                self._forwards += 1
            if action.batch < batches:
                yield action


Timeline = list[dict[Action, tuple[float, float]]]  # by stage: when each action starts and ends


def timeline(schedule: Schedule, batches: int, costs: Sequence[float]) -> Timeline:
    """Of one window, if a chunk's forward takes its cost and transfers take no time."""
    stages = range(schedule.stages)
    left = [list(Cursor(schedule, stage).due(batches, is_end=True))[::-1] for stage in stages]
    found: Timeline = [{} for _ in stages]
    clocks = [0.0] * schedule.stages
    ready = list(stages)
    while ready:
        stage = ready.pop()
        while left[stage]:
            action = left[stage][-1]
            source = action.chunk + (1 if action.is_backward else -1)
            if 0 <= source <= schedule.last_chunk:
                given = found[schedule.stage_of(source)].get(action._replace(chunk=source))
                if given is None:
                    break
                clocks[stage] = max(clocks[stage], given[1])
            start = clocks[stage]
            clocks[stage] += costs[action.chunk] * (_BACKWARD_COST if action.is_backward else 1)
            found[stage][left[stage].pop()] = start, clocks[stage]
            ready.append(schedule.stage_of(stage + (-1 if action.is_backward else 1)))
    return found


def duration(times: Timeline) -> float:
    return max(end for own in times for _, end in own.values())


def idle_shares(times: Timeline) -> list[float]:
    whole = duration(times)
    return [1 - sum(end - start for start, end in own.values()) / whole for own in times]


def drawing(times: Timeline, width: int) -> list[str]:
    """A line for each stage. Capitals are for even micro-batches, and a dot is a wait."""
    lines, step = [], duration(times) / width
    for own in times:
        marks = ["."] * width
        for action, (start, end) in own.items():
            mark = "B" if action.is_backward else "F"
            for column in range(round(start / step), round(end / step)):
                marks[column] = mark.lower() if action.batch % 2 else mark
        lines.append("".join(marks))
    return lines
