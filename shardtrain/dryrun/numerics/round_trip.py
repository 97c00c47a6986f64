"""Saves the trained job, resumes a new Trainer from that, and compares the two."""

from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from shardtrain import _torch
from shardtrain.dryrun.batches import identical
from shardtrain.dryrun.job import Stop, world_of
from shardtrain.dryrun.numerics.values import FullTensor, full_tensors


class RoundTrip(Callback):
    """Holds what one Trainer saved, and stops the next as soon as that has loaded it."""

    def __init__(self, *, needed: bool) -> None:
        self.needed = needed  # the job saves checkpoints
        self.changed: list[str] = []
        self.error: Exception | None = None
        self.regrouped = False  # the run changed parameter groups that a new start does not have
        self._groups: list[list[int]] = []
        self._saved: dict[str, FullTensor] = {}

    def save(self, trainer: Trainer) -> str:
        path = trainer.strategy.broadcast(str(Path(trainer.default_root_dir, "check.ckpt")))
        trainer.save_checkpoint(path)
        self._saved, self._groups = _state(trainer), _group_sizes(trainer)
        return path

    def on_exception(self, trainer: Trainer, pl_module: object, exception: BaseException) -> None:
        self.regrouped = bool(trainer.optimizers) and _group_sizes(trainer) != self._groups

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        raise Stop

    def compare(self, trainer: Trainer) -> None:
        loaded, saved, self._saved = _state(trainer), self._saved, {}
        with _torch.without_modes():
            self.changed = [n for n in saved if n not in loaded or not _same(saved[n], loaded[n])]


def _group_sizes(trainer: Trainer) -> list[list[int]]:
    return [[len(group["params"]) for group in own.param_groups] for own in trainer.optimizers]


def _same(saved: FullTensor, loaded: FullTensor) -> bool:
    return identical(saved.value, loaded.value) and bool(saved.odd_copy or not loaded.odd_copy)


def _state(trainer: Trainer) -> dict[str, FullTensor]:
    module = trainer.lightning_module
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    persistent = module.state_dict().keys()
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    tensors |= {name: buffer for name, buffer in module.named_buffers() if name in persistent}
    for number, optimizer in enumerate(trainer.optimizers):
        for parameter, state in optimizer.state.items():
            for key, value in state.items() if id(parameter) in names else ():
                if isinstance(value, Tensor):
                    tensors[f"optimizer {number}'s {key} of {names[id(parameter)]}"] = value
    return full_tensors(world_of(trainer), dict(sorted(tensors.items())))
