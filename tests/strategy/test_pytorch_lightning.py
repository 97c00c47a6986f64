"""Projects that import `pytorch_lightning`, in which every class of Lightning is another."""

import os
import signal
import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from pytorch_lightning.core.optimizer import LightningOptimizer
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardtrain import ShardedEMA, ShardedStrategy, ShardingError, full_state_dict
from tests import training
from tests.dryrun.support import SPLIT_MLP
from tests.models import Stack, squared, vectors
from tests.ranks import on_cpu_ranks


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = Stack()
        self.samples = []

    def training_step(self, batch, batch_idx):
        assert isinstance(self.optimizers(), LightningOptimizer)
        self.samples.append(batch)
        return squared(self.net, batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", squared(self.net, batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = training.sgd(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=batch_idx % 2 == 1):
            self.manual_backward(squared(self.net, batch))
        if batch_idx % 2:
            self.clip_gradients(optimizer, 0.5)
            optimizer.step()
            optimizer.zero_grad()


def loader(kind=DataLoader, **options):
    return kind(torch.randn(24, 6, generator=torch.Generator().manual_seed(1)), 2, **options)


def trainer_with(strategy, **arguments):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    defaults = {"max_epochs": 2, "enable_checkpointing": False, "num_sanity_val_steps": 0, **quiet}
    device, size = training.own_device().type, dist.get_world_size()
    defaults |= {"accelerator": device, "devices": size}
    return pl.Trainer(strategy=strategy, **defaults | arguments)


def outcome(strategy, task, make_callbacks=list, **arguments):
    module, trainer = task(), trainer_with(strategy, callbacks=make_callbacks(), **arguments)
    trainer.fit(module, loader(shuffle=True), loader())
    return full_state_dict(module), dict(trainer.callback_metrics), module.samples


def averaging():
    return [EMAWeightAveraging(decay=0.5)]


def early_stopping():
    return [EarlyStopping("loss", min_delta=100, patience=1)]


def lone_ema():
    return ShardedEMA(0.5)


def equals_ddp(task, arguments):
    expected = outcome("ddp", task, **arguments)
    assert not torch.allclose(expected[0]["net.head.bias"], task().net.head.bias, atol=1e-2)
    torch.testing.assert_close(outcome("sharded", task, **arguments), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "arguments"),
    [
        (Task, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
        (Task, {"precision": "bf16-mixed", "max_epochs": 1, "limit_train_batches": 2}),
        (Task, {"make_callbacks": averaging}),
        (Task, {"make_callbacks": lone_ema}),
        (Task, {"make_callbacks": early_stopping, "max_epochs": 5}),
        (Manual, {}),
    ],
)
def test_weights_metrics_and_samples_equal_ddp(ranks, task, arguments):
    ranks(2, equals_ddp, task, arguments)


class Counting(ShardedStrategy):
    steps = 0

    def training_step(self, *args):
        self.steps += 1
        return super().training_step(*args)


def a_subclass_works_and_the_other_package_still_does():
    strategy = Counting()
    weights = outcome(strategy, Task)[0]
    torch.testing.assert_close(weights, outcome("ddp", Task)[0], rtol=0, atol=1e-5)
    assert strategy.steps == 12 and isinstance(strategy, Counting)
    training.train(lambda: training.Task(Stack(), squared), vectors, strategy := Counting())
    assert strategy.steps and type(strategy) is Counting


def test_a_subclass_of_the_strategy_serves_both_packages_in_one_process(ranks):
    ranks(2, a_subclass_works_and_the_other_package_still_does)


def test_another_release_is_told_which_import_to_change(monkeypatch):
    monkeypatch.setattr(pl, "__version__", "2.1.0")
    trainer = pl.Trainer(strategy="sharded", accelerator="cpu", devices=1, logger=False)
    with pytest.raises(ShardingError, match=r"2\.1\.0.*to `import lightning\.pytorch`"):
        trainer.fit(Task(), loader())


def fit_and_save(folder, steps, ckpt_path=None):
    saver = ModelCheckpoint(folder, every_n_train_steps=4, save_last="link")
    arguments = {"callbacks": [ShardedEMA(0.5), saver], "enable_checkpointing": True}
    trainer = trainer_with(ShardedStrategy(async_save=True), max_steps=steps, **arguments)
    module = Task()
    trainer.fit(module, loader(StatefulDataLoader, shuffle=True), loader(), ckpt_path=ckpt_path)
    return full_state_dict(module), trainer.validate(module, loader(), verbose=False)


def test_model_checkpoint_resumes_inside_an_epoch_and_loads_whole(ranks, tmp_path):
    unbroken = ranks(2, fit_and_save, tmp_path / "unbroken", 12)[0]
    ranks(2, fit_and_save, tmp_path / "broken", 4)
    resumed = ranks(2, fit_and_save, tmp_path / "broken", 12, "last")[0]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6)
    loaded = Task.load_from_checkpoint(tmp_path / "unbroken" / "last.ckpt")
    torch.testing.assert_close(loaded.state_dict(), unbroken[0], rtol=0, atol=1e-6)


