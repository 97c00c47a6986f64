"""One real rank of the processes stage. Lightning's launcher runs this again for the rest."""

import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from typing_extensions import override

from shardtrain.dryrun import places
from shardtrain.dryrun.feed import own_batch
from shardtrain.dryrun.job import Job, quietly
from shardtrain.dryrun.numerics.blame import failure
from shardtrain.dryrun.numerics.dropout import SplitDropoutMode
from shardtrain.dryrun.numerics.reference import Unsharded
from shardtrain.dryrun.numerics.runs import Ranks, Run, Runner
from shardtrain.dryrun.numerics.verdict import judge
from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.settings import Check
from shardtrain.errors import ConfigError, ShardingError
from shardtrain.strategy.ranks import MeshStrategy
from shardtrain.strategy.strategy import ShardedStrategy


class ProcessRunner(Runner):
    """Runs the job as one real rank, and writes what it finds into `stage`."""

    def __init__(self, job: Job, check: Check, stage: Stage, one_seed: bool = False) -> None:
        super().__init__(job, check.steps)
        self._timeout, self._stage, self._one_seed = check.timeout, stage, one_seed
        self.on_failure = lambda: None

    @override
    @contextmanager
    def ranks(self, job: Job, *, sharded: bool) -> Iterator[Ranks]:
        config, timeout = job.pinned_config, self._timeout
        new_strategy: Callable[[], MeshStrategy] = partial(Unsharded, config, timeout)
        if sharded:
            new_strategy = partial(ShardedStrategy, config, timeout=timeout, **job.strategy_args)
        with SplitDropoutMode(self.dropout) if job.mesh.tensor > 1 else nullcontext():
            ranks = Ranks(job.mesh.size(), new_strategy, own_batch)
            yield replace(ranks, seed_of=lambda _: 0) if self._one_seed else ranks

    @override
    def failing(self, error: BaseException, run: Run, *, sharded: bool) -> None:
        """Called before the other ranks are told, so the first result to be saved is the cause."""
        stage = self._stage
        if stage.problems or not stage.complete or not isinstance(error, Exception):
            return
        words = places.described(error)
        if not sharded:
            stage.give_up(
                f"The sharded job ran, but the unsharded one to compare with did not. {words}"
            )
        elif places.needs_gpu(error):
            stage.give_up(f"The job asks for a GPU by name. {words}")
        elif isinstance(error, ShardingError):
            stage.config_is_wrong = isinstance(error, ConfigError)
            stage.problems.append(words)
        else:
            stage.problems.append(f"Rank {_rank()} fails{failure(error, run.module, run.plan)}")
        self.on_failure()

    def compare(self) -> None:
        """Every rank must call this. Rank 0's findings count."""
        try:
            ours = self.sharded()
            if not ours.error and not (theirs := self.reference(ours)).error:
                judge(self, ours, theirs, self._stage)
        finally:
            self.feed.close()


def _rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def main(folder: Path) -> None:
    job, check, one_seed = pickle.loads((folder / "job").read_bytes())
    (folder / "started").touch()
    stage = Stage("processes")

    def save() -> None:
        draft = folder / f"{time.time_ns()}-{_rank()}"
        draft.write_bytes(pickle.dumps(stage))
        draft.rename(draft.with_suffix(".result"))

    runner = ProcessRunner(job, check, stage, one_seed)
    runner.on_failure = save
    with quietly():
        runner.compare()
    if _rank() == 0:
        save()
    else:  # an exit would make Lightning end rank 0, which is still judging
        time.sleep(check.timeout)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
