"""Lightning's ModelCheckpoint and the strategy's two options."""

import os
import threading

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from shardtrain import ShardedStrategy, export, full_state_dict
from shardtrain.checkpoint.find import misfits, newest_checkpoint
from shardtrain.checkpoint.reader import Reader
from tests.checkpoint.support import (
    Job,
    assert_close,
    error_of,
    fit,
    full_disk,
    names_in,
    stored_weights,
    unsharded,
)
from tests.training import batches, quiet_trainer

SCORES = [5.0, 1.0, 3.0, 2.0, 4.0]


class Scored(Job):
    def training_step(self, batch, batch_idx):
        self.log("score", SCORES[self.global_step] + self.global_rank / 10)
        return super().training_step(batch, batch_idx)

    def predict_step(self, batch):
        return self.net(batch)


def train(module, saver, steps=5, ckpt_path=None, **options):
    arguments = {"max_steps": steps, "max_epochs": -1, "enable_checkpointing": True}
    trainer = quiet_trainer(ShardedStrategy(**options), callbacks=[saver], **arguments)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def keep_best(folder, background, name="{score:.1f}", **options):
    module = Scored()
    saver = ModelCheckpoint(folder, name, "score", save_top_k=2, every_n_train_steps=1, **options)
    trainer = train(module, saver, async_save=background)
    weights = []
    for path in ("best", "last")[: 1 + bool(saver.save_last)]:
        trainer.predict(module, batches(lambda: torch.tensor([1])), ckpt_path=path)
        weights.append(full_state_dict(module))
    return weights


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("save_last", "last_step"), [(True, 5), ("link", 4)])
def test_the_best_and_the_last_are_kept_under_rank_0s_names(
    ranks, tmp_path, background, save_last, last_step
):
    for best, last in ranks(2, keep_best, tmp_path, background, save_last=save_last):
        assert_close(best, unsharded(2))
        assert_close(last, unsharded(last_step))
    assert names_in(tmp_path) == ["last.ckpt", "score=1.0.ckpt", "score=2.0.ckpt"]
    assert (tmp_path / "last.ckpt").is_symlink() == (save_last == "link")
    assert all(len(names_in(path)) == 3 for path in tmp_path.iterdir())


def test_versions_are_counted_as_usual_in_the_background(ranks, tmp_path):
    for background in (False, True):
        ranks(2, keep_best, tmp_path / str(background), background, "same", save_weights_only=True)
    assert (
        names_in(tmp_path / "True") == names_in(tmp_path / "False") == ["same-v1.ckpt", "same.ckpt"]
    )
    with Reader(tmp_path / "True/same-v1.ckpt") as reader:
        assert reader.value("global_step") == 2
        assert all(key.startswith("state_dict.") for key in reader.index.tensors)


def through_url(folder, last, out):
    saver = ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
    train(Job(), saver, steps=2)
    export(last, out, overwrite=True)
    fs, path = fsspec.url_to_fs(folder)
    files = sorted(os.path.relpath(file, path).split("/")[0] for file in fs.find(path))
    return fit(6, ckpt_path=newest_checkpoint(folder), job={"seed": 1}), files


def test_a_filesystem_that_is_not_local_works(ranks, tmp_path):
    url = f"memory://{tmp_path.name}"
    weights, files = ranks(1, through_url, url, f"{url}/last.ckpt", tmp_path / "out.ckpt")[0]
    assert_close(weights, unsharded(6))
    assert_close(torch.load(tmp_path / "out.ckpt")["state_dict"], unsharded(2))
    assert files == ["epoch=0-step=2.ckpt"] * 2 + ["last.ckpt"] * 2


class Killed(Exception):
    pass


class KilledBeforeTheCopy(ModelCheckpoint):
    def _save_last_checkpoint(self, trainer, *args):
        if trainer.global_step == 4:
            raise Killed
        super()._save_last_checkpoint(trainer, *args)


def resumes_from_last(folder):
    def trainer(kind, epochs):
        bare = ModelCheckpoint(folder, "bare", every_n_epochs=2, save_weights_only=True)
        savers = [bare, kind(folder, save_last=True)]
        return quiet_trainer(None, max_epochs=epochs, callbacks=savers, enable_checkpointing=True)

    with pytest.raises(Killed):
        trainer(KilledBeforeTheCopy, 3).fit(Job())
    (another_run := quiet_trainer(None)).fit(Job(seed=2))
    another_run.save_checkpoint(folder / "probe.ckpt")
    resumed = trainer(ModelCheckpoint, 3)
    resumed.fit(module := Job(seed=1), ckpt_path="last")
    return os.path.basename(resumed.ckpt_path), full_state_dict(module)


