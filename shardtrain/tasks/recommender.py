"""A recommender whose weights are mostly two large tables, and made-up clicks to train it on."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

from shardtrain.tasks.settings import require_at_least
from shardtrain.tasks.stream import SampleStream, hold_out


class TwoTables(nn.Module):
    """Scores a user and an item from their embeddings."""

    def __init__(self, users: int, items: int, width: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        self.score = nn.Sequential(nn.Linear(3 * width, width), nn.ReLU(), nn.Linear(width, 1))
        nn.init.normal_(self.users.weight, std=0.05)
        nn.init.normal_(self.items.weight, std=0.05)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        user, item = self.users(users), self.items(items)
        return self.score(torch.cat([user, item, user * item], dim=-1)).squeeze(-1)


class Recommender(LightningModule):
    """A batch is user ids, item ids, and 1.0 or 0.0 for whether the user clicked."""

    def __init__(self, *, users: int, items: int, width: int = 32, lr: float = 1e-2) -> None:
        super().__init__()
        require_at_least(1, "model", users=users, items=items, width=width)
        self.save_hyperparameters(logger=False)
        self.lr = lr
        self.net = TwoTables(users, items, width)

    def loss(self, batch: list[Tensor]) -> Tensor:
        users, items, clicked = batch
        return F.binary_cross_entropy_with_logits(self.net(users, items), clicked)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        loss = self.loss(batch)
        self.log("val/loss", loss, prog_bar=True, sync_dist=True, batch_size=len(batch[0]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class SyntheticClicks(SampleStream):
    """Clicks drawn from a hidden leaning of each user and item. Low ids are the most active."""

    def __init__(
        self,
        *,
        users: int,
        items: int,
        samples: int = 200_000,
        batch_size: int = 256,
        val_samples: int = 3072,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        require_at_least(
            1, "data", users=users, items=items, samples=samples, val_samples=val_samples
        )
        self.counts, self.samples, self.val_samples = (users, items), samples, val_samples

    def datasets(self) -> tuple[Dataset, Dataset]:
        generator = torch.Generator().manual_seed(self.seed)
        ids, odds = [], torch.zeros(self.samples)
        for count in self.counts:
            ids.append((torch.rand(self.samples, generator=generator) ** 6 * count).long())
            odds += 3 * torch.randn(count, generator=generator)[ids[-1]]
        clicked = torch.bernoulli(odds.sigmoid(), generator=generator)
        return hold_out(TensorDataset(*ids, clicked), self.val_samples)