def stops_on_a_signal(folder):
    def signal_rank_1(trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (1, 2):
            signal.raise_signal(signal.SIGTERM)

    sender = pl.callbacks.LambdaCallback(on_train_batch_start=signal_rank_1)
    trainer = trainer_with("sharded", callbacks=[sender], default_root_dir=folder)
    with pytest.raises(pl.utilities.exceptions.SIGTERMException):
        trainer.fit(module := Task(), loader())
    return full_state_dict(module)


def test_a_signal_on_one_rank_saves_and_stops_all(ranks, tmp_path):
    weights = ranks(2, stops_on_a_signal, tmp_path)[0]
    saved = Task.load_from_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
    torch.testing.assert_close(saved.state_dict(), weights, rtol=0, atol=0)


def tensor_ranks_equal_one_device():
    module, whole = Task(), Task()
    data = DataLoader(loader().dataset, 24)  # one batch, however it is shuffled
    trainer_with(ShardedStrategy(SPLIT_MLP)).fit(module, data)
    trainer_with("auto", devices=1, accelerator="cpu").fit(whole, data)
    torch.testing.assert_close(full_state_dict(module), whole.state_dict(), rtol=0, atol=1e-5)


def test_its_sampler_gives_a_tensor_group_one_batch(ranks):
    ranks(2, tensor_ranks_equal_one_device)


def refuses_its_checkpoint_plugin():
    with pytest.raises(ShardingError, match="AsyncCheckpointIO writes one file"):
        outcome("sharded", Task, plugins=[pl.plugins.AsyncCheckpointIO()])
    outcome("sharded", Task, plugins=[pl.plugins.TorchCheckpointIO()], max_epochs=1)


@on_cpu_ranks
def test_its_checkpoint_plugins_are_told_apart(ranks):
    ranks(1, refuses_its_checkpoint_plugin)


SCRIPT = """
import sys
import {first}
assert ("pytorch_lightning" in sys.modules) == ("{first}" != "shardtrain")
import pytorch_lightning as pl
import shardtrain
import torch

class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 2, bias=False)
        torch.nn.init.zeros_(self.net.weight)

    def training_step(self, batch):
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

trainer = pl.Trainer(strategy="sharded", accelerator="cpu", devices={devices}, max_epochs=1)
if trainer.strategy.launcher:
    assert isinstance(trainer.strategy.launcher, pl.strategies.launchers._SubprocessScriptLauncher)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.tensor([[1.0], [3.0]])))
if trainer.is_global_zero:
    print(Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).net.weight.tolist())
"""


@pytest.mark.parametrize(
    ("first", "devices", "weight"), [("pytorch_lightning", 2, -2.0), ("shardtrain", 1, -4.0)]
)
def test_a_script_trains_in_either_order_of_imports(tmp_path, first, devices, weight):
    (tmp_path / "train.py").write_text(SCRIPT.format(first=first, devices=devices))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert str([[weight], [weight]]) in done.stdout
