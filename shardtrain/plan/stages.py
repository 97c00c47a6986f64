"""Which chunk of a pipeline runs each block, and which chunks hold each weight."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod

from torch import nn

from shardtrain.errors import ConfigError
from shardtrain.plan import values
from shardtrain.plan.model import Model, Weight, ancestors, parent
from shardtrain.plan.schedule import SCHEDULES, Schedule

_KEY = "sharding.pipeline.split"
_INTERLEAVED_ROUNDS = 2  # under `auto`


class TooFewBlocks(ConfigError):
    """For so many stages."""

    most_stages = 1


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    """The keys of `sharding.pipeline`."""

    schedule: str = "1f1b"
    split: tuple[str, ...] | None = None  # None is `auto`

    def resolve(self, stages: int) -> Schedule:
        if stages == 1:
            return Schedule()
        rounds = _INTERLEAVED_ROUNDS if self.schedule == "interleaved" else 1
        if self.split is None:
            return Schedule(self.schedule, stages, rounds)
        if rounds == 1 and len(self.split) != stages - 1:
            raise ConfigError(
                f"{_KEY}: has {len(self.split)} entries, and {stages} stages need {stages - 1}: the"
                " first block of each stage but the first."
            )
        given, rest = divmod(len(self.split) + 1, stages)
        if rest or given < rounds:
            raise ConfigError(
                f"{_KEY}: has {len(self.split)} entries, and {stages} interleaved stages need"
                f" {2 * stages - 1}, {3 * stages - 1} or so on: the first block of each chunk but"
                " the first, with equally many chunks for each stage."
            )
        return Schedule(self.schedule, stages, given)


def read_pipeline(key: str, value: object) -> PipelineConfig:
    given = values.fields(key, value, ("schedule", "split"))
    split = values.several(_KEY, given.get("split", "auto"), values.text)
    return PipelineConfig(
        schedule=values.choice(f"{key}.schedule", given.get("schedule", "1f1b"), SCHEDULES),
        split=None if [name.lower() for name in split] == ["auto"] else split,
    )


def assign_blocks(
    model: Model, blocks: Sequence[str], split: tuple[str, ...] | None, schedule: Schedule
) -> dict[str, int]:
    """Each block's chunk. Nothing for a single stage."""
    if schedule.stages == 1:
        return {}
    if len(blocks) <= schedule.last_chunk:
        each = "one" if schedule.rounds == 1 else f"{schedule.rounds} to interleave"
        error = TooFewBlocks(
            f"sharding.mesh.pipeline: is {schedule.stages}, but the model has {len(blocks)} blocks,"
            f" and each stage needs {each}. Lower it, or name more blocks in sharding.units."
        )
        error.most_stages = len(blocks) // schedule.rounds
        raise error
    if split is None:
        numbers = {name: number for number, name in enumerate(blocks)}
        starts = _balanced(costs_of(model, numbers), schedule.last_chunk + 1)
    else:
        starts = _named(model, blocks, split)
    return {name: sum(start <= n for start in starts) for n, name in enumerate(blocks)}


def assign_weights(model: Model, blocks: Mapping[str, int]) -> dict[Weight, tuple[int, ...]]:
    """A tied weight is held wherever one of its names is."""
    if not blocks:
        return dict.fromkeys(model.weights, (0,))
    chunks = _chunks_of_modules(model, blocks)
    return {w: tuple(sorted({chunks[parent(name)] for name in w.names})) for w in model.weights}


def costs_of(model: Model, blocks: Mapping[str, int]) -> tuple[int, ...]:
    """By chunk: elements of the weights that multiply, with those that go with it, as the head."""
    if not blocks:
        return ()
    costs, chunks = [0] * (max(blocks.values()) + 1), _chunks_of_modules(model, blocks)
    for chunk in blocks.values():
        costs[chunk] += 1  # no block is free
    for name, weight in model.named.items():
        if not isinstance(model.modules[parent(name)], nn.Embedding | nn.EmbeddingBag):
            costs[chunks[parent(name)]] += prod(weight.shape)
    return tuple(costs)


def _chunks_of_modules(model: Model, blocks: Mapping[str, int]) -> dict[str, int]:
    """A module goes with the block before it, as models list their parts in the order of use."""
    chunks, chunk, last = {}, 0, max(blocks.values())
    for name, module in model.modules.items():
        chunk = blocks.get(name, chunk)
        is_input = isinstance(module, nn.Embedding | nn.EmbeddingBag) and chunk == last
        inside = next((blocks[up] for up in (name, *ancestors(name)) if up in blocks), None)
        chunks[name] = inside if inside is not None else 0 if is_input else chunk
    return chunks


def _balanced(costs: Sequence[int], chunks: int) -> list[int]:
    """Each later chunk's first block: the dearest is as cheap as can be, and the rest are even.

    Where blocks do not divide, later chunks get more, since earlier ones hold more micro-batches.
    """
    sums = list(accumulate(costs, initial=0))

    def earliest_edges(limit: int) -> list[int]:
        found = [len(costs)]
        for earlier in reversed(range(chunks)):  # each of which needs a block
            found.insert(0, max(bisect_left(sums, sums[found[0]] - limit), earlier))
        return found

    limits = range(max(costs), sums[-1] + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: earliest_edges(limit)[0] == 0)]
    # By the next chunk's first block: the least sum of squared costs before it, and those edges.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
    for earliest in earliest_edges(limit)[1:]:
        reached: dict[int, tuple[int, tuple[int, ...]]] = {}
        for start, (squares, edges) in best.items():
            for end in range(max(start + 1, earliest), len(sums)):
                if (cost := sums[end] - sums[start]) > limit:
                    break
                option = squares + cost**2, (*edges, start)
                reached[end] = min(reached.get(end, option), option)
        best = reached
    return list(best[len(costs)][1][1:])


def _named(model: Model, blocks: Sequence[str], split: tuple[str, ...]) -> list[int]:
    starts = []
    for glob in split:
        matches = model.match_modules(_KEY, glob)
        if len(matches) != 1 or matches[0] not in blocks:
            raise ConfigError(
                f"{_KEY}: {glob!r} must match one block, such as {blocks[1]}, and it matches"
                f" {values.listed(matches[:4], 'and')}."
            )
        starts.append(blocks.index(matches[0]))
    if any(one >= other for one, other in pairwise([0, *starts])):
        raise ConfigError(
            f"{_KEY}: would leave a stage empty. Name blocks after {blocks[0]}, in order."
        )
    return starts
