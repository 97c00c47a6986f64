"""A callback that logs how many tokens each expert and each rank has got."""

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from shardtrain.engine.engine import Engine, engine_of

if TYPE_CHECKING:
    from shardtrain.parallel.expert.experts import Experts


class ExpertLoad(Callback):
    """Logs, every so many steps and at the end, the whole job's training tokens since last time:

    - `experts/MODULE/N` for each expert, and `experts/rank_N` for each rank.
    - `experts/imbalance` and `experts/rank_imbalance`: the busiest expert's load over the mean of
      its module, and the busiest rank's over the mean of its stage.

    With `detailed=False` it logs only those two.
    """

    def __init__(self, every_n_steps: int = 20, detailed: bool = True) -> None:
        self.every_n_steps, self.detailed = max(every_n_steps, 1), detailed
        self._step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        for experts in _experts_of(pl_module):
            experts.load.clear()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if trainer.global_step >= self._step + self.every_n_steps:
            self._log(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._step:
            self._log(trainer, pl_module)

    def _log(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = trainer.global_step
        if _experts_of(module):  # also without a logger, which other ranks may have
            metrics = self._measure(cast(Engine, engine_of(module)))
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)

    def _measure(self, engine: Engine) -> dict[str, float]:
        world, own = engine.world, Counter[Hashable]()
        for experts in engine.experts:
            for (at, number), tokens in experts.load.items():
                own[world.mesh.rank(at)] += tokens
                if at.tensor < experts.plan.cut.tensor_ranks:  # other peers repeat its work
                    own[experts.plan.name, number] += tokens
            experts.load.clear()
        played = len(world.coords)  # `add_up` counts a value once for each
        totals = world.add_up(own, "adding up the experts' load").wait()
        by_module = [
            {f"experts/{e.name}/{n}": totals.get((e.name, n), 0) / played for n in range(e.count)}
            for e in engine.plan.experts
        ]
        by_stage = [
            {f"experts/rank_{rank}": totals.get(rank, 0) / played for rank in ranks}
            for ranks in world.mesh.groups("stage")
        ]
        metrics = {
            "experts/imbalance": max(map(_imbalance, by_module)),
            "experts/rank_imbalance": max(map(_imbalance, by_stage)),
        }
        for loads in (*by_module, *by_stage) if self.detailed else ():
            metrics |= loads
        return metrics


def _experts_of(module: LightningModule) -> "list[Experts]":
    engine = engine_of(module)
    return [] if engine is None else engine.experts


def _imbalance(loads: dict[str, float]) -> float:
    total = sum(loads.values())
    return max(loads.values()) * len(loads) / total if total else 1.0
