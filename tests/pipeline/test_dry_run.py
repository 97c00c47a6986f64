"""The dry run simulates all stages in one process, and predicts each one's memory."""

import io
import threading
from functools import partial

import pytest
import torch
from rich.console import Console

from shardtrain import dry_run
from shardtrain.comm.mailboxes import Mailboxes
from shardtrain.dryrun import render
from shardtrain.dryrun.job import TrainerJob, leaving_no_trace
from shardtrain.dryrun.numerics.simulation import SimulatedRunner
from shardtrain.dryrun.processes import ProcessRunner
from shardtrain.dryrun.rank import compare
from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.settings import Check
from shardtrain.errors import OutOfStepError
from shardtrain.parallel.pipeline import state
from shardtrain.plan.config import load_config
from shardtrain.plan.schedule import Schedule
from tests import models
from tests.dryrun import measuring
from tests.dryrun.support import facts, loader
from tests.pipeline import support
from tests.pipeline.support import INTERLEAVED, TWO, Stepping, squared
from tests.pipeline.test_steps import a_running_mean, a_sum_in_place, with_state
from tests.pipeline.test_trainer import Logging
from tests.training import Task


def simulated(make_module, batch, sharding, ranks, **arguments):
    check, data = {"stages": ["numerics"], "steps": 2}, {"train_dataloaders": loader(batch)}
    arguments = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5} | data | arguments
    return dry_run(make_module, sharding=sharding, world_size=ranks, check=check, **arguments)


def tied():
    return Task(models.gpt2(), models.labelled_loss, torch.optim.AdamW)


def with_writes_in_place(module, x):
    return a_running_mean(module, x) + a_sum_in_place(module, x)


