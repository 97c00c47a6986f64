"""metrics.csv, as one table across restarts. Lightning's CSVLogger would delete it at each."""

import csv
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from shardtrain.patching import patched
from shardtrain.strategy import internals

Row = Mapping[str, str]


class MetricsFile(Logger):
    """Appends rows, and first cuts off those that a restart will log again."""

    name = ""
    version = ""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = Path(path)
        self._columns: list[str] = []
        self.is_early = False  # while it is given a row that will be logged again
        self._early: set[tuple[int | None, str]] = set()

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *_: object, **__: object) -> None:
        """They are in the run's config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        names = [name for name in metrics if name != "epoch" and (step, name) not in self._early]
        if not names:
            return
        if self.is_early:
            self._early = {key for key in self._early if key[0] == step}
            self._early.update((step, name) for name in names)
        row = {"step": step} | {name: float(metrics[name]) for name in names}
        if "epoch" in metrics:
            row["epoch"] = int(metrics["epoch"])
        if not self._columns:  # a restart goes through the steps since its checkpoint again
            self._rewrite(row, partial(_is_earlier, step, names))
        elif row.keys() - self._columns:
            self._rewrite(row, lambda old: True)
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _rewrite(self, row: Mapping[str, object], keep: Callable[[Row], bool]) -> None:
        """Give the file `row`'s columns too, and cut it at the first row not to `keep`."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        draft = self.path.with_suffix(".partial")
        with (
            self.path.open(newline="", encoding="utf-8-sig", errors="replace") as old,
            draft.open("w", newline="", encoding="utf-8") as new,
        ):
            reader = csv.DictReader(old)
            self._columns = list(dict.fromkeys([*(reader.fieldnames or ()), *row]))
            writer = csv.DictWriter(new, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(takewhile(keep, reader))
        draft.replace(self.path)


def _is_earlier(step: int | None, names: list[str], old: Row) -> bool:
    """A step has several rows, and a restart may begin with its last: the validation's."""
    if step is None or not (old.get("step") or "").isdecimal():
        return True
    return int(old["step"]) < step or (int(old["step"]) == step and not any(map(old.get, names)))


class LogBeforeSaving(Callback):
    """Lightning logs a step after its checkpoint, so a kill in between would lose the row."""

    def on_save_checkpoint(self, trainer: Trainer, *_: object) -> None:
        files = [logger for logger in trainer.loggers if isinstance(logger, MetricsFile)]
        if not (files and trainer.training) or trainer.interrupted:
            return
        batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
        epochs: Any = trainer.fit_loop.epoch_progress.current
        with ExitStack() as stack:
            stack.enter_context(internals.loggers.patched(trainer, [*files]))
            for file in files:
                stack.enter_context(patched(file, "is_early", True))
            if batches.processed > batches.completed:
                internals.log_step(trainer)
            elif epochs.processed > epochs.completed:
                last = internals.logged_steps.get(trainer) - 1
                with internals.logged_steps.patched(trainer, last):
                    internals.log_metrics(trainer, internals.metrics.get(trainer)["log"])
