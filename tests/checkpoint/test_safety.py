"""Opening a checkpoint runs no code from it, unless the user says so."""

import argparse
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from shardtrain import ShardingError, export
from shardtrain.checkpoint import format
from shardtrain.checkpoint.find import misfits
from tests.checkpoint.support import Job, error_of, fit, unsharded
from tests.training import quiet_trainer


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


class Carrying(Job):
    def __init__(self, value=None):
        super().__init__()
        self.value = value

    def on_save_checkpoint(self, checkpoint):
        checkpoint["value"] = self.value

    def on_load_checkpoint(self, checkpoint):
        self.value = checkpoint["value"]


def save_with(make, path, *args):
    trainer = quiet_trainer(None, max_epochs=1)
    trainer.fit(Carrying(make(*args)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.save_checkpoint(path)
    return [str(one.message) for one in caught]


def resume(path, **options):
    module = Carrying()
    quiet_trainer(None, max_epochs=2).fit(module, ckpt_path=path, **options)
    return module.value


@pytest.mark.parametrize("sharded", [True, False])
def test_a_value_that_would_run_code_loads_only_when_trusted(ranks, tmp_path, sharded):
    path, mark = tmp_path / "a.ckpt", tmp_path / "ran"
    if sharded:
        (warning,) = ranks(2, save_with, MakesFolder, path, mark)[0]
        assert "os.makedirs" in warning
        with pytest.raises(ShardingError, match="--trust"):
            export(path, tmp_path / "out.ckpt")
        export(path, tmp_path / "out.safetensors")  # which needs no such value
    else:
        unsharded(2, Carrying(MakesFolder(mark)), save_to=path)
    for options in ({}, {"weights_only": True}):
        for error in ranks(2, error_of, resume, path, **options):
            assert "os.makedirs" in error and "weights_only=False" in error
    misfits(path, Job())
    assert not mark.exists()
    ranks(2, resume, path, weights_only=False)
    assert mark.exists()


def test_metadata_that_would_run_code_is_refused(ranks, tmp_path):
    path, mark = tmp_path / "a.ckpt", tmp_path / "ran"
    ranks(2, fit, 1, save_to=path)
    (path / ".metadata").write_bytes(pickle.dumps(MakesFolder(mark)))
    assert all("os.makedirs" in error for error in ranks(2, error_of, resume, path))
    assert not mark.exists()


def everyday_values():
    return {
        "config": OmegaConf.create({"a": {"b": [1, "${a.c}"], "c": 2.5}}),
        "path": Path("data/text"),
        "arguments": argparse.Namespace(lr=0.1),
        "best": np.float32(0.5),
        "counts": np.arange(3),
    }


@pytest.mark.parametrize("sharded", [True, False])
def test_everyday_values_need_no_trust(ranks, tmp_path, sharded):
    path = tmp_path / "a.ckpt"
    if sharded:
        assert ranks(1, save_with, everyday_values, path) == [[]]
    else:
        unsharded(2, Carrying(everyday_values()), save_to=path)
    np.testing.assert_equal(ranks(1, resume, path)[0], everyday_values())
    if sharded:
        export(path, tmp_path / "out.ckpt")
        value = torch.load(tmp_path / "out.ckpt", weights_only=True)["value"]
        assert (value["path"], value["config"]["a"]["b"]) == ("data/text", [1, "${a.c}"])


def save_as_next_version(path):
    format.VERSION += 1
    try:
        fit(1, save_to=path)
    finally:
        format.VERSION -= 1


def test_a_newer_format_is_refused(ranks, tmp_path):
    ranks(1, save_as_next_version, tmp_path / "a.ckpt")
    with pytest.raises(ShardingError, match="Upgrade shardtrain"):
        export(tmp_path / "a.ckpt", tmp_path / "out.ckpt")
