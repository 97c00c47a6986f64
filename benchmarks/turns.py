"""Runs contenders in processes of their own, which take turns.

A shared machine's speed drifts by more than contenders differ. Taking turns cancels the drift, and
separate processes keep one contender's heap from slowing another.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier, Semaphore

import lightning.pytorch as pl
import torch
import torch.distributed as dist

WARM_UP = 3  # steps, in which every contender sets itself up


@dataclass
class Turns:
    everyone: Barrier
    own: Semaphore
    following: Semaphore

    def meet(self):
        """Before the first turn and after the last, so that no set-up runs during a turn."""
        self.everyone.wait()

    def begin(self):
        self.own.acquire()
        dist.barrier()

    def end(self):
        self.following.release()


class Stopwatch(pl.Callback):
    """Times whole steps, and lets the other contenders take their turns in between."""

    def __init__(self, turns, steps_per_turn, clock=time.perf_counter):
        self._turns, self._steps_per_turn, self._clock = turns, steps_per_turn, clock
        self.seconds, self.losses = [], []

    def setup(self, trainer, module, stage):
        self.set_up = -time.thread_time()

    def on_train_start(self, trainer, module):
        self.set_up += time.thread_time()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        timed = batch_idx + 1 - WARM_UP
        if timed > 0:
            self.seconds.append(self._clock() - self._began)
        if timed >= 0 and timed % self._steps_per_turn == 0:
            if timed:
                self._turns.end()
            if not timed or trainer.is_last_batch:
                self._turns.meet()
            if not trainer.is_last_batch:
                self._turns.begin()
        self._began = self._clock()


def command_line(about, **choices):
    """`--device`, `--ranks`, and an option for each of the further `choices`."""
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, help="default: 2 on CPU, or every card")
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values)
    options = parser.parse_args()
    options.ranks = options.ranks or (torch.cuda.device_count() if options.device == "cuda" else 2)
    return options


def in_turns(function, contenders, ranks, device):
    """Rank 0's `function(contender, turns)` for each, on ranks with one thread each."""
    context, count = torch.multiprocessing.get_context("spawn"), len(contenders) * ranks
    everyone = context.Barrier(count)
    turns = [context.Semaphore(int(number < ranks)) for number in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = function, contenders, ranks, device, folder, everyone, turns
        torch.multiprocessing.spawn(_rank, arguments, count)
        return {
            contender: torch.load(f"{folder}/{number}/result", weights_only=False)
            for number, contender in enumerate(contenders)
        }


def _rank(number, function, contenders, ranks, device, folder, everyone, turns):
    contender, rank = divmod(number, ranks)
    os.environ.update(LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    os.makedirs(home := f"{folder}/{contender}", exist_ok=True)
    os.chdir(home)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{home}/store", rank=rank, world_size=ranks)
    own = Turns(everyone, turns[number], turns[(number + ranks) % len(turns)])
    result = function(contenders[contender], own)
    if rank == 0:
        torch.save(result, "result")
    everyone.wait()
    os._exit(0)  # the peers leave process groups behind, which can abort an orderly exit


def quartiles(values, unit="", digits=2):
    low, middle, high = (f"{value:.{digits}f}" for value in statistics.quantiles(values, n=4))
    return f"{middle}{unit} ({low} to {high})"


def milliseconds(seconds):
    return quartiles([1e3 * value for value in seconds], " ms", 0)


def ratios(above, below):
    """Of steps that ran next to each other."""
    return [one / other for one, other in zip(above, below, strict=True)]
