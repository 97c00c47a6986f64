"""Preemption: on a signal, all ranks save after the same step, and Slurm gets the job back."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from shardtrain.comm.step_exchange import StepExchange
from shardtrain.comm.world import Counts
from shardtrain.strategy import internals, packages

Handler = Callable[[int, FrameType | None], object] | int | None
_WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_SIGNALS = [signal.SIGTERM, *_WARNINGS]


class SaveOnSignal(Callback):
    """Stops `fit` with exit status 128 plus the signal's number. It goes last among the callbacks.

    Lightning's own handlers save and broadcast inside the handler, which deadlocks when one rank
    lags. Without `path`, the checkpoint gets the name from which Lightning resumes a Slurm job.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._received: set[int] = set()
        self._agreed: list[signal.Signals] | None = None  # by this step's exchange
        self._step = 0
        self._displaced: dict[int, Handler] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Early, so that dataloader workers inherit a handler: Slurm signals them too.
        self._received.clear()
        self._displaced = self._listen(_WARNINGS)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen([signal.SIGTERM])  # over Lightning's, which restores the original itself

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen([signal.SIGTERM])
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if trainer.global_step == self._step:  # accumulated gradients are not in a checkpoint
            return
        self._step = trainer.global_step
        is_last = trainer.global_step >= trainer.max_steps > 0
        if not is_last and (received := self._received_by_any(trainer)):
            self._stop(trainer, received)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for number, handler in self._displaced.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._displaced = {}

    def _listen(self, numbers: list[signal.Signals]) -> dict[int, Handler]:
        if threading.current_thread() is not threading.main_thread():
            return {}
        return {number: signal.signal(number, self.note) for number in numbers}

    def note(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)

    def _received_by_any(self, trainer: Trainer) -> signal.Signals | None:
        agreed, self._agreed = self._agreed, None
        if agreed is not None:
            return next(iter(agreed), None)
        on_any_rank = partial(trainer.strategy.reduce_boolean_decision, all=False)
        if not on_any_rank(bool(self._received)):
            return None
        return next(n for n in _SIGNALS if on_any_rank(n in self._received))

    def counts(self) -> Counts:
        return {number.name: 1 for number in _SIGNALS if number in self._received}

    def settle(self, totals: Counts) -> None:
        self._agreed = [number for number in _SIGNALS if totals.get(number.name)]

    def _stop(self, trainer: Trainer, received: signal.Signals) -> None:
        path = self.path or internals.slurm_checkpoint_path(trainer, trainer.default_root_dir)
        path = trainer.strategy.broadcast(path)
        trainer.save_checkpoint(path)
        if hasattr(trainer.strategy, "finish_saving"):
            trainer.strategy.finish_saving()
        # The loop would log this step only after the callbacks.
        internals.end_logged_batch(trainer)
        internals.log_step(trainer)
        for logger in trainer.loggers:
            logger.finalize("finished")
        if trainer.is_global_zero:
            _tell(f"Stopped by {received.name} after step {self._step}. Checkpoint: {path}")
            cluster = getattr(trainer.strategy, "cluster_environment", None)
            if getattr(cluster, "auto_requeue", True):
                _requeue(received)
        trainer.strategy.barrier()  # a launcher ends the other ranks as soon as one exits
        raise packages.matching(SIGTERMException, trainer)(128 + received)


def attach(run: ExitStack, trainer: Trainer, exchange: StepExchange) -> None:
    """Make sure that `fit` saves on a signal, unless its ranks are only simulated."""
    if dist.is_initialized() and dist.get_backend() == "fake":
        return
    callbacks = internals.callbacks.get(trainer)
    saver = next((one for one in callbacks if isinstance(one, SaveOnSignal)), None)
    if saver is None:
        callbacks.append(saver := SaveOnSignal())
    exchange.participants.append(saver)
    # Lightning's handler is in place until training starts, and would make a collective.
    run.enter_context(internals.note_sigterm.patched(trainer, saver.note))


def _requeue(received: signal.Signals) -> None:
    env = os.environ
    if "SLURM_JOB_ID" not in env or env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in env:  # the plain id of one task stands for the whole array
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    try:
        # SIGTERM also comes when Slurm has requeued the job itself, or the user has cancelled it.
        if received != signal.SIGTERM or _slurm("squeue", "-h", "-o", "%T", "-j", job) == "RUNNING":
            _tell(f"Requeuing Slurm job {job}.")
            _slurm("scontrol", "requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        _tell(f"Slurm job {job} was not requeued, so submit it again: {reason}")


def _slurm(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    return done.stdout.strip()


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
