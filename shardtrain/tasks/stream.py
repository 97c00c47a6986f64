"""Training samples as one shuffled stream, which any number of ranks can take up at any point.

The stream is pass after pass over the data, each in an order of its own. Every batch of the job
takes the next `batch_size * ranks` samples, so a single number says how far the job has come.
"""

import random
from collections.abc import Iterator, Sized
from typing import cast

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

from shardtrain.tasks.settings import require_at_least


class Shuffle:
    """A seeded permutation of `range(size)`, computed per index so that it takes no memory."""

    def __init__(self, size: int, seed: str) -> None:
        self.size, self.half_bits = size, max(size.bit_length() + 1, 8) // 2
        generator = random.Random(seed)
        self.keys = [generator.getrandbits(64) | 1 for _ in range(6)]

    def __getitem__(self, index: int) -> int:
        # A Feistel network permutes a power of two; repeating it leads back into the range.
        bits, mask = self.half_bits, (1 << self.half_bits) - 1
        while True:
            left, right = index >> bits, index & mask
            for key in self.keys:
                left, right = right, left ^ (((right + key) * key >> 32) & mask)
            index = left << bits | right
            if index < self.size:
                return index


class SampleStream(LightningDataModule):
    """Subclasses give `datasets`. `batch_size` is per data rank."""

    def __init__(self, *, batch_size: int, seed: int) -> None:
        super().__init__()
        require_at_least(1, "data", batch_size=batch_size)
        self.batch_size, self.seed = batch_size, seed
        self.position = 0  # samples trained on, by all ranks together

    def datasets(self) -> tuple[Dataset, Dataset]:
        """The training and the validation samples, both with a length."""
        raise NotImplementedError

    def check(self, model: LightningModule) -> None:
        """Raise now whatever reading the data for this model would raise."""
        self.datasets()

    def train_dataloader(self) -> DataLoader:
        dataset = self.datasets()[0]
        return self._loader(dataset, _EpochSampler(self, dataset))

    def val_dataloader(self) -> DataLoader:
        dataset, (rank, ranks) = self.datasets()[1], self.data_rank()
        return self._loader(dataset, DistributedSampler(dataset, ranks, rank, shuffle=False))

    def on_before_batch_transfer(self, batch: object, dataloader_idx: int) -> object:
        # Counted here and not in the sampler, which runs ahead of training.
        if self.trainer is not None and self.trainer.training:
            self.position += self.batch_size * self.data_rank()[1]
        return batch

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position, "seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.position, self.seed = state_dict["position"], state_dict["seed"]

    def data_rank(self) -> tuple[int, int]:
        """This process's data rank, and how many there are."""
        strategy = self.trainer and self.trainer.strategy
        where = getattr(strategy, "distributed_sampler_kwargs", None)
        return (where["rank"], where["num_replicas"]) if where else (0, 1)

    def _loader(self, dataset: Dataset, sampler: DistributedSampler) -> DataLoader:
        # With a generator of its own, starting an epoch draws nothing from the one behind dropout.
        return DataLoader(dataset, self.batch_size, sampler=sampler, generator=torch.Generator())


class _EpochSampler(DistributedSampler[int]):
    """One rank's samples, from the stream's position to the step that completes the current pass.

    That step runs on into the next pass, so every step is full and nothing is dropped or repeated.
    Being a DistributedSampler keeps Lightning from wrapping it in another.
    """

    def __init__(self, stream: SampleStream, dataset: Dataset) -> None:
        rank, ranks = stream.data_rank()
        super().__init__(dataset, ranks, rank)
        self.stream, self.size = stream, len(cast(Sized, dataset))

    def __iter__(self) -> Iterator[int]:
        stream, start = self.stream, self.stream.position
        batches = stream.trainer.accumulate_grad_batches if stream.trainer else 1
        step = stream.batch_size * self.num_replicas * batches
        steps = -(-(self.size - start % self.size) // step)
        orders: dict[int, Shuffle] = {}
        for position in range(start + self.rank, start + steps * step, self.num_replicas):
            lap, index = divmod(position, self.size)
            if lap not in orders:
                orders[lap] = Shuffle(self.size, f"{stream.seed}/{lap}")
            yield orders[lap][index]

    def __len__(self) -> int:
        # Lightning would end a resumed epoch by its count of batches, which depends on the ranks.
        raise TypeError("An epoch's length depends on where it starts.")


def hold_out(dataset: Dataset, samples: int) -> tuple[Dataset, Dataset]:
    """Split off the last `samples` for validation, or a tenth of the data if that is less."""
    size = len(cast(Sized, dataset))
    cut = size - max(min(samples, size // 10), 1)
    return Subset(dataset, range(cut)), Subset(dataset, range(cut, size))
