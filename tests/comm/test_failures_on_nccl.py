"""A failure ends every rank of a user's script, though NCCL tells the host nothing."""

import multiprocessing
import os
import sys
import time
import traceback

import pytest
import torch.distributed as dist

from shardtrain import ShardedStrategy, ShardingError
from tests.models import Stack, vectors
from tests.ranks import expect_a_stuck_collective, on_stand_in
from tests.training import Task, batches, quiet_trainer

pytestmark = on_stand_in


class Failing(Task):
    def __init__(self, how, culprit, reads_loss):
        super().__init__(Stack(depth=4), None)
        self.how, self.culprit, self.reads_loss = how, culprit, reads_loss

    def training_step(self, x, batch_idx):
        if batch_idx == 4:
            expect_a_stuck_collective()
        for number, block in enumerate(self.net.blocks):
            if (batch_idx, number, self.global_rank) == (4, 1, self.culprit):
                if self.how == "raises":
                    raise MemoryError("the first cause")
                if self.how == "is killed":
                    os.kill(os.getpid(), 9)
                if self.how == "syncs":
                    dist.all_reduce(x.detach().sum())
                    x.sum().item()
                x = x * self.net.blocks[3].up.weight.mean()  # a gather that nobody serves
            x = block(x)
        self.log("loss", x.mean().item() if self.reads_loss else x.mean())
        return x.mean()


def script(rank, port, log, *fault):
    """As a launcher would start it, with Python's exit handlers and no help to end it."""
    import atexit

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=3)
    trainer, data = quiet_trainer(ShardedStrategy()), batches(vectors, 8)
    try:
        trainer.fit(Failing(*fault), data)
    except Exception:
        traceback.print_exc()
        with pytest.raises(ShardingError, match="cannot train again"):
            trainer.fit(Failing(*fault), data)
        print("refused to go on", file=sys.stderr)
        atexit._run_exitfuncs()
        sys.exit(1)


@pytest.mark.parametrize(
    ("how", "culprit", "reads_loss", "cause"),
    [
        ("raises", 1, False, "MemoryError: the first cause"),
        ("raises", 0, True, "MemoryError: the first cause"),
        ("is killed", 0, False, "Rank 0 is gone"),
        ("is killed", 2, True, "Rank 2 is gone"),
        ("branches", 1, False, "rank 1: gathering net.blocks.3.up.weight"),
        ("branches", 1, True, "rank 1: gathering net.blocks.3.up.weight"),
        ("syncs", 2, True, "rank 2 in another one"),
    ],
)
def test_all_ranks_end_and_show_the_first_cause(tmp_path, how, culprit, reads_loss, cause):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    logs, context = (
        [tmp_path / str(rank) for rank in range(3)],
        multiprocessing.get_context("forkserver"),
    )
    processes = [
        context.Process(target=script, args=(rank, store.port, log, how, culprit, reads_loss))
        for rank, log in enumerate(logs)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 90  # the strategy's timeout is 30 minutes
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    for rank, log in enumerate(logs):
        output = log.read_text()
        if (how, rank) != ("is killed", culprit):
            assert statuses[rank] == 1 and cause in output, f"rank {rank}: {output}"
            assert "refused to go on" in output or f"Rank {rank} stops" in output, output
            # Only the user's own read may find the device stuck: no clean-up does.
            blocks = [line for line in output.splitlines() if "the host blocks" in line]
            assert all(__name__ in line for line in blocks), blocks
