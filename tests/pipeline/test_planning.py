"""Stages in the plan, and in the dry run."""

from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardtrain import FabricStrategy
from shardtrain.dryrun.job import TrainerJob
from shardtrain.dryrun.processes import ProcessRunner
from shardtrain.dryrun.rank import compare
from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.settings import Check
from shardtrain.errors import ConfigError
from shardtrain.plan.build import make_plan
from shardtrain.plan.config import load_config
from shardtrain.plan.summary import bytes_per_rank
from tests import models
from tests.dryrun import measuring
from tests.dryrun.support import facts, loader
from tests.pipeline.support import TWO
from tests.training import Task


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
        (2, {"schedule": "gpip"}, "Did you mean gpipe"),
    ],
)
def test_a_wrong_pipeline_is_told_why(stages, pipeline, words):
    with pytest.raises(ConfigError, match=words):
        planned(models.Stack(depth=4), stages, **pipeline)


def test_fabric_refuses_a_pipeline():
    with pytest.raises(ConfigError, match="use ShardedStrategy"):
        FabricStrategy(TWO)


def deep_llama():
    net = models.llama(hidden_size=192, intermediate_size=512, head_dim=16, num_hidden_layers=4)
    return Task(net, lambda net, ids: net(ids, labels=ids, use_cache=False).loss, measuring.adamw)


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_each_stages_predicted_peak_is_that_of_real_ranks(ranks, schedule):
    sharding, window = TWO | {"pipeline": {"schedule": schedule}}, {"accumulate_grad_batches": 5}
    report = measuring.capacity(deep_llama, sharding, data=loader(measuring.tokens), **window)
    assert report.ok, report.problems or report.unchecked
    assert set(facts(report, "plan")["blocks"].values()) == {0, 1}
    real = ranks(2, measuring.measured, deep_llama, measuring.tokens, sharding, window, True)
    found = facts(report, "capacity")
    assert found["state_bytes"] == real[found["rank"]]["state_bytes"]
    peaks = [own["peak_bytes"] for own in real]
    assert list(found["peak_bytes_by_stage"].values()) == pytest.approx(peaks, rel=0.03)


class Counting(models.Block):
    """Passes a number to the next block in a way that no stage can see."""

    calls = 0

    def forward(self, x):
        Counting.calls = 1 + self.calls % 3
        return super().forward(x) * self.calls


def judged(faulty):
    def make_module():
        if faulty:
            Counting.calls = 0
            return Task(models.Stack(Counting), models.squared)
        return Task(models.gpt2(), models.labelled_loss, torch.optim.AdamW)

    config, stage = load_config(TWO), Stage("numerics")
    job = TrainerJob(
        make_module=make_module,
        make_data=lambda: {
            "train_dataloaders": loader(models.vectors if faulty else models.tokens)
        },
        make_trainer_args=lambda: {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
        config=config,
        mesh=config.resolve_mesh(2),
        on_cuda=False,
    )
    compare(ProcessRunner(job, Check(steps=2)), stage)
    return stage


@pytest.mark.ranks("gloo")
def test_the_dry_run_compares_a_pipeline_with_the_unsharded_model(ranks):
    sound, faulty = (ranks(2, judged, fault)[0] for fault in (False, True))
    assert sound.outcome == "passed", sound.problems or sound.unchecked
    assert sound.facts["checkpoint_round_trip"] and sound.facts["optimizer_steps"] == 2
    assert "the loss" in faulty.problems[0]
