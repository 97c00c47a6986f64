"""Each test has ranks of its own, and fails if they do not answer in time."""

import sys
import time
import traceback
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from shardtrain import ShardedStrategy, ShardingError
from tests.cli.support import started
from tests.models import Stack, squared, vectors
from tests.ranks import expect_a_stuck_collective, on_cpu_ranks
from tests.strategy.test_batch_sync import Stream
from tests.training import Task, batches, quiet_trainer


def error_of(module, data, sharding=None, **options):
    strategy = ShardedStrategy({"units": "*.blocks.*", **(sharding or {})}, **options)
    with pytest.raises(ShardingError) as caught:
        quiet_trainer(strategy).fit(module, data)
    return str(caught.value)


def call_different_modules(step):
    class Branching(Task):
        def on_train_batch_start(self, x, batch_idx):
            if batch_idx == step:
                expect_a_stuck_collective()
                time.sleep(dist.get_rank() == 1)  # a rank that lags is named where it still is
            self.steps_begun = batch_idx
            with torch.no_grad():  # the blocks have equal shapes
                self.net.blocks[1 + (batch_idx == step and dist.get_rank() == 1)](x)

    module = Branching(Stack(), squared)
    message = error_of(module, batches(vectors, 6))
    assert module.steps_begun == step
    return message


@pytest.mark.parametrize("step", [0, 4])
def test_ranks_in_different_forwards_all_learn_who_was_where(ranks, step):
    for message in ranks.alone(3, call_different_modules, step):
        assert "rank 0, rank 2: entering net.blocks.1" in message
        assert "rank 1: entering net.blocks.2" in message


def rank_zero_prints_a_norm(stuck):
    class Printing(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 1 and dist.get_rank() == 0:
                print(self.net.head.weight.norm())
            elif batch_idx == 1 and stuck:
                time.sleep(7)

    return error_of(Printing(Stack(), squared), batches(vectors, 2), timeout=4 if stuck else 600)


def test_a_collective_that_one_rank_reaches_is_named_at_once(ranks):
    for message in ranks.alone(2, rank_zero_prints_a_norm, False):
        assert "rank 0: gathering net.head.weight" in message and "p.detach()[...]" in message
        assert f"{Path(__file__).name}:" in message and "sharding.units" not in message


def one_rank_syncs(how):
    class Syncing(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx != 4:
                return
            expect_a_stuck_collective()
            if dist.get_rank() == 0 and how == "torchmetrics":
                self.metric.update(1.0)
                self.metric.compute()
            elif dist.get_rank() == 0 and how == "log":
                self.log("only here", 1.0, sync_dist=True)
            elif dist.get_rank() == 0:
                dist.all_reduce(torch.ones(1), async_op=True).wait()

    module = Syncing(Stack(), squared)
    module.metric = MeanMetric()
    return error_of(module, batches(vectors, 8))


@on_cpu_ranks
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("torchmetrics", ["rank 0: in torch.distributed.barrier", "through torchmetrics"]),
        ("by hand", ["rank 0 in another one", "in on_train_batch_end"]),
        ("log", ["rank 0: reducing a value", "without sync_dist"]),
    ],
)
def test_a_wait_in_anyones_collective_ends_with_both_places(ranks, how, words):
    message = ranks.first_to_finish(2, one_rank_syncs, how)
    assert all(word in message for word in words) and "  rank 1: " in message, message


def one_rank_is_busy():
    class Slow(Task):
        def on_train_start(self):
            dist.monitored_barrier()  # after which Gloo's counts of collectives differ for good

        def on_train_batch_end(self, outputs, batch, batch_idx):
            end = time.monotonic() + 9 * (batch_idx == 4 and dist.get_rank() == 2)
            for _ in iter(lambda: time.monotonic() < end, False):
                if end < 0:  # the jump back from here has no line number
                    break

    module = Slow(Stack(), squared)
    module.register_buffer("shared", torch.ones(1))
    quiet_trainer(ShardedStrategy(timeout=60)).fit(module, batches(vectors, 6))
    return module.global_step


@pytest.mark.ranks("gloo")
def test_a_rank_that_is_only_slow_is_waited_for(ranks):
    assert ranks.alone(3, one_rank_is_busy) == [6] * 3


