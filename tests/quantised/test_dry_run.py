"""The dry run's stages on quantised weights."""

from functools import partial

import pytest

from shardtrain import dry_run
from tests.dryrun.support import assert_passes, facts, loader
from tests.quantised.support import qlora, tokens


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
def test_plan_numerics_and_capacity_pass(llama, kind):
    report = dry_run(
        partial(qlora, llama, kind),
        sharding=None,
        world_size=2,
        train_dataloaders=loader(tokens),
        check={"stages": ["numerics", "capacity"], "steps": 1, "memory": "1GiB"},
    )
    assert_passes(report)
    assert facts(report, "capacity")["peak_bytes"]
