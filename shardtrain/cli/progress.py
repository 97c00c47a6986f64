"""One progress bar for the whole run, in optimizer steps. In a log file it is a few lines."""

import math
import time

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from shardtrain.cli.display import console, say

_LINES = 10  # in a log file, and more where they would be far apart
_SECONDS_BETWEEN_LINES = 60


class StepBar(ProgressBar):
    """Counts optimizer steps across epochs, and prints each validation's figures."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Progress | None = None
        self._shown_at, self._shown_step = 0.0, 0

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: object, sep: str = " ", **_: object) -> None:
        say(sep.join(map(str, args)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._enabled:
            return
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=24),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=console,
        )
        steps = trainer.estimated_stepping_batches
        total = steps if 0 < steps < math.inf else None
        self._bar.add_task("", total=total, completed=trainer.global_step)
        self._shown_at, self._shown_step = -math.inf, trainer.global_step
        if console.is_interactive:
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if self._bar is None:
            return
        task, step = self._bar.tasks[0], trainer.global_step
        self._bar.update(task.id, completed=step, description=_figures(trainer, validation=False))
        if console.is_interactive or step == self._shown_step:
            return
        is_round = task.total and (step % math.ceil(task.total / _LINES) == 0 or task.finished)
        if is_round or time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LINES:
            self._shown_at, self._shown_step = time.monotonic(), step
            console.print(self._bar.make_tasks_table([task]))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None and (figures := _figures(trainer, validation=True)):
            say(f"validation at step {trainer.global_step}: {figures}")

    def on_train_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if self._bar is not None and console.is_interactive:
            self._bar.stop()
        self._bar = None

    on_exception = on_train_end


def _figures(trainer: Trainer, validation: bool) -> str:
    return "  ".join(
        f"{name} {value:.4g}"
        for name, value in trainer.progress_bar_metrics.items()
        if name.startswith("val") == validation
    )