def raises_beside_a_saver(culprits, saver, folder):
    class Raising(Task):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                expect_a_stuck_collective()
            if batch_idx == 2 and dist.get_rank() in culprits:
                raise ValueError("the first cause")
            return super().training_step(batch, batch_idx)

    class OwnSaver(pl.Callback):
        def on_exception(self, trainer, *_):
            trainer.save_checkpoint(folder / "own.ckpt")

    callback = {
        "best": lambda: ModelCheckpoint(folder, save_on_exception=True, save_last="link"),
        "plain": lambda: OnExceptionCheckpoint(folder),
        "own": OwnSaver,
    }[saver]()
    trainer = quiet_trainer(None, callbacks=[callback], enable_checkpointing=saver != "own")
    with pytest.raises(Exception) as caught:
        trainer.fit(Raising(Stack(), squared), batches(vectors, 4))
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("culprits", "saver"), [([1], "best"), ([0], "plain"), ([1], "own"), ([0, 1], "best")]
)
def test_a_save_on_exception_never_hides_it(ranks, culprits, saver, tmp_path):
    for shown in ranks.alone(2, raises_beside_a_saver, culprits, saver, tmp_path):
        assert "ValueError: the first cause" in shown
    assert bool(list(tmp_path.glob("*.ckpt"))) == (len(culprits) == 2)


def test_a_wait_ends_after_the_timeout_with_where_each_rank_was(ranks):
    for message in ranks.alone(2, rank_zero_prints_a_norm, True):
        assert "waited 4 s" in message
        assert (
            message.count(f"{Path(__file__).name}:") == message.count("in on_train_batch_end") == 2
        )


def train_on_unequal_loaders(sized):
    data = batches(vectors, 2 + dist.get_rank())
    return error_of(
        Task(Stack(), squared), data if sized else DataLoader(Stream(), 2 - dist.get_rank())
    )


def test_unequal_training_loaders_give_the_counts(ranks):
    for message in ranks(2, train_on_unequal_loaders, True):
        assert "rank 0 has 2, rank 1 has 3" in message
    for message in ranks.alone(2, train_on_unequal_loaders, False):
        assert "rank 0: starting the last of its training loader's 2 batches" in message


SCRIPT = """
import os, signal, sys, time, torch, lightning.pytorch as pl, shardtrain

class Failing(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            print(f"pid {os.getpid()} ", flush=True)
        if batch_idx == 3 and self.global_rank == int(sys.argv[1]):
            if sys.argv[2] == "raise":
                raise ValueError("the first fault")
            os.kill(os.getpid(), signal.SIGKILL)
        if batch_idx == 3 and sys.argv[3] == "stuck":
            time.sleep(600)
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

strategy = shardtrain.ShardedStrategy({"mesh": {"pipeline": int(sys.argv[4])}})
trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, barebones=True, max_epochs=1)
trainer.fit(Failing(), torch.utils.data.DataLoader(torch.ones(20, 4)))
"""


def output_of_failing(folder, *arguments):
    """Returns once every rank has closed it."""
    with started([sys.executable, *arguments], folder) as job:
        output = "".join(job.communicate(timeout=120))
    assert job.returncode != 0
    return output


KILLED_EARLY = """
import os, signal, lightning.pytorch as pl, shardtrain

class Dying(shardtrain.ShardedStrategy):
    def setup_environment(self):
        if self.local_rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        super().setup_environment()

from tests.cli.jobs import SelfFeeding
from tests.ranks import on_every_kind

pytestmark = on_every_kind
pl.Trainer(strategy=Dying(), accelerator="cpu", devices=2, barebones=True).fit(SelfFeeding())
"""


def test_rank_1_ends_when_rank_0_is_killed_before_they_have_met(tmp_path):
    (tmp_path / "job.py").write_text(KILLED_EARLY)
    assert "Rank 1 stops. Rank 0 ended during start-up." in output_of_failing(tmp_path, "job.py")


@pytest.mark.parametrize("case", ["1 raise waiting 1", "0 kill stuck 1", "0 kill waiting 2"])
def test_when_one_rank_fails_all_end(tmp_path, case):
    (tmp_path / "job.py").write_text(SCRIPT)
    output = output_of_failing(tmp_path, "job.py", *case.split())
    assert output.count("pid ") == 2
    if "raise" in case:
        first = output.split("Traceback")[1]
        assert "ValueError: the first fault" in first and "job.py" in first
    else:
        assert ("Rank 1 stops" if "stuck" in case else "Rank 0 is gone") in output
