"""float16 tensors under bfloat16 autocast, which on the CPU refuses to concatenate them."""

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy

from shardtrain import dry_run
from tests.dryrun.support import loader
from tests.models import Block, Stack, squared, vectors
from tests.ranks import on_cpu_ranks
from tests.strategy.fabric_loops import Data, launched
from tests.training import Task


class HalfBase(Block):
    """As a float16 checkpoint is, beside adapters that train in float32."""

    def __init__(self):
        super().__init__()
        self.base = torch.nn.Linear(6, 6).half().requires_grad_(False)
        self.register_buffer("table", torch.ones(6, dtype=torch.float16))

    def forward(self, x):
        return super().forward(x + self.base(x) * self.table.float())


@pytest.mark.parametrize("mesh", [{}, {"pipeline": 2}], ids=["shards", "stages"])
def test_simulated_ranks_gather_them(mesh):
    report = dry_run(
        lambda: Task(Stack(HalfBase), squared),
        sharding={"mesh": mesh},
        world_size=4,
        precision="bf16-mixed",
        train_dataloaders=loader(vectors),
    )
    assert report.ok, report.problems or report.unchecked


def steps_in_fabric():
    """Which shares buffers under autocast. DDP cannot, so its own are equal from the start."""

    def loss_under(strategy):
        torch.manual_seed(0)
        model = Stack(HalfBase)
        with launched(strategy, precision="bf16-mixed") as fabric:
            for block in model.blocks:
                block.table += dist.get_rank() * (strategy is None)
            model, x = fabric.setup_module(model), Data(0, fabric.device)(0)
            return [squared(model, x).item() for _ in range(2)]

    unsharded = DDPStrategy(broadcast_buffers=False)
    assert loss_under(None) == pytest.approx(loss_under(unsharded))


@on_cpu_ranks
def test_rank_0s_buffers_of_that_type_reach_the_others(ranks):
    ranks(2, steps_in_fabric)
