"""Ranks whose evaluation data or buffers differ."""

import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

from shardtrain import ShardingError, full_state_dict
from tests.models import Stack, classifier_loss, conv_net, images, squared, vectors
from tests.training import Task, batches, quiet_trainer, train


class Stream(IterableDataset):
    def __init__(self, counts):
        self.counts = counts

    def __iter__(self):
        return iter(batches(vectors, self.counts[dist.get_rank()]).dataset)


class Measuring(Task):
    def __init__(self):
        super().__init__(Stack(), squared)
        self.means = torch.nn.ModuleList([MeanMetric(), MeanMetric()])
        self.outputs = [[], []]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        assert isinstance(self.trainer.val_dataloaders[dataloader_idx], DataLoader)
        self.outputs[dataloader_idx].append(output := self.net(batch))
        self.means[dataloader_idx].update(output)

    def on_validation_epoch_start(self):
        self.outputs = [[], []]

    def on_validation_epoch_end(self):
        if self.global_rank == 0:  # as one does to log samples
            list(self.trainer.val_dataloaders[0])
        self.log_dict({str(number): mean for number, mean in enumerate(self.means)})


def validates_streams(*counts):
    module, streams = Measuring(), [DataLoader(Stream(own), None) for own in counts]
    trainer = quiet_trainer(None, max_epochs=2, num_sanity_val_steps=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, batches(vectors), streams)
    was_whole = any("unequal numbers" in str(one.message) for one in caught)
    return module.outputs, [trainer.callback_metrics[name] for name in "01"], was_whole


@pytest.mark.parametrize(
    "counts", [[(3, 2), (1, 4)], [(2, 2), (0, 1)], [(0, 3), (2, 2)], [(3, 3)] * 2]
)
def test_streams_of_any_lengths_are_validated_whole(ranks, counts):
    (first, means, was_whole), (second, *_) = ranks(2, validates_streams, *counts, timeout=60)
    for own, others, mean, expected in zip(first, second, means, counts, strict=True):
        assert (len(own), len(others)) == expected
        torch.testing.assert_close(mean, torch.cat(own + others).mean())
    assert was_whole == any(len(set(own)) > 1 for own in counts)


class Caching(Task):
    """Each rank's table grows with its own inputs, in the hook named `when`."""

    def __init__(self, when="training_step"):
        super().__init__(conv_net(), classifier_loss)
        self.register_buffer("table", torch.ones(1), persistent=False)
        self.when = when

    def grow(self, when, batch_idx):
        if when == self.when and batch_idx and dist.get_rank():
            self.table = torch.linspace(0, 3, 2 + batch_idx, device=self.device)

    def training_step(self, batch, batch_idx):
        self.grow("training_step", batch_idx)
        return super().training_step(batch, batch_idx) * self.table.mean()

    def validation_step(self, batch, batch_idx):
        self.grow("validation_step", batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.grow("on_train_batch_end", batch_idx)


def keeps_its_own_buffers(when, sharding):
    modules = []
    for strategy in (DDPStrategy(broadcast_buffers=False), sharding):
        torch.manual_seed(0)
        modules.append(Caching(when))
        quiet_trainer(strategy, max_epochs=2).fit(modules[-1], batches(images), batches(images))
    expected, found = map(full_state_dict, modules)
    if dist.get_rank() == 0:  # whose buffers a full state dict has
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    means = [module.net[0][1].running_mean.cpu() for module in modules]
    assert torch.allclose(*means, atol=1e-5) == (bool(sharding) or dist.get_rank() == 0)


@pytest.mark.parametrize(
    ("when", "sharding"),
    [
        ("training_step", None),
        ("validation_step", None),
        ("on_train_batch_end", {"broadcast_buffers": False}),
    ],
)
def test_a_buffer_may_grow_on_one_rank(ranks, when, sharding):
    ranks(2, keeps_its_own_buffers, when, sharding)


def grows_outside_a_step():
    with pytest.raises(ShardingError, match=r"(?s)new shapes of table.*broadcast_buffers to false"):
        train(lambda: Caching("on_train_batch_end"), images, None)


@pytest.mark.ranks("gloo", "native")
def test_one_that_grows_in_a_hook_is_named_with_the_cure(ranks):
    ranks.alone(2, grows_outside_a_step)
