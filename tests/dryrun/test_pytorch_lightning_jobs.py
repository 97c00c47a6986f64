"""Dry runs of modules, data and callbacks that come from `pytorch_lightning`."""

import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.utilities import CombinedLoader

from shardtrain import dry_run
from tests.dryrun.support import SPLIT_MLP, assert_caught, assert_passes, facts, numerics
from tests.strategy.test_pytorch_lightning import Task, loader


class Data(pl.LightningDataModule):
    def prepare_data(self):
        """Lightning would make all ranks wait for it."""

    def train_dataloader(self):
        return CombinedLoader({"x": loader()})

    def val_dataloader(self):
        return loader()


class Logging(Task):
    def __init__(self):
        super().__init__()
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch["x"], batch_idx)
        self.seen(loss.detach())
        self.log_dict({"train": loss, "seen": self.seen}, sync_dist=True, prog_bar=True)
        return loss


def test_the_stages_pass_and_its_checkpoint_callback_writes_nothing(tmp_path):
    callbacks = [pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=1)]
    check = {"stages": ["capacity", "numerics"], "steps": 2}
    report = dry_run(
        Logging,
        sharding=SPLIT_MLP,
        world_size=4,
        train_dataloaders=Data(),
        check=check,
        callbacks=callbacks,
    )
    assert_passes(report)
    assert facts(report, "capacity") and not list(tmp_path.iterdir())


class Failing(pl.plugins.Precision):
    def pre_backward(self, tensor, module):
        raise RuntimeError("the plugin was kept")


def test_its_precision_is_used():
    assert_passes(numerics(Task, train_dataloaders=loader(), precision="16-mixed"))
    assert "the plugin was kept" in str(numerics(Task, plugins=[Failing()]).to_dict())


def test_a_wrong_rule_is_caught():
    class Normalised(Task):
        def __init__(self):
            super().__init__()
            self.net.blocks[0].down.register_forward_pre_hook(lambda _, x: torch.softmax(x[0], -1))

    assert_caught(numerics(Normalised, SPLIT_MLP), "blocks.0")


def test_another_release_is_told_which_import_to_change(monkeypatch):
    monkeypatch.setattr(pl, "__version__", "2.1.0")
    assert "to `import lightning.pytorch`" in numerics(Task).problems[0]