def test_last_is_the_newest_complete_checkpoint_whatever_its_name(ranks, tmp_path):
    name, weights = ranks(2, resumes_from_last, tmp_path)[0]
    assert name == "epoch=1-step=4.ckpt"
    assert_close(weights, unsharded(6))


def test_several_ranks_share_a_chained_url(ranks, tmp_path):
    url = f"dir://run/a.ckpt::file://{tmp_path}"
    for steps in (1, 2):
        ranks(2, fit, steps, save_to=url)
    assert len(names_in(tmp_path / "run/a.ckpt")) == 3
    assert newest_checkpoint(f"dir://run::file://{tmp_path}") == url
    assert_close(ranks(3, fit, 6, ckpt_path=url, job={"seed": 1})[0], unsharded(6))


def test_storage_that_the_ranks_do_not_share_is_refused(ranks):
    for error in ranks(2, error_of, fit, 1, save_to="memory://each-its-own.ckpt"):
        assert "a folder that all nodes share" in error


def test_a_checkpoint_plugin_is_refused_and_not_ignored(ranks):
    (error,) = ranks(1, fit_with_plugin)
    assert "AsyncCheckpointIO" in error


def fit_with_plugin():
    return error_of(fit, 1, plugins=[AsyncCheckpointIO()])


class Ahead(Job):
    """Holds the writing thread back until two more steps are done, and then fails if asked to."""

    def on_train_batch_end(self, *_):
        if self.global_step == 1:
            self.gate = threading.Event()
            self.trainer.save_checkpoint(self.folder / "first.ckpt")
            self.trainer.strategy._checkpointer.saver.background.submit(
                lambda ranks: self.gate.wait(60)
            )
            self.trainer.save_checkpoint(self.folder / "held.ckpt")
        if self.global_step == 3:
            assert not (self.folder / "held.ckpt").exists()
            self.gate.set()
            if self.fails:
                raise KeyError("the user's own")


def run_ahead(folder, fails):
    module = Ahead()
    module.folder, module.fails = folder, fails
    try:
        quiet_trainer(ShardedStrategy(async_save=True), max_steps=3, max_epochs=-1).fit(module)
    except KeyError:
        assert fails
    return (folder / "held.ckpt").exists()


@pytest.mark.parametrize("fails", [False, True])
def test_a_background_save_holds_its_own_step_and_ends_before_fit_does(ranks, tmp_path, fails):
    assert ranks(2, run_ahead, tmp_path, fails) == [True, True]
    assert_close(stored_weights(tmp_path / "held.ckpt")[1], unsharded(1))


class FillingUp(Job):
    def on_train_batch_start(self, *_):
        if self.global_step == 1:
            self.trainer.strategy.finish_saving()
            self.disk = full_disk(on_rank=1)
            self.disk.__enter__()


def fail_in_the_background(folder, steps):
    module, saver = FillingUp(), ModelCheckpoint(folder, "{step}", every_n_train_steps=1)
    try:
        return error_of(train, module, saver, steps, async_save=True)
    finally:
        module.disk.__exit__(None, None, None)


@pytest.mark.parametrize("steps", [2, 5])
def test_a_failed_background_save_stops_the_run_and_removes_no_checkpoint(ranks, tmp_path, steps):
    (error,) = set(ranks(2, fail_in_the_background, tmp_path, steps))
    assert "step=2.ckpt failed on rank 1" in error
    assert names_in(tmp_path) == ["step=1.ckpt"]


class Adapter(Job):
    """Trains only one block over a frozen base, and moves one frozen weight by hand."""

    def __init__(self, base=0):
        super().__init__(seed=base)
        self.requires_grad_(False)
        self.net.blocks[1].requires_grad_(True)

    def on_train_batch_start(self, *_):
        self.net.scale.mul_(1 + 1e-4)


def adapt(steps, path, resume=False, base=0):
    module = Adapter(base)
    trainer = quiet_trainer(ShardedStrategy(save_trainable_only=True), max_epochs=steps // 2)
    trainer.fit(module, ckpt_path=path if resume else None)
    trainer.save_checkpoint(path)
    return full_state_dict(module)


def test_only_what_has_changed_is_saved_for_an_adapter(ranks, tmp_path):
    path = tmp_path / "a.ckpt"
    ranks(2, adapt, 2, path)
    ranks(1, adapt, 2, path, resume=True)
    with Reader(path) as reader:
        saved = set(reader.value("state_dict"))
    trained = {name for name, p in Adapter().named_parameters() if p.requires_grad}
    assert saved == trained | {"net.scale", "net.calls"}
    assert misfits(path, Adapter()) == []
    for error in ranks(2, error_of, adapt, 4, path, resume=True, base=1):
        assert "other frozen ones" in error and "net.embed.weight" in error
    assert_close(ranks(3, adapt, 4, path, resume=True)[0], unsharded(4, Adapter()))
