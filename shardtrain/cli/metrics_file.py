"""metrics.csv, as one table across restarts. Lightning's CSVLogger would delete it at each."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only


class MetricsFile(Logger):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = Path(path)
        self._columns: list[str] = []

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in the run's config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **{name: float(value) for name, value in metrics.items()}}
        if "epoch" in metrics:
            row["epoch"] = int(metrics["epoch"])
        if not self._columns:  # a restart goes through the steps since its checkpoint again
            self._rewrite(row, before=step)
        elif row.keys() - self._columns:
            self._rewrite(row, before=None)
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _rewrite(self, row: Mapping[str, Any], before: int | None) -> None:
        """Give the file `row`'s columns too, and keep the rows of the steps `before`."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        partial = self.path.with_suffix(".partial")
        with (
            self.path.open(newline="", encoding="utf-8-sig", errors="replace") as old,
            partial.open("w", newline="", encoding="utf-8") as new,
        ):
            reader = csv.DictReader(old)
            self._columns = list(dict.fromkeys([*(reader.fieldnames or ()), *row]))
            writer = csv.DictWriter(new, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(kept for kept in reader if _is_before(kept.get("step"), before))
        partial.replace(self.path)


def _is_before(step: str | None, limit: int | None) -> bool:
    return limit is None or not (step and step.isdecimal()) or int(step) < limit
