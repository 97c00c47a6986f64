"""The dry run as its user meets it: settings, the report, and what is left afterwards."""

import json
import os
import random

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from rich.console import Console
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shardtrain import dry_run
from shardtrain.cli.main import run
from shardtrain.dryrun import render
from shardtrain.dryrun.settings import read_check
from tests import models
from tests.dryrun.support import SPLIT_MLP, Stepping, facts, loader, stack
from tests.training import Task


def plan(make_module=stack, sharding=None, world_size=4, **arguments):
    arguments.setdefault("check", {"stages": "plan"})
    return dry_run(make_module, sharding=sharding, world_size=world_size, **arguments)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("80GiB", 80 * 2**30),
        ("80GB", 80 * 10**9),
        ("80 gb", 80 * 10**9),
        ("1.5 TiB", 3 * 2**39),
        (4096, 4096),
    ],
)
def test_memory_is_read_as_people_write_it(text, size):
    assert read_check({"memory": text}).memory == size


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"check": {"memory": 80}}, "check.memory: got 80"),
        ({"check": {"memory": "-1GB"}}, "check.memory"),
        ({"check": {"stages": ["numeric"]}}, "Did you mean numerics?"),
        ({"check": {"stages": []}}, "check.stages"),
        ({"check": {"step": 1}}, "Did you mean steps?"),
        ({"check": {"steps": 0}}, "check.steps"),
        ({"check": {"stages": "numerics", "shrink": ["a=1"]}}, "check.shrink"),
        ({"world_size": 0}, "world_size"),
        ({"world_size": 3, "sharding": SPLIT_MLP}, "sharding.mesh"),
        ({"sharding": {"rules": {"a": {"match": "*.nowhere", "spec": "whole"}}}}, "rules.a.match"),
        ({"precision": "12"}, "trainer: "),
        ({"max_stepz": 1}, "max_stepz"),
        ({"make_module": lambda: nn.Linear(1, 1)}, "make_module: returned a Linear"),
    ],
)
def test_a_wrong_config_is_reported_and_not_raised(arguments, words):
    report = plan(**arguments)
    assert (report.ok, report.exit_status) == (False, 2)
    assert words in report.problems[0]


def test_a_constructor_that_fails_is_reported_with_its_line():
    report = plan(lambda: 1 / 0)
    assert report.exit_status == 1
    assert "ZeroDivisionError at tests/dryrun/test_report.py" in report.problems[0]


def test_the_plan_of_a_model_larger_than_any_memory_is_folded_and_balanced():
    def huge():
        return Task(nn.Sequential(*(models.Block(2**16, 2**18) for _ in range(40))), None)

    found = facts(plan(huge, SPLIT_MLP, 1024), "plan")
    up = next(row for row in found["rows"] if row["name"] == "net.[0-39].up.weight")
    assert (up["count"], up["style"], up["style_rule"]) == (40, "colwise", "mlp_in")
    assert len(found["units"]) == 40 and len(found["weight_bytes_per_rank"]) == 1024
    assert sum(found["weight_bytes_per_rank"]) >= 4 * found["parameters"] > 2**42


def test_a_checkpoint_is_matched_against_the_model(tmp_path):
    torch.save({"state_dict": stack().state_dict()}, tmp_path / "a.ckpt")
    assert facts(plan(ckpt_path=tmp_path / "a.ckpt"), "plan")["checkpoint"]["fits"]
    wider = plan(lambda: stack(lambda: models.Block(6, 12)), ckpt_path=tmp_path / "a.ckpt")
    assert "net.blocks.0.up.weight is [12, 6], saved as [10, 6]" in wider.problems[0]
    assert plan(ckpt_path=tmp_path / "absent.ckpt").exit_status == 1


def test_a_model_on_the_meta_device_needs_a_checkpoint_and_gets_no_numerics(tmp_path):
    torch.save({"state_dict": stack().state_dict()}, tmp_path / "a.ckpt")
    arguments = {"train_dataloaders": loader(), "check": None}
    assert "meta device" in plan(lambda: stack().to("meta"), **arguments).problems[0]
    report = plan(lambda: stack().to("meta"), ckpt_path=tmp_path / "a.ckpt", **arguments)
    assert [stage.outcome for stage in report.stages] == ["passed", "passed", "could not run"]