THREE = {"mesh": {"pipeline": 3}}
SOUND = {
    "tied, with dropout and shards": (tied, models.tokens, TWO, 4),
    "interleaved": (
        partial(with_state, with_writes_in_place),
        models.vectors,
        THREE | INTERLEAVED,
        3,
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_simulated_stages_give_the_unsharded_models_numbers(name):
    threads = threading.active_count()
    report = simulated(*SOUND[name])
    assert report.ok, report.problems or report.unchecked
    found = facts(report, "numerics")
    assert "real_processes" not in found and found["checkpoint_round_trip"]
    assert found["optimizer_steps"] == 2 and len(found["losses"]) == 6
    assert threading.active_count() == threads and not torch.distributed.is_initialized()


def test_logs_metrics_and_validation_are_compared_too():
    report = simulated(Logging, models.vectors, TWO, 4, val_dataloaders=loader(models.vectors))
    assert report.ok and "logged value" in facts(report, "numerics")["largest_errors"]


def test_a_fault_of_the_engine_is_found(monkeypatch):
    monkeypatch.setattr(state, "_padded", lambda at, layout, own, device: own * (at.pipeline == 0))
    (problem,) = simulated(tied, models.tokens, TWO, 2).problems
    assert "wte.weight" in problem


def test_a_schedule_that_would_hang_is_a_finding(monkeypatch):
    monkeypatch.setattr(Schedule, "ahead", lambda schedule, stage: stage)
    (problem,) = simulated(partial(Stepping, squared), models.vectors, TWO, 2).problems
    assert "would hang" in problem and "stage 0: receiving gradients from stage 1" in problem


def test_a_stage_that_waits_for_one_that_has_ended_is_told():
    boxes = Mailboxes(2)
    with pytest.raises(OutOfStepError, match="stage 0: has ended\n  stage 1: reading"):
        boxes.run(lambda: boxes.stage and boxes.take("letter", "reading"))


class Failing(models.Block):
    def forward(self, x):
        assert x.isnan().any(), "a bad batch"


def test_an_error_on_one_stage_is_the_finding_and_ends_the_others():
    def make_module():
        module = Stepping(squared)
        module.blocks[3] = Failing()
        return module

    (problem,) = simulated(make_module, models.vectors, TWO, 2).problems
    assert "a bad batch" in problem


class Counting(models.Block):
    """Passes a number to the next block in a way that no stage can see."""

    calls = 0

    def forward(self, x):
        Counting.calls = 1 + self.calls % 3
        return super().forward(x) * self.calls


def counting():
    Counting.calls = 0
    return Task(models.Stack(Counting), models.squared)


def locking():
    lock = threading.Lock()

    def step(module, x):
        with lock:
            return squared(module, x)

    return partial(Stepping, step)


def with_a_module_of_settings():
    def step(module, x):
        support.latest = x
        return squared(module, x)

    return Stepping(step)


def job_of(make_module, batch):
    config = load_config(TWO)
    return TrainerJob(
        make_module=make_module,
        make_data=lambda: {"train_dataloaders": loader(batch)},
        make_trainer_args=lambda: {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
        config=config,
        mesh=config.resolve_mesh(2),
        on_cuda=False,
    )


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (counting, "Counting.calls"),
        (locking(), "lock"),
        (with_a_module_of_settings, "tests.pipeline.support.latest"),
    ],
)
def test_state_that_only_simulated_stages_would_share_sends_the_job_to_real_ones(make, name):
    runner = SimulatedRunner(job_of(make, models.vectors), steps=2)
    with leaving_no_trace():
        divergence = runner.divergence(runner.sharded())
    assert divergence.certain and f"The job changes {name}" in divergence.reason


def judged(make_module, batch):
    compare(ProcessRunner(job_of(make_module, batch), Check(steps=2)), stage := Stage("numerics"))
    return stage


@pytest.mark.ranks("gloo")
def test_real_stages_are_compared_with_the_unsharded_model_too(ranks):
    sound = ranks(2, judged, tied, models.tokens)[0]
    assert sound.outcome == "passed", sound.problems or sound.unchecked
    assert sound.facts["checkpoint_round_trip"] and sound.facts["optimizer_steps"] == 2
    assert "the loss" in ranks(2, judged, counting, models.vectors)[0].problems[0]


def test_the_report_draws_the_schedule():
    make = lambda: Task(torch.nn.Sequential(*(models.Block() for _ in "ab")), models.squared)  # noqa: E731
    report = dry_run(
        make, sharding=TWO, world_size=2, check={"stages": ["plan"]}, accumulate_grad_batches=3
    )
    assert facts(report, "plan")["schedule"]["idle_share"] == pytest.approx(1 / 4)
    render.show(report, Console(file=(text := io.StringIO()), width=80))
    for line in ("Ff..BBFbb.BB", ".FBBfbbFBB.."):
        assert "".join(5 * mark for mark in line) in text.getvalue()
    assert "hardly fills 2 stages" in text.getvalue()


def deep_llama():
    """Wide enough that the last backward puts off the weights' gradients."""
    net = models.llama(hidden_size=192, intermediate_size=704, head_dim=16, num_hidden_layers=4)
    return Task(net, lambda net, ids: net(ids, labels=ids, use_cache=False).loss, measuring.adamw)


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize(("schedule", "stages"), [("1f1b", 4), ("gpipe", 2), ("interleaved", 2)])
def test_each_stages_predicted_peak_is_that_of_real_ranks(ranks, schedule, stages):
    sharding = {"mesh": {"pipeline": stages}, "pipeline": {"schedule": schedule}}
    window = {"accumulate_grad_batches": 6}
    report = measuring.capacity(
        deep_llama, sharding, stages, data=loader(measuring.tokens), **window
    )
    assert report.ok, report.problems or report.unchecked
    real = ranks(stages, measuring.measured, deep_llama, measuring.tokens, sharding, window, True)
    found = facts(report, "capacity")
    assert found["state_bytes"] == real[found["rank"]]["state_bytes"]
    sends = [
        [c for c in own["collectives"] if c["kind"] == "send"]
        for own in (found, real[found["rank"]])
    ]
    assert sends[0] == sends[1] != []
    predicted = found["peak_bytes_by_stage"]
    assert predicted == pytest.approx({n: real[n]["peak_bytes"] for n in predicted}, rel=0.03)
