"""One real rank of the processes stage. Lightning's launcher runs this again for the rest."""

import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from shardtrain.dryrun import places
from shardtrain.dryrun.job import AnyJob, quietly
from shardtrain.dryrun.numerics.blame import failure
from shardtrain.dryrun.numerics.runs import Run, Runner
from shardtrain.dryrun.numerics.verdict import judge
from shardtrain.dryrun.report import Stage
from shardtrain.errors import ConfigError, ShardingError


def _rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def compare(runner: Runner[AnyJob], stage: Stage, save: Callable[[], None] = lambda: None) -> None:
    """Every rank must call this. Rank 0's findings count, unless another fails and saves first."""

    def failing(error: BaseException, run: Run, sharded: bool) -> None:
        if isinstance(error, Exception) and stage.complete and not stage.problems:
            _blame(error, run, sharded, stage)
            save()  # before the other ranks are told

    runner.on_error = failing
    with closing(runner), quietly():
        ours = runner.sharded()
        if not ours.error and not (theirs := runner.reference(ours)).error:
            judge(runner, ours, theirs, stage)


def _blame(error: Exception, run: Run, sharded: bool, stage: Stage) -> None:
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


def main(folder: Path) -> None:
    make_runner, timeout = pickle.loads((folder / "job").read_bytes())
    (folder / "started").touch()
    stage = Stage("processes")

    def save() -> None:
        draft = folder / f"{time.time_ns()}-{_rank()}"
        draft.write_bytes(pickle.dumps(stage))
        draft.rename(draft.with_suffix(".result"))

    compare(make_runner(), stage, save)
    if _rank() == 0:
        save()
    else:  # an exit would make Lightning end rank 0, which is still judging
        time.sleep(timeout)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