def test_names_stay_text_in_the_terminal_and_on_the_page(tmp_path):
    name = "[bold red]<b>:smile:\x1b[2J"

    def make():
        return Task(nn.ModuleDict({name: nn.Linear(6, 2)}), lambda net, batch: net[name](batch)[7])

    report = plan(make, train_dataloaders=loader(), check=None)
    console = Console(width=200)
    with console.capture() as captured:
        render.show(report, console)
    assert "[bold red]<b>:smile:?[2J" in captured.get() and "FAILED" in captured.get()
    page, data = render.save(report, tmp_path)
    assert "[bold red]&lt;b&gt;:smile:" in page.read_text() and "<b>" not in page.read_text()
    assert json.loads(data.read_text()) == report.to_dict()


class Counting(pl.Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1


@pytest.mark.parametrize(
    "step", [lambda m, batch: models.squared(m.net, batch), lambda m, batch: 1 / 0]
)
def test_nothing_is_left_behind(tmp_path, monkeypatch, step):
    def state():
        patchable = (dist.get_rank, dist.new_group, torch.manual_seed, torch.get_rng_state)
        randomness = torch.get_rng_state().tolist(), random.getstate()
        flags = torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
        weights = [parameter.tolist() for parameter in module.parameters()]
        return patchable, torch.Tensor.tolist, randomness, flags, weights, dict(os.environ)

    monkeypatch.chdir(tmp_path)
    module, counting, data = Stepping(step), Counting(), loader()
    before = state()
    dry_run(
        lambda: module,
        sharding=None,
        world_size=2,
        train_dataloaders=data,
        check={"steps": 1},
        accelerator="cuda",
        deterministic=True,
        logger=pl.loggers.CSVLogger(tmp_path),
        callbacks=[counting, pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=1)],
    )
    assert state() == before
    assert not dist.is_initialized() and not counting.batches and not list(tmp_path.iterdir())
    assert not _get_current_dispatch_mode_stack() and not _get_current_function_mode_stack()


def command(folder, *overrides):
    status = run(["dry_run=true", f"run_dir={folder}", *overrides])
    return status, json.loads((folder / "dry_run.json").read_text())


def test_the_command_checks_a_cuda_cluster_job_and_shrinks_it_for_numerics(tmp_path, capsys):
    cluster = "trainer.accelerator=cuda trainer.devices=8 trainer.num_nodes=4 model.width=8192"
    shrink = "check.shrink=['model.width=16','data.batch_size=1']"
    small = "check.max_ranks=2 check.steps=1 check.memory=80GiB model.layers=2"
    status, report = command(tmp_path, *cluster.split(), *small.split(), shrink)
    assert (status, report["world_size"]) == (0, 32), report["problems"]
    assert [stage["outcome"] for stage in report["stages"].values()] == ["passed"] * 3
    assert report["stages"]["plan"]["parameters"] > 10**9
    assert (
        "PASSED" in capsys.readouterr().out and "PASSED" in (tmp_path / "dry_run.html").read_text()
    )
    assert not (tmp_path / "checkpoints").exists() and not (tmp_path / "metrics.csv").exists()


@pytest.mark.parametrize(
    ("overrides", "status"),
    [
        ("check.stages=[capacity] check.memory=1MiB", 1),
        ("check.memory=lots", 2),
        ("check.stages=[numerics] check.shrink=['model.widht=8']", 2),
        ("check.stages=[numerics] model.width=65536", 3),
    ],
)
def test_the_exit_status_follows_the_verdict(tmp_path, overrides, status):
    found, report = command(tmp_path, *overrides.split())
    assert (found, report["exit_status"], report["ok"]) == (status, status, False)


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "status"), [(64, 0), (1, 1)])
def test_llama_70b_fits_64_nodes_and_not_one(tmp_path, nodes, status):
    overrides = f"recipe=llama_70b trainer.num_nodes={nodes} check.stages=[capacity]"
    found, report = command(tmp_path, *overrides.split(), "check.memory=80GiB")
    assert found == status, report["problems"]
    assert report["stages"]["plan"]["parameters"] == 70_553_706_496
    # Each layer keeps an eighth of its input in float32, and of attention's two results in bf16.
    kept = 80 * 8192 * 8192 * (4 + 2 + 2) // 8
    found = report["stages"]["capacity"]
    assert (
        found["peak_bytes"]
        > sum(found["state_bytes"].values()) - found["state_bytes"]["gradients"] + kept
    )
