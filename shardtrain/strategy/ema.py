"""A moving average of the weights that is sharded as they are."""

from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from typing_extensions import override

from shardtrain.errors import ShardingError
from shardtrain.strategy.internals import Checkpoint
from shardtrain.tensor.sharded import Sharded


class ShardedEMA(pl.Callback):
    """Keeps an exponential moving average of the parameters, and evaluates with it.

    It starts from the weights before the first step. After each optimizer step the average becomes
    `decay * average + (1 - decay) * weights`. Validation, test and prediction run on the average;
    the module keeps its trained weights. Buffers are not averaged.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if isinstance(decay, bool) or not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise ShardingError(f"ShardedEMA: decay is {decay!r}. Give a number from 0 to 1.")
        self.decay = decay
        self._weights: dict[str, Tensor] = {}
        self._updates = 0
        self._seen_step = 0
        self._trained: list[tuple[Tensor, Tensor]] = []  # set aside during evaluation

    @property
    @override
    def state_key(self) -> str:
        return "ShardedEMA"

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._seen_step = trainer.global_step
        self._pairs(pl_module, add_trainable=True)

    @override
    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: object, **kwargs: object
    ) -> None:
        if trainer.global_step != self._seen_step:
            self._seen_step = trainer.global_step
            self._updates += 1
            averages, weights = self._pairs(pl_module, add_trainable=True)
            if averages:
                # In the average's precision: bf16 would round such small steps away.
                targets = [
                    weight.to(average.dtype)
                    for average, weight in zip(averages, weights, strict=True)
                ]
                torch._foreach_lerp_(averages, targets, 1 - self.decay)

    @torch.inference_mode(False)  # training must be able to write what evaluation lays out
    def _pairs(
        self, module: pl.LightningModule, *, add_trainable: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Averages and weights, for parameters that are or ever were trainable."""
        averages, weights = [], []
        for name, parameter in module.named_parameters():
            weight = parameter.detach()
            if add_trainable and parameter.requires_grad and name not in self._weights:
                self._weights[name] = weight.to(
                    torch.promote_types(weight.dtype, torch.float32), copy=True
                )
            if name in self._weights:
                self._weights[name] = _laid_out_like(weight, self._weights[name])
                averages.append(self._weights[name])
                weights.append(weight)
        return averages, weights

    def _swap_in(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        averages, weights = self._pairs(pl_module, add_trainable=False)
        self._trained = [(weight, weight.clone()) for weight in weights]
        for weight, average in zip(weights, averages, strict=True):
            weight.copy_(average)

    def _swap_out(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for weight, trained in self._trained:
            weight.copy_(trained)
        self._trained = []

    on_validation_start = on_test_start = on_predict_start = _swap_in
    on_validation_end = on_test_end = on_predict_end = _swap_out

    @override
    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._swap_out(trainer, pl_module)

    @override
    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint
    ) -> None:
        """A checkpoint from the middle of an evaluation must resume with the trained weights."""
        trained = {_memory_of(weight): value for weight, value in self._trained}
        state = checkpoint["state_dict"]
        for name, value in state.items() if trained else ():
            if isinstance(value, Tensor) and value.numel():
                state[name] = trained.get(_memory_of(value), value)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"weights": dict(self._weights), "updates": self._updates}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._weights = dict(state_dict["weights"])
        self._updates = state_dict["updates"]


def _memory_of(tensor: Tensor) -> object:
    """The same for a weight and its aliases, whatever name a state dict gives them."""
    return tensor.shard if isinstance(tensor, Sharded) else tensor.data_ptr()


def _laid_out_like(weight: Tensor, average: Tensor) -> Tensor:
    """An average from a checkpoint, or from an earlier Trainer, may lie elsewhere."""
    if isinstance(weight, Sharded):
        if isinstance(average, Sharded) and average.shard.matches(weight.shard):
            return average
    elif not isinstance(average, Sharded):
        return average.to(weight.device)
    return torch.empty_like(weight, dtype=average.dtype).copy_(average)
