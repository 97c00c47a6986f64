"""The command on two stand-in cards, with NCCL's code path."""

import pytest
import torch

from tests.cli.support import SGD, TINY, callback, column, train, weights
from tests.ranks import on_stand_in

JOB = [
    *TINY,
    *SGD,
    "model.dropout=0.1",
    "trainer.accelerator=cuda",
    "trainer.devices=2",
    "trainer.precision=bf16-mixed",
    "trainer.max_steps=8",
    "callbacks.checkpoint.every_n_train_steps=3",
]


@on_stand_in
def test_bf16_on_real_text_ends_on_ddps_numbers_across_a_kill(tmp_path):
    train(tmp_path, *JOB, "strategy=ddp", "run_dir=ddp")
    job = [*JOB, "strategy=sharded", "sharding.activation_checkpointing=true", "run_dir=run"]
    killed = train(tmp_path, *job, *callback("Signal", name="SIGKILL", batch=5, rank=1), status=1)
    assert "on 2 CUDA ranks" in killed.stdout
    assert "rank 1 was killed" in killed.stderr or "Rank 1 is gone" in killed.stderr
    assert "step-3.ckpt" in train(tmp_path, *job).stdout
    run, ddp = tmp_path / "run", tmp_path / "ddp"
    torch.testing.assert_close(weights(run), weights(ddp), rtol=0, atol=1e-5)
    losses = dict(column(run, "train/loss"))
    assert len(losses) == 8
    assert losses == pytest.approx(dict(column(ddp, "train/loss")), abs=1e-5)
