"""Saves the trained job, resumes a new Trainer from that, and compares the two."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from shardtrain import _torch
from shardtrain.dryrun.job import Stop
from shardtrain.dryrun.numerics.values import Whole, wholes


class RoundTrip(Callback):
    def __init__(self) -> None:
        self.changed: list[str] = []
        self.error: Exception | None = None
        self.regrouped = False  # the run changed parameter groups that a new start does not have
        self._groups: list[list[int]] = []
        self._saved: dict[str, Whole] = {}

    def save(self, trainer: Trainer) -> str:
        path = trainer.strategy.broadcast(str(Path(trainer.default_root_dir, "check.ckpt")))
        trainer.save_checkpoint(path)
        self._saved, self._groups = _state(trainer), _group_sizes(trainer)
        return path

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.regrouped = bool(trainer.optimizers) and _group_sizes(trainer) != self._groups

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        raise Stop

    def compare(self, trainer: Trainer) -> None:
        loaded, saved, self._saved = _state(trainer), self._saved, {}
        with _torch.without_modes():
            self.changed = [name for name in saved if not _same(saved[name], loaded.get(name))]


def _group_sizes(trainer: Trainer) -> list[list[int]]:
    return [[len(group["params"]) for group in own.param_groups] for own in trainer.optimizers]


def _same(saved: Whole, loaded: Whole | None) -> bool:
    if loaded is None or (loaded.odd_copy and not saved.odd_copy):
        return False
    one, other = saved.value, loaded.value
    return one.shape == other.shape and one.allclose(other.to(one.dtype), 0, 0, equal_nan=True)


def _state(trainer: Any) -> dict[str, Whole]:
    module = trainer.lightning_module
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    persistent = module.state_dict().keys()
    tensors = dict(module.named_parameters())
    tensors |= {name: buffer for name, buffer in module.named_buffers() if name in persistent}
    for number, optimizer in enumerate(trainer.optimizers):
        for parameter, state in optimizer.state.items():
            for key, value in state.items() if id(parameter) in names else ():
                if isinstance(value, Tensor):
                    tensors[f"optimizer {number}'s {key} of {names[id(parameter)]}"] = value
    return wholes(trainer.strategy.world, dict(sorted(tensors.items())))
