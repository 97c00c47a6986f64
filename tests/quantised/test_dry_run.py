"""The dry run's stages on quantised weights."""

import json
from functools import partial

import pytest

from shardtrain import dry_run
from shardtrain.cli.main import run
from tests.cli.support import ROOT
from tests.dryrun.support import assert_passes, facts, loader
from tests.quantised.support import qlora, tokens


@pytest.mark.parametrize(("kind", "deferred"), [("nf4", True), ("int8", False), ("torchao", True)])
def test_plan_numerics_and_capacity_pass(llama, kind, deferred):
    report = dry_run(
        partial(qlora, llama, kind, deferred=deferred),
        sharding=None,
        world_size=2,
        train_dataloaders=loader(tokens),
        check={"stages": ["numerics", "capacity"], "steps": 1, "memory": "1GiB"},
    )
    assert_passes(report)
    assert facts(report, "capacity")["peak_bytes"]


@pytest.mark.slow
def test_qlora_on_llama_70b_fits_two_cards_of_24_gib(tmp_path):
    recipe = ROOT / "recipes/llama_70b_qlora.yaml"
    status = run([f"recipe={recipe}", "dry_run=true", "check.memory=24GiB", f"run_dir={tmp_path}"])
    report = json.loads((tmp_path / "dry_run.json").read_text())
    assert (status, report["world_size"]) == (0, 2), report["problems"]
    plan, capacity = report["stages"]["plan"], report["stages"]["capacity"]
    # 68 billion weights of 4.127 bits each, two float32 tables and the adapters.
    whole = 68_451_041_280 * 4.127 / 8 + 4 * (2 * 128256 * 8192 + plan["trainable_parameters"])
    assert sum(plan["weight_bytes_per_rank"]) == pytest.approx(whole, rel=1e-3)
    assert capacity["peak_bytes"] < 0.9 * 24 * 2**30 < capacity["host_peak_bytes"]


def test_capacity_follows_8_bit_inference_whose_sizes_depend_on_outliers(llama):
    report = dry_run(
        lambda: qlora(llama, "int8").eval(),
        sharding=None,
        world_size=2,
        train_dataloaders=loader(tokens),
        check={"stages": ["capacity"], "memory": "1GiB"},
    )
    assert report.ok and facts(report, "capacity")["peak_bytes"], report.unchecked
