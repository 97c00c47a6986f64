"""Whatever happens during a save, a complete checkpoint is left, and is the one that is found."""

import itertools
import os
import signal
import sys
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardtrain import ShardedStrategy, full_state_dict
from shardtrain.checkpoint.find import newest_checkpoint
from shardtrain.checkpoint.folder import Draft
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
from tests.ranks import RankError
from tests.training import quiet_trainer

CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink"}


class Mortal(Job):
    """From its second step on, counts one rank's changes to files, and kills it before one."""

    def __init__(self, folder, rank, point):
        super().__init__()
        self.folder, self.victim, self.point, self.count = str(folder), rank, point, 0

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 1:
            self.trainer.strategy.finish_saving()
            if self.global_rank == self.victim:
                sys.addaudithook(self.watch)

    def watch(self, event, arguments):
        only_reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        names = (self.folder, "__", "step")  # rmtree names files relative to their folder
        if event in CHANGES and not only_reads and str(arguments[0]).startswith(names):
            self.count += 1
            if self.count == self.point:
                os.kill(os.getpid(), signal.SIGKILL)


def each_step_an_epoch(steps):
    return {"max_steps": steps, "max_epochs": -1, "limit_train_batches": 1}


def train(folder, save_last, module=None, steps=2, background=False, ckpt_path=None):
    module = module or Job(seed=1)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_last=save_last)
    strategy = ShardedStrategy(async_save=background)
    options = {**each_step_an_epoch(steps), "enable_checkpointing": True}
    trainer = quiet_trainer(strategy, callbacks=[saver], **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return full_state_dict(module)


def train_until_killed(folder, save_last, background, rank, point):
    train(folder, save_last, Mortal(folder, rank, point), background=background)


@pytest.mark.parametrize(
    ("size", "rank", "save_last", "background", "least"),
    [(2, 0, True, False, 12), (2, 1, True, False, 2), (1, 0, "link", True, 10)],
)
def test_a_kill_before_any_change_to_a_file_loses_nothing(
    ranks, tmp_path, size, rank, save_last, background, least
):
    expected, found = (
        {step: unsharded(step, **each_step_an_epoch(step)) for step in (1, 2, 3)},
        set(),
    )
    for point in itertools.count(1):
        folder = tmp_path / str(point)
        try:
            ranks.alone(size, train_until_killed, folder, save_last, background, rank, point)
            break
        except RankError as error:
            assert f"rank {rank} raised" not in str(error)  # it died, as its peer may notice first
        for path in [newest_checkpoint(folder), folder / "last.ckpt", *folder.glob("*.ckpt")]:
            step, weights = stored_weights(path)
            assert_close(weights, expected[step])
            found.add(step)
        if point % 3 == 2:
            assert_close(
                ranks(1, train, folder, save_last, steps=3, ckpt_path="last")[0], expected[3]
            )
            assert not list(folder.glob(".*"))
            assert len(names_in(folder / "last.ckpt")) == 2
    assert point > least
    assert found == {1, 2}


def save_on_a_full_disk(folder, rank):
    trainer = quiet_trainer(None, max_steps=1)
    trainer.fit(Job())
    with full_disk(on_rank=rank):
        return [error_of(trainer.save_checkpoint, folder / name) for name in ("a.ckpt", "b.ckpt")]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_is_one_error_everywhere_and_changes_nothing(ranks, tmp_path, rank):
    ranks(2, fit, 2, save_to=tmp_path / "a.ckpt")
    before = sorted(tmp_path.rglob("*"))
    first, second = ranks(2, save_on_a_full_disk, tmp_path, rank)
    assert first == second
    assert all(f"on rank {rank}" in error and "File too large" in error for error in first)
    assert sorted(tmp_path.rglob("*")) == before
    assert_close(stored_weights(tmp_path / "a.ckpt")[1], unsharded(2))


def truncate(file):
    file.write_bytes(file.read_bytes()[:-10])


def scramble(file):
    data = file.read_bytes()
    weights = stored_weights(file.parent)[1]["net.blocks.0.down.weight"].numpy().tobytes()
    assert weights[-8:] in data
    file.write_bytes(data.replace(weights[-8:], bytes(8)))


@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("__1_*", os.remove, "is missing"),
        ("__1_*", truncate, "is truncated"),
        ("__1_*", scramble, "checksum is wrong"),
        (".metadata", os.remove, ".metadata is missing"),
        (".metadata", truncate, ".metadata cannot be read"),
    ],
)
def test_a_damaged_checkpoint_is_one_error_on_all_ranks(ranks, tmp_path, pattern, damage, words):
    older, newer = tmp_path / "older.ckpt", tmp_path / "newer.ckpt"
    for path in (older, newer):
        ranks(2, fit, 1, save_to=path)
    assert newest_checkpoint(tmp_path) == str(newer)
    damage(next(newer.glob(pattern)))
    (error,) = set(ranks(2, error_of, fit, 2, ckpt_path=newer))
    assert words in error and str(newer) in error
    if damage is not scramble:  # which only reading the weights shows
        with warnings.catch_warnings(action="ignore"):
            assert newest_checkpoint(tmp_path) == str(older)


