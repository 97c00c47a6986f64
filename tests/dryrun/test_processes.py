"""Real ranks: they agree with simulated ones, and show what those cannot."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from shardtrain import dry_run
from shardtrain.dryrun import rank
from shardtrain.dryrun.job import TrainerJob, leaving_no_trace
from shardtrain.dryrun.numerics.compare import compare
from shardtrain.dryrun.numerics.simulation import SimulatedRunner
from shardtrain.dryrun.processes import ProcessRunner
from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.settings import Check
from shardtrain.plan.config import load_config
from tests import models
from tests.dryrun.support import SPLIT_MLP, block_with, loader, stack
from tests.models import CASES
from tests.ranks import on_gloo


def dropping():
    return stack(block_with(lambda: torch.nn.Dropout(0.3)))


JOBS = {
    "batch norm": (CASES["conv"].module, models.images, None, 2),
    "split dropout": (dropping, models.vectors, SPLIT_MLP, 4),
}


def job(name):
    make_module, make_batch, sharding, size = JOBS[name]
    config = load_config(sharding)
    return TrainerJob(
        make_module=make_module,
        make_data=lambda: {"train_dataloaders": loader(make_batch)},
        make_trainer_args=lambda: {"gradient_clip_val": 0.1},
        config=config,
        mesh=config.resolve_mesh(size),
        on_cuda=False,
    )


def on_real_ranks(name):
    stage = Stage("processes")
    runner = ProcessRunner(job(name), Check(steps=2))
    record = runner.sharded().record
    rank.compare(runner, stage)
    return record, stage


@pytest.mark.parametrize("name", JOBS)
@on_gloo
def test_simulated_ranks_give_the_numbers_of_real_ones(ranks, name):
    mesh = job(name).mesh
    real, stage = ranks(mesh.size(), on_real_ranks, name)[0]
    assert (stage.outcome, stage.problems, stage.unchecked) == ("passed", [], [])
    with leaving_no_trace():
        simulated = SimulatedRunner(job(name), 2).sharded().record
    comparison = compare(simulated, real, mesh)
    assert not comparison.differences
    assert {"loss", "gradient", "clipped gradient", "weight"} <= comparison.largest.keys()


def processes(make_module, data=None, **check):
    check = {"stages": ["processes"], "steps": 2, **check}
    data = loader() if data is None else data
    return dry_run(make_module, sharding=None, world_size=64, train_dataloaders=data, check=check)


@pytest.mark.slow
def test_streams_that_end_at_different_times_are_caught():
    class Stream(IterableDataset):
        def __iter__(self):
            return (models.vectors() for _ in range(1 + dist.get_rank()))

    report = processes(stack, DataLoader(Stream(), batch_size=None), processes=2, timeout=20)
    assert report.exit_status == 1, report.unchecked
    assert "training loader" in report.problems[0]
