"""Saves, and the removals that follow them, in order on a thread beside training."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from shardtrain.comm.world import Objects, World
from shardtrain.errors import ShardingError


class Background:
    """Every rank submits the same jobs. After one has failed, the later ones are dropped."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._thread = ThreadPoolExecutor(1, "shardtrain-save")
        self._last: Future[None] | None = None
        self._error: Exception | None = None
        self.expected: dict[str, bool] = {}  # whether each path will exist once the jobs are done

    def submit(self, job: Callable[[Objects], None]) -> None:
        self._last = self._thread.submit(self._run, job)

    def _run(self, job: Callable[[Objects], None]) -> None:
        try:
            if self._error is None:
                job(self._world.background)
        except Exception as error:
            self._error = error

    def poll(self) -> bool:
        """Whether all ranks are through, in which case all raise any error. Does not wait."""
        busy = self._last is not None and not self._last.done()
        flags = self._world.any_rank([busy, self._error is not None], "checking on a save")
        if flags[0]:
            return False
        self._thread.shutdown()
        if flags[1]:
            raise self._error or ShardingError("A save in the background failed on another rank.")
        return True

    def join(self) -> Exception | None:
        """Wait for this rank's jobs, with no collective on the caller's thread."""
        wait([self._last] if self._last else [])
        self._thread.shutdown()
        return self._error