def test_wrong_paths_are_explained(ranks, tmp_path):
    unsharded(2, save_to=tmp_path / "cut.ckpt")
    truncate(tmp_path / "cut.ckpt")
    torch.save({"weight": torch.ones(1)}, tmp_path / "bare.pt")
    cases = {
        "none": "does not exist",
        "cut.ckpt": "truncated",
        "bare.pt": "not a Lightning",
        "": "such as cut.ckpt",
    }
    for name, words in cases.items():
        assert all(
            words in error for error in ranks(2, error_of, fit, 2, ckpt_path=tmp_path / name)
        )
    for error in ranks(2, error_of, fit, 1, save_to=tmp_path):
        assert "a folder with other files" in error
    assert names_in(tmp_path) == ["bare.pt", "cut.ckpt"]
    assert newest_checkpoint(tmp_path / "none") is None


def test_a_save_replaces_a_file_or_a_link_and_spares_what_the_link_led_to(ranks, tmp_path):
    unsharded(2, save_to=tmp_path / "file.ckpt")
    ranks(2, fit, 2, save_to=tmp_path / "best.ckpt")
    (tmp_path / "link.ckpt").symlink_to("best.ckpt")
    for name in ("file.ckpt", "link.ckpt"):
        ranks(2, fit, 1, save_to=tmp_path / name)
    steps = {name: stored_weights(tmp_path / name)[0] for name in names_in(tmp_path)}
    assert steps == {"best.ckpt": 2, "file.ckpt": 1, "link.ckpt": 1}


def test_a_save_leaves_another_jobs_unfinished_one_alone(ranks, tmp_path):
    other = Draft(str(tmp_path / "other.ckpt"))
    ranks(2, fit, 1, save_to=tmp_path / "a.ckpt")
    assert os.path.isdir(other.folder.path)
    other.discard()
    assert names_in(tmp_path) == ["a.ckpt"]


class Lopsided(Job):
    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0:
            checkpoint["copy"] = self.net.embed.weight.detach().clone()


class Unpicklable(Job):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["function"] = lambda: None


class Endless(Job):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["loop"] = loop = []
        loop.append(loop)


def save_as(kind, path):
    trainer = quiet_trainer({"rules": {"rows": {"match": "*.embed", "spec": "chunk"}}}, max_steps=1)
    trainer.fit(kind())
    return error_of(trainer.save_checkpoint, path)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Lopsided, "only some ranks"),
        (Unpicklable, "'function' cannot be pickled"),
        (Endless, "contains itself"),
    ],
)
def test_what_cannot_be_saved_is_refused_on_all_ranks(ranks, tmp_path, kind, words):
    assert all(words in error for error in ranks(2, save_as, kind, tmp_path / "a.ckpt"))
    assert names_in(tmp_path) == []
