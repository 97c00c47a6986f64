"""A callback that logs how fast the job trains and how much memory each rank has needed."""

import resource
import sys
import time
from collections.abc import Mapping

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

_MAX_RANKS_LISTED = 16


class Throughput(Callback):
    """Logs, every so many steps and at the end, for the whole job:

    - `throughput/samples_per_s`, and `throughput/tokens_per_s` where a batch holds token ids (its
      `input_ids` or its first tensor: 2-D integers). Time spent validating is left out.
    - `memory/peak_gib` on the fullest rank, and `memory/peak_gib_rank_N` for up to 16 ranks: the
      allocator's peak on a GPU, the process's peak resident size on a CPU.
    """

    def __init__(self, every_n_steps: int = 20) -> None:
        self.every_n_steps = max(every_n_steps, 1)
        self._restart(0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart(trainer.global_step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seconds += time.perf_counter() - self._since

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        samples, tokens = samples_and_tokens(batch)
        self._samples += samples
        self._tokens += tokens
        if trainer.global_step >= self._step + self.every_n_steps:
            self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._step:
            self._log(trainer)

    def _restart(self, step: int) -> None:
        self._step, self._samples, self._tokens = step, 0, 0
        self._seconds, self._since = 0.0, time.perf_counter()

    def _log(self, trainer: Trainer) -> None:
        if trainer.loggers:
            metrics = self._measure(trainer)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)
        self._restart(trainer.global_step)

    def _measure(self, trainer: Trainer) -> dict[str, float]:
        strategy = trainer.strategy
        own = [self._samples, self._tokens, _peak_bytes(strategy.root_device)]
        table = torch.zeros(trainer.world_size, len(own), dtype=torch.int64)
        table[trainer.global_rank] = torch.tensor(own)
        table = table.to(strategy.root_device)
        if trainer.world_size > 1:
            dist.all_reduce(table)
        samples, tokens, peaks = table.T.tolist()  # waits for the device
        seconds = self._seconds + time.perf_counter() - self._since
        where = getattr(strategy, "distributed_sampler_kwargs", None) or {"num_replicas": 1}
        copies = trainer.world_size // where["num_replicas"]  # ranks that read the same batch
        metrics = {"memory/peak_gib": max(peaks) / 2**30}
        for name, counts in (("samples", samples), ("tokens", tokens)):
            if any(counts):
                metrics[f"throughput/{name}_per_s"] = sum(counts) / copies / seconds
        if len(peaks) <= _MAX_RANKS_LISTED:
            metrics |= {f"memory/peak_gib_rank_{n}": peak / 2**30 for n, peak in enumerate(peaks)}
        return metrics


def samples_and_tokens(batch: object) -> tuple[int, int]:
    if (inputs := _inputs(batch)) is None:
        return 0, 0
    are_ids = inputs.ndim == 2 and inputs.dtype in (torch.int32, torch.int64)
    return len(inputs), inputs.numel() * are_ids


def _inputs(batch: object) -> Tensor | None:
    if isinstance(batch, Tensor):
        return batch if batch.ndim else None
    if isinstance(batch, Mapping):
        batch = [batch.get("input_ids"), *batch.values()]
    if isinstance(batch, list | tuple):
        return next((found for item in batch if (found := _inputs(item)) is not None), None)
    return None


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
