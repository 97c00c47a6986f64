import os
import subprocess
import sys
from pathlib import Path

import torch

from shardtrain.plan.summary import bytes_per_rank, fingerprint, rows
from tests.plan.support import language_model, plan_of

RULES = {
    "mlp_in": {"match": "*.up", "parallel": "colwise", "spec": "whole"},
    "mlp_out": {"match": "*.down", "parallel": "rowwise"},
    "odd": {"match": "*.3.norm", "spec": "chunk", "ranks": [1]},
}


def example(**changes):
    return plan_of(language_model(layers=12), 4, 2, **({"rules": RULES} | changes))


def test_repeated_blocks_fold_into_one_row_unless_a_rule_sets_one_apart():
    table = {row.name: row for row in rows(example())}
    up = table["net.blocks.[0-11].mlp.up.weight"]
    assert (up.unit, up.count, up.bytes) == ("net.blocks.[0-11]", 12, 12 * 48 * 16 * 4)
    assert (up.spec, up.ranks, up.style, up.style_rule) == ("whole", "0-1", "colwise", "mlp_in")
    assert table["net.blocks.[0-2,4-11].norm.weight"].spec_rule is None
    assert table["net.blocks.3.norm.weight"].ranks == "1"
    assert table["net.embed.weight"].tied == ("net.head.weight",)


def test_rows_and_ranks_count_each_byte_once():
    model = language_model()
    total, plan = sum(weight.nbytes for weight in model.parameters()), plan_of(model, 3)
    assert sum(row.bytes for row in rows(plan)) == sum(bytes_per_rank(plan)) == total


def test_the_plan_does_not_depend_on_where_the_weights_are():
    with torch.device("meta"):
        weightless = example()
    assert weightless == example()


def test_any_change_to_the_plan_changes_the_fingerprint():
    moved = RULES | {"odd": RULES["odd"] | {"ranks": [0]}}
    changes = [{}, {"rules": moved}, {"defer_reduce": True}, {"compile": True}, {"units": "*.mlp"}]
    changes.append({"autocast_dtype": torch.bfloat16})
    assert len({fingerprint(example(**change)) for change in changes}) == len(changes)


def test_another_process_gets_the_same_fingerprint():
    code = "from tests.plan.test_summary import *; print(fingerprint(example()))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        text=True,
    )
    assert printed.strip() == fingerprint(example())
