"""The whole way: pretrained weights in, a kill, other ranks, and a transformers folder out."""

import os
import signal
import sys
import time
from pydoc_data import topics

import pytest
import torch
import transformers

from shardtrain.checkpoint.find import newest_checkpoint
from shardtrain.tasks.text import TextData
from tests.cli.support import ROOT, column, execute, started, train
from tests.cli.test_recipes import download

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_distilgpt2_is_killed_resumes_on_three_ranks_and_exports(tmp_path):
    download("distilgpt2")
    text, run = tmp_path / "text.txt", tmp_path / "run"
    text.write_text(topics.topics["compound"], encoding="utf-8")
    data = {"path": str(text), "seq_len": 32, "batch_size": 2, "val_samples": 6}
    job = ["recipe=distilgpt2", "run_dir=run", "model.prompt=null"]
    job += [f"data.{key}={value}" for key, value in data.items()]

    first = [*job, "trainer.devices=2", "callbacks.checkpoint.every_n_train_steps=2"]
    with started([sys.executable, ROOT / "train.py", *first], tmp_path) as process:
        while newest_checkpoint(run / "checkpoints") is None:
            assert process.poll() is None, process.communicate()
            time.sleep(0.2)
        os.killpg(process.pid, signal.SIGKILL)
    saved = int(newest_checkpoint(run / "checkpoints").removesuffix(".ckpt").rpartition("-")[2])

    steps = [f"trainer.max_steps={saved + 2}", f"trainer.val_check_interval={saved + 2}"]
    result = train(tmp_path, *job, *steps, "trainer.devices=3", "sharding.mesh.tensor=1")
    assert f"step-{saved}.ckpt" in result.stdout
    assert [step for step, _ in column(run, "train/loss")] == list(range(saved + 2))
    command = [sys.executable, "-m", "shardtrain.cli.export", run / "checkpoints/last.ckpt", "out"]
    execute(command, tmp_path)

    tokenizer = "distilbert/distilgpt2"
    held_out = TextData(**data, tokenizer=tokenizer, cache_dir=tmp_path / "tokens").datasets()[1]
    ids = torch.stack([held_out[index] for index in range(len(held_out))])
    with torch.no_grad():
        tuned, pretrained = (
            transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()
            for name in (tmp_path / "out", tokenizer)
        )
    assert tuned == pytest.approx(column(run, "val/loss")[-1][1], abs=1e-4)
    assert abs(tuned - pretrained) > 0.01
