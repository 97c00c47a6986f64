"""Stages and schedules in the plan."""

from itertools import combinations, pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardtrain import FabricStrategy
from shardtrain.errors import ConfigError
from shardtrain.plan.build import make_plan
from shardtrain.plan.config import load_config
from shardtrain.plan.schedule import SCHEDULES, Cursor, Schedule, idle_shares, timeline
from shardtrain.plan.summary import bytes_per_rank
from tests import models
from tests.pipeline.support import TWO


def planned(module, stages, **pipeline):
    config = load_config({"mesh": {"pipeline": stages}, "pipeline": pipeline})
    return make_plan(module, config, config.resolve_mesh(stages))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=4, max_size=8), st.integers(2, 4))
def test_no_split_has_a_cheaper_dearest_stage(widths, stages):
    module = nn.Sequential(*(nn.Linear(1, n, bias=False, device="meta") for n in widths))
    found = [stage for _, stage in planned(module, stages).blocks]
    assert found == sorted(found) and set(found) == set(range(stages))

    def dearest(starts):
        return max(sum(widths[a:b]) + b - a for a, b in pairwise([0, *starts, len(widths)]))

    best = min(map(dearest, combinations(range(1, len(widths)), stages - 1)))
    assert dearest(map(found.index, range(1, stages))) == best


def test_the_head_counts_and_a_tied_weight_is_on_both_ends():
    net = models.gpt2()
    net.transformer.h.extend(models.gpt2().transformer.h + models.gpt2().transformer.h)
    assert [stage for _, stage in planned(net, 2).blocks] == [0, 0, 0, 1, 1, 1]
    net.resize_token_embeddings(600, mean_resizing=False)  # a head as dear as two blocks
    plan = planned(net, 2)
    assert [stage for _, stage in plan.blocks] == [0, 0, 0, 0, 1, 1]
    assert plan.parameters[0].layout.stages == (0, 1)
    whole = 4 * sum(p.numel() for p in net.parameters())
    assert sum(bytes_per_rank(plan)) == whole + 4 * net.lm_head.weight.numel()


def test_the_cheaper_stages_are_even_too_and_the_later_get_what_is_left_over():
    module = nn.Sequential(*(nn.Linear(1, 9, device="meta") for _ in range(9)))
    assert [stage for _, stage in planned(module, 4).blocks] == [0, 0, 1, 1, 2, 2, 3, 3, 3]


def test_a_split_may_be_named():
    plan = planned(models.Stack(depth=4), 3, split=["blocks.1", "*.3"])
    assert [stage for _, stage in plan.blocks] == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("stages", "pipeline", "words"),
    [
        (5, {}, "has 4 blocks"),
        (3, {"split": "blocks.2"}, "3 stages need 2"),
        (3, {"split": ["blocks.2", "blocks.1"]}, "would leave a stage empty"),
        (2, {"split": "blocks.0"}, "would leave a stage empty"),
        (2, {"split": "blocks.*"}, "must match one block"),
        (2, {"split": "head"}, "must match one block"),
        (3, {"schedule": "interleaved"}, "each stage needs 2 to interleave"),
        (2, {"schedule": "interleaved", "split": "blocks.2"}, "need 3, 5 or so on"),
        (2, {"schedule": "gpip"}, "Did you mean gpipe"),
    ],
)
def test_a_wrong_pipeline_is_told_why(stages, pipeline, words):
    with pytest.raises(ConfigError, match=words):
        planned(models.Stack(depth=4), stages, **pipeline)


def test_fabric_refuses_a_pipeline():
    with pytest.raises(ConfigError, match="use ShardedStrategy"):
        FabricStrategy(TWO)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(SCHEDULES), st.integers(2, 6), st.integers(2, 4), st.integers(1, 14))
def test_every_window_runs_to_its_end_and_no_stage_waits_for_a_batch_to_come(
    name, stages, rounds, batches
):
    schedule = Schedule(name, stages, rounds if name == "interleaved" else 1)
    chunks = range(schedule.last_chunk + 1)
    times = timeline(schedule, batches, [1] * len(chunks))
    everything = set(product([False, True], range(batches), chunks))
    assert set().union(*times) == everything  # or some stage has waited for ever

    cursors, done = [Cursor(schedule, stage) for stage in range(stages)], [[] for _ in times]
    for count in range(1, batches + 1):
        for cursor, own in zip(cursors, done, strict=True):
            own += cursor.due(count, is_end=count == batches)
        so_far = set().union(*done)
        for is_backward, batch, chunk in so_far:
            source = chunk + (1 if is_backward else -1)
            assert source not in chunks or (is_backward, batch, source) in so_far
    assert done == list(map(list, times))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_idle_share_is_the_published_one(schedule):
    """Narayanan et al. (2021): the bubble is (stages - 1) / (chunks of a stage x batches)."""
    plan = planned(nn.Sequential(*(nn.Linear(2, 2) for _ in range(8))), 4, schedule=schedule)
    bubble = 3 / (12 * plan.schedule.rounds)
    found = idle_shares(timeline(plan.schedule, 12, plan.costs))
    assert found == pytest.approx([bubble / (1 + bubble)] * 4)
