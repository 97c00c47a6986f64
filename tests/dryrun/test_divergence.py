"""Jobs whose ranks run different code: noticed in the simulator, and judged on real processes."""

import inspect
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from shardtrain import dry_run
from shardtrain.dryrun.in_process import without_real_groups
from shardtrain.dryrun.job import TrainerJob, leaving_no_trace
from shardtrain.dryrun.numerics.stage import check_numerics
from shardtrain.dryrun.processes import ProcessRunner
from shardtrain.dryrun.rank import compare
from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.settings import Check
from shardtrain.parallel.data.bucket import Bucket
from shardtrain.patching import patched
from shardtrain.plan.config import load_config
from tests import models
from tests.dryrun.measuring import adamw, capacity
from tests.dryrun.support import Stepping, assert_caught, assert_passes, doubts, facts, numerics
from tests.ranks import on_gloo
from tests.training import Task


def batches(count=8):
    """Rank 0 of two gets the even ones."""
    x = torch.randn(count, 4, 6, generator=torch.Generator().manual_seed(5))
    return [{"x": x[n], "odd": torch.tensor(n % 2)} for n in range(count)]


def with_names():
    return [batch | {"name": f"file {n % 2}"} for n, batch in enumerate(batches())]


def with_images():
    return [batch | {"image": batch["x"]} if batch["odd"] else batch for batch in batches()]


def choosing(choose):
    """Runs the blocks for which `choose(module, batch, number)` is true."""

    def step(module, batch):
        x = module.net.first(batch["x"])
        for number, block in enumerate(module.net.blocks):
            x = block(x) if choose(module, batch, number) else x
        return module.net.head(x).square().mean()

    return lambda: Stepping(step)


CHOICES = {
    "tensor": (lambda module, batch, n: batch["odd"] > 0, batches),
    "number": (lambda module, batch, n: n == batch["odd"].item(), batches),
    "key": (lambda module, batch, n: n or "image" in batch, with_images),
    "string": (lambda module, batch, n: batch["name"] == f"file {n}", with_names),
    "torch": (lambda module, batch, n: torch.rand([]) < 0.5, batches),
    "random": (lambda module, batch, n: random.random() < 0.5, batches),
    "numpy": (lambda module, batch, n: np.random.rand() < 0.5, batches),
    "rank": (lambda module, batch, n: n == module.global_rank, batches),
}


class InOrder(DistributedSampler):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data) // 2

    def __iter__(self):
        return iter(range(dist.get_rank(), len(self.data), 2))


def split(make_batches):
    return DataLoader(data := make_batches(), batch_size=None, sampler=InOrder(data))


def job(name):
    choose, data = CHOICES[name]
    config = load_config(None)
    return TrainerJob(
        make_module=choosing(choose),
        make_data=lambda: {"train_dataloaders": split(data)},
        make_trainer_args=lambda: {},
        config=config,
        mesh=config.resolve_mesh(2),
        on_cuda=False,
    )


def on_real_ranks(name, factor=1):
    def scaled(self, *args, **kwargs):
        return [part * factor for part in (yield from reduce(self, *args, **kwargs))]

    stage, reduce = Stage("numerics"), Bucket.reduce
    with patched(Bucket, "reduce", scaled):
        compare(ProcessRunner(job(name), Check()), stage)
    return stage


@pytest.mark.parametrize("name", CHOICES)
def test_the_simulator_notices_ranks_that_run_different_code(name):
    stage = Stage("numerics")
    with leaving_no_trace(), without_real_groups():
        divergence = check_numerics(job(name), None, Check(steps=2), stage)
    assert not stage.problems and divergence.certain == (name != "rank")
    if name in ("tensor", "torch", "rank"):
        line = inspect.getsourcelines(CHOICES[name][0] if name == "rank" else choosing)[1]
        assert f"tests/dryrun/test_divergence.py:{line + 6 * (name != 'rank')}" in divergence.reason


@pytest.mark.parametrize("name", CHOICES)
@on_gloo
def test_real_ranks_are_compared_while_they_run_different_code(ranks, name):
    stage = ranks(2, on_real_ranks, name)[0]
    assert (stage.outcome, stage.problems, stage.unchecked) == ("passed", [], [])
    assert stage.facts["divergent_batches"]


@on_gloo
def test_a_wrong_gradient_is_caught_while_ranks_run_different_code(ranks):
    stage = ranks(2, on_real_ranks, "number", 2)[0]
    assert "In batch 1, the gradient of" in stage.problems[0]


def test_python_values_that_choose_nothing_start_no_processes():
    def step(module, batch):
        loss = models.squared(module.net, batch["x"] * random.random())
        module.seen = batch["name"], loss.item()
        return loss

    report = numerics(lambda: Stepping(step), train_dataloaders=split(with_names))
    assert report.ok and "real_processes" not in facts(report)


@pytest.mark.parametrize(("name", "status"), [("tensor", 3), ("rank", 0)])
def test_a_job_that_cannot_reach_real_processes_says_so(name, status):
    make, lock = choosing(CHOICES[name][0]), threading.Lock()
    report = numerics(lambda: lock and make(), train_dataloaders=split(batches))
    assert report.exit_status == status
    assert "cannot be sent to other processes" in doubts(report)[0]


@pytest.mark.slow
def test_a_tower_that_only_some_batches_use_passes_with_default_settings():
    make = choosing(CHOICES["key"][0])
    report = dry_run(make, sharding=None, world_size=2, train_dataloaders=split(with_images))
    assert_passes(report)
    assert facts(report)["real_processes"] and facts(report)["divergent_batches"] == 3
    assert not dist.is_initialized()


@pytest.mark.slow
def test_a_collective_that_one_rank_reaches_alone_fails_with_default_settings(monkeypatch):
    def step(module, batch):
        if batch["odd"]:
            module.net.blocks[0].up.weight.detach().norm()
        return models.squared(module.net, batch["x"])

    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    data = split(batches)
    report = dry_run(lambda: Stepping(step), sharding=None, world_size=2, train_dataloaders=data)
    assert_caught(report, "net.blocks.0.up.weight")


def test_capacity_names_what_its_rank_skipped_and_gives_no_verdict_if_that_could_decide():
    def make():
        net = nn.ModuleList([nn.Linear(6, 6), nn.Linear(1024, 1024, bias=False)])
        return Task(net, lambda net, batch: net[0](batch).sum(), adamw)

    roomy, tight = capacity(make, memory="1GiB"), capacity(make, memory="8MiB")
    assert roomy.ok and (tight.exit_status, tight.problems) == (3, [])
    assert "net.1.weight: this rank skipped" in doubts(roomy, "capacity")[-1]
    assert "6.0 MiB" in doubts(tight, "capacity")[-1]
