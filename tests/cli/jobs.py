"""A user's own code, and callbacks that make things happen at a known step."""

import hashlib
import os
import select
import signal
import threading
import time
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from torch import nn


class Regression(L.LightningModule):
    def __init__(self, hidden=4):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 1))

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Points(L.LightningDataModule):
    def __init__(self, count=8, num_workers=0):
        super().__init__()
        self.count, self.num_workers = count, num_workers

    def train_dataloader(self):
        points = torch.randn(self.count, 3, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.DataLoader(points, batch_size=2, num_workers=self.num_workers)


class SelfFeeding(Regression):
    def train_dataloader(self):
        return Points().train_dataloader()


class BuiltLate(SelfFeeding):
    def configure_model(self):
        self.extra = getattr(self, "extra", None) or nn.Linear(1, 1)


class Broken(Regression):
    def __init__(self):
        raise KeyError("a fault in the user's constructor")


class AtBatch(L.Callback):
    """Acts before a batch, counted over the whole run, on one rank. With `once`, a file's path,
    only the first start that gets there acts."""

    def __init__(self, batch, rank=0, once=None):
        self.batch, self.rank, self.once = batch, rank, once and Path(once)

    def on_train_batch_start(self, trainer, *_):
        batch = trainer.fit_loop.epoch_loop.total_batch_idx
        is_done = self.once and self.once.exists()
        if (batch, trainer.global_rank) == (self.batch, self.rank) and not is_done:
            self.act()

    def mark(self):
        if self.once:
            self.once.touch()


class Signal(AtBatch):
    def __init__(self, name, **when):
        super().__init__(**when)
        self.name = name

    def act(self):
        self.mark()
        os.kill(os.getpid(), signal.Signals[self.name])


class Fail(AtBatch):
    def act(self):
        self.mark()
        raise KeyError("a fault in the user's code")


class AwaitSignal(AtBatch):
    def act(self):
        readable, writable = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writable)
        self.mark()
        select.select([readable], [], [], 200)
        signal.set_wakeup_fd(-1)


class LateWorker(L.Callback):
    """Leaves a Gloo worker of rank 1 freeing a tensor until after the program's last line, as a
    busy machine does by chance."""

    def teardown(self, trainer, *_, **__):
        LateWorker.group = dist.group.WORLD  # a reference that keeps the workers alive
        tensor, freeing, dropped = torch.ones(1), threading.Event(), Path("dropped")
        if trainer.global_rank == 0:
            while not dropped.exists():
                time.sleep(0.01)
            dist.all_reduce(tensor)
            return
        tensor.cargo = _SlowToFree(freeing)
        dist.all_reduce(tensor, async_op=True)
        del tensor
        dropped.touch()
        freeing.wait()


class _SlowToFree:
    def __init__(self, freeing):
        self.freeing = freeing

    def __del__(self):
        self.freeing.set()
        threading.main_thread().join()
        end = time.monotonic() + 1
        while time.monotonic() < end:
            hashlib.sha256(bytes(2**20))  # busy, and takes the GIL again and again
        Path("freed").touch()


class FailsAfterSaving(L.pytorch.callbacks.Checkpoint):
    """As a kill would, at once after the save of this step."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            raise KeyError("just after a save")


class Draws(L.Callback):
    """Writes down each rank's first random number and batch, and its threads."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 0:
            with torch.random.fork_rng():
                seen = {"random": torch.rand(()).item(), "batch": batch.tolist()}
            seen["threads"] = torch.get_num_threads()
            torch.save(seen, Path(trainer.default_root_dir, f"draws-{trainer.global_rank}.pt"))
