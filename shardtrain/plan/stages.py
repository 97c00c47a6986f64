"""Which pipeline stage runs each block, and which stages hold each weight."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod

from torch import nn

from shardtrain.errors import ConfigError
from shardtrain.plan import values
from shardtrain.plan.model import Model, Weight, ancestors, parent
from shardtrain.plan.plan import ROOT

# How many forwards a stage is ahead of its backwards, by the number of stages after it.
SCHEDULES = {"1f1b": lambda later: later, "gpipe": lambda later: float("inf")}
_KEY = "sharding.pipeline.split"


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    """The keys of `sharding.pipeline`."""

    schedule: str = "1f1b"
    split: tuple[str, ...] | None = None  # None is `auto`


def read_pipeline(key: str, value: object) -> PipelineConfig:
    given = values.fields(key, value, ("schedule", "split"))
    split = values.several(_KEY, given.get("split", "auto"), values.text)
    return PipelineConfig(
        schedule=values.choice(f"{key}.schedule", given.get("schedule", "1f1b"), SCHEDULES),
        split=None if [name.lower() for name in split] == ["auto"] else split,
    )


def assign_blocks(
    model: Model, units: Iterable[str], split: tuple[str, ...] | None, stages: int
) -> dict[str, int]:
    """The outermost units, in module order, each with its stage. Nothing for a single stage."""
    if stages == 1:
        return {}
    names = [name for name in units if name != ROOT]
    blocks = [name for name in names if set(ancestors(name)).isdisjoint(names)]
    if len(blocks) < stages:
        raise ConfigError(
            f"sharding.mesh.pipeline: is {stages}, but the model has {len(blocks)} blocks, and each"
            " stage needs one. Lower it, or name more blocks in sharding.units."
        )
    if split is None:
        starts = _balanced(_costs(model, blocks), stages)
    else:
        starts = _named(model, blocks, split, stages)
    return {name: sum(start <= n for start in starts) for n, name in enumerate(blocks)}


def assign_weights(model: Model, blocks: Mapping[str, int]) -> dict[Weight, tuple[int, ...]]:
    """A tied weight is held wherever one of its names is."""
    stages = _stages_of_modules(model, blocks)
    return {w: tuple(sorted({stages[parent(name)] for name in w.names})) for w in model.weights}


def _stages_of_modules(model: Model, blocks: Mapping[str, int]) -> dict[str, int]:
    """A module goes with the block before it, as models list their parts in the order of use."""
    stages, stage, last = {}, 0, max(blocks.values(), default=0)
    for name, module in model.modules.items():
        stage = blocks.get(name, stage)
        is_input = isinstance(module, nn.Embedding | nn.EmbeddingBag) and stage == last
        inside = next((blocks[up] for up in (name, *ancestors(name)) if up in blocks), None)
        stages[name] = inside if inside is not None else 0 if is_input else stage
    return stages


def _costs(model: Model, blocks: Sequence[str]) -> list[int]:
    """Elements of the weights that multiply. A block bears what goes with it, as the head."""
    costs = [1] * len(blocks)
    numbers = _stages_of_modules(model, {name: n for n, name in enumerate(blocks)})
    for name, weight in model.named.items():
        if not isinstance(model.modules[parent(name)], nn.Embedding | nn.EmbeddingBag):
            costs[numbers[parent(name)]] += prod(weight.shape)
    return costs


def _balanced(costs: Sequence[int], stages: int) -> list[int]:
    """Each later stage's first block, so that the dearest stage is cheapest.

    Later stages are filled first, since earlier ones hold more micro-batches at a time.
    """
    sums = list(accumulate(costs, initial=0))

    def edges(limit: int) -> list[int]:
        found = [len(costs)]
        for earlier in reversed(range(stages)):  # each of which needs a block
            found.insert(0, max(bisect_left(sums, sums[found[0]] - limit), earlier))
        return found

    limits = range(max(costs), sums[-1] + 1)
    least = limits[bisect_left(limits, True, key=lambda limit: edges(limit)[0] == 0)]
    return edges(least)[1:-1]


def _named(model: Model, blocks: list[str], split: tuple[str, ...], stages: int) -> list[int]:
    if len(split) != stages - 1:
        raise ConfigError(
            f"{_KEY}: has {len(split)} entries, and {stages} stages need {stages - 1}: the first"
            " block of each stage but the first."
        )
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
