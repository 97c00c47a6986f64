"""The dry run of a job with experts."""

from functools import partial

import pytest
import torch
from torch import nn

from shardtrain import dry_run
from tests.dryrun.support import assert_passes, facts, loader, numerics
from tests.experts.support import (
    EXPERT,
    RULE,
    WIDTH,
    DenseLayer,
    family,
    few_tokens,
    listed,
    net,
)
from tests.models import VOCABULARY, labelled_loss, squared
from tests.training import Task

TOKENS, HIDDEN, INNER = 4096, 256, 1024


def capacity(memory=None, **config):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 1}
    return dry_run(
        lambda: Task(family("mixtral", num_local_experts=8, **sizes, **config), labelled_loss),
        sharding={"mesh": {"expert": 4}},
        world_size=8,
        train_dataloaders=loader(partial(torch.randint, VOCABULARY, (TOKENS // 64, 64)), 32),
        check={"stages": ["capacity"], "memory": memory, "reserve": 0},
        accelerator="cuda",
    )


def test_balanced_and_worst_routing_are_both_reported():
    peaks = facts(capacity(), "capacity")["peak_bytes_by_routing"]
    # Four ranks' tokens all choose this rank's two experts, in place of a quarter of them.
    more_rows = 4 * 2 * TOKENS - 2 * TOKENS
    floats_a_row = (peaks["worst"] - peaks["balanced"]) / more_rows / 4
    assert 4 * INNER < floats_a_row < 8 * INNER  # gate, up, activation, product; and gradients
    report = capacity(memory=f"{(peaks['balanced'] + peaks['worst']) // 2}B")
    assert report.ok and "fits at least 50% of the way" in " ".join(report.unchecked)
    assert not capacity(memory=f"{peaks['balanced'] - 1}B").ok


def test_eager_experts_have_a_peak_too():
    assert facts(capacity(experts_implementation="eager"), "capacity")["peak_bytes"] > 0


def check(make, rules, ranks=2):
    data = loader(few_tokens)
    return numerics(lambda: Task(make(), squared), EXPERT | rules, ranks, train_dataloaders=data)


def test_a_list_with_dropout_is_simulated():
    assert_passes(check(partial(net, DenseLayer, partial(listed, dropout=0.3)), RULE, 4))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (partial(nn.InstanceNorm1d, 3, track_running_stats=True), "writes its tensor"),
        (partial(nn.ReLU, inplace=True), "writes to its argument"),
    ],
)
def test_listed_experts_with_side_effects_are_refused(layer, words):
    def experts(count):
        return nn.ModuleList(nn.Sequential(layer(), nn.Linear(WIDTH, WIDTH)) for _ in range(count))

    assert words in check(partial(net, DenseLayer, experts), RULE).problems[0]
