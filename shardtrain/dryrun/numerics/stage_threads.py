"""One run of a pipeline: a Trainer and a copy of the model for each stage, in one process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from shardtrain import _torch, generators
from shardtrain.comm.mailboxes import Mailboxes, Stopped
from shardtrain.comm.simulated_stage import SimulatedStage
from shardtrain.dryrun.numerics.mode import SimulationMode, SimulatorLimit
from shardtrain.dryrun.numerics.runs import Run
from shardtrain.dryrun.numerics.shared_state import SharedState
from shardtrain.plan.mesh import Mesh
from shardtrain.strategy import internals


class StageThreads:
    """Owns the stages' worlds, and gives each stage its own of what a process has only once."""

    def __init__(self, mesh: Mesh, mode: SimulationMode) -> None:
        self._mode, self._mailboxes = mode, Mailboxes(mesh.pipeline)
        self._mailboxes.while_away = self._away
        self.worlds = [SimulatedStage(mesh, mode, self._mailboxes, n) for n in range(mesh.pipeline)]
        self._until_done = ExitStack()
        self._modules: dict[int, nn.Module] = {}
        self._shared: SharedState | None = None

    def world(self) -> SimulatedStage:
        return self.worlds[self._mailboxes.stage]

    def run(self, fit: Callable[[], Run]) -> Run:
        """The first stage has the record. An error is the earliest stage's that has its own."""
        restore = self._saved()

        def play() -> Run:
            restore()
            with _torch.in_this_thread(self._mode):
                run = fit()
            if run.error or (run.round_trip and run.round_trip.error):
                self._mailboxes.note_failure()
            return run

        with self._until_done:
            self._until_done.callback(restore)
            first, *_ = runs = self._mailboxes.run(play)
        if failed := [run for run in runs if _is_own(run.error)]:
            first.error, first.module, first.plan = (
                failed[0].error,
                failed[0].module,
                failed[0].plan,
            )
        trips = [run.round_trip for run in runs if run.round_trip and _is_own(run.round_trip.error)]
        first.round_trip = trips[0] if trips else first.round_trip
        return first

    def admit(self, module: nn.Module) -> None:
        """Lightning holds a lock while it loads a checkpoint, for which stages must meet."""
        self._until_done.enter_context(internals.legacy_unpickling.patched(module, nullcontext))

    def watch(self, module: nn.Module) -> None:
        """Before any stage's first step."""
        self._modules[self._mailboxes.stage] = module
        self._check_shared_state()

    def stop_watching(self) -> None:
        self._check_shared_state()
        self._modules.clear()
        self._shared = None

    def _check_shared_state(self) -> None:
        if self._shared is None and len(self._modules) > 1:
            self._shared = SharedState(*list(self._modules.values())[:2])
        if self._shared is not None and (name := self._shared.changed()):
            raise SimulatorLimit(f"the job changes {name}, which simulated stages would share")

    @contextmanager
    def _away(self) -> Iterator[None]:
        self._check_shared_state()
        restore = self._saved()
        yield
        restore()

    def _saved(self) -> Callable[[], None]:
        by_rank, rank = _torch.random_states_by_rank(self._mode), vars(rank_zero_only)["rank"]
        with _torch.without_modes():
            states, ranks_states = generators.states_of(generators.GLOBAL), dict(by_rank)

        def restore() -> None:
            with _torch.without_modes():
                generators.set_states(generators.GLOBAL, states)
            by_rank.update(ranks_states)
            vars(rank_zero_only)["rank"] = rank

        return restore


def _is_own(error: Exception | None) -> bool:
    return error is not None and not isinstance(error, Stopped)
