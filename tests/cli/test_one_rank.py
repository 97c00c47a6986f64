"""What the app does around training, tried on one rank in this process."""

import signal

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardtrain.cli.metrics_file import MetricsFile
from tests.cli.support import SGD, TINY, callback, checkpoint, column, weights

JOB = [*TINY, *SGD, "strategy=single", "trainer.max_steps=6"]
OWN = ["strategy=single", "trainer.accelerator=cpu", "trainer.max_epochs=1", "run_dir=run"]


def assert_same_run(actual, expected):
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=0)
    assert column(actual, "train/loss") == column(expected, "train/loss")


def test_a_run_leaves_its_config_metrics_and_checkpoint(command, tmp_path):
    shown = command(*JOB, "logger=tensorboard", "run_dir=[bold]a :smile:").stdout
    run = tmp_path / "[bold]a :smile:"
    assert f"Checkpoint: {run}/checkpoints/last.ckpt" in shown
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["context"] == 16
    losses = column(run, "train/loss")
    assert [step for step, _ in losses] == list(range(6))
    assert [step for step, _ in column(run, "val/loss")] == [5]
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == losses
    [(_, tokens)], [(_, samples)] = (
        column(run, f"throughput/{unit}_per_s") for unit in ("tokens", "samples")
    )
    assert tokens / samples == pytest.approx(17)


def test_the_same_run_dir_goes_on_from_its_newest_checkpoint(command, tmp_path):
    command(*JOB, "run_dir=unbroken")
    command(*JOB, "run_dir=broken", "trainer.max_steps=3")
    assert "trainer.max_steps is 6, and was 3" in command(*JOB, "run_dir=broken").stdout
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert "Nothing is left to train" in command(*JOB, "run_dir=broken").stdout
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_steps_since_the_last_checkpoint_are_logged_once_after_a_crash(command, tmp_path):
    command(*JOB, "run_dir=unbroken")
    job = [*JOB, "run_dir=broken", "callbacks.checkpoint.every_n_train_steps=3"]
    command(*job, *callback("Fail", batch=5), status=1)
    assert "step-3.ckpt" in command(*job).stdout
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_the_saved_steps_row_survives_a_crash_just_after_the_save(command, tmp_path):
    job = [*JOB, "callbacks.checkpoint.every_n_train_steps=3", "run_dir=run"]
    command(*job, *callback("FailsAfterSaving", step=3), status=1)
    assert "step-3.ckpt" in command(*job).stdout
    assert [step for step, _ in column(tmp_path / "run", "train/loss")] == list(range(6))


def test_it_survives_a_restart_that_begins_with_that_steps_validation(tmp_path):
    first, second = (MetricsFile(str(tmp_path / "metrics.csv")) for _ in range(2))
    for step, name in [(1, "train"), (2, "train"), (2, "val"), (3, "train")]:
        first.log_metrics({name: 1.0, "epoch": 0}, step)
    second.log_metrics({"val": 2.0, "epoch": 0}, 2)
    assert column(tmp_path, "train") == [(1, 1.0), (2, 1.0)]
    assert column(tmp_path, "val") == [(2, 2.0)]


def test_a_restart_does_not_fall_back_to_the_commands_ckpt_path(command, tmp_path):
    command(*JOB, "run_dir=first", "trainer.max_steps=2")
    job = [*JOB, "run_dir=second", "ckpt_path=first/checkpoints/last.ckpt"]
    assert "Resuming from first/" in command(*job, "trainer.max_steps=4").stdout
    assert f"Resuming from {tmp_path}/second/" in command(*job).stdout


def test_another_jobs_folder_is_resumed_only_on_request(command, tmp_path):
    command(*JOB, "run_dir=run", "trainer.max_steps=2")
    assert "model.lr was 0.1" in command(*JOB, "run_dir=run", "model.lr=1", status=2).stderr
    assert checkpoint(tmp_path / "run")["global_step"] == 2
    command(*JOB, "run_dir=run", "model.lr=1", "ckpt_path=last")
    assert checkpoint(tmp_path / "run")["global_step"] == 6


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGTERM"])
def test_a_signal_saves_after_the_whole_accumulated_step(command, tmp_path, name):
    job = [*JOB, "trainer.accumulate_grad_batches=3", "trainer.max_steps=3"]
    handlers = {n: signal.getsignal(n) for n in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)}
    command(*job, "run_dir=unbroken")
    assert {number: signal.getsignal(number) for number in handlers} == handlers
    stop = callback("Signal", name=name, batch=3)
    result = command(*job, "run_dir=broken", *stop, status=128 + signal.Signals[name])
    assert f"Stopped by {name} after step 2" in result.stderr
    assert signal.getsignal(signal.SIGTERM) == handlers[signal.SIGTERM]
    for number, handler in handlers.items():
        signal.signal(number, handler)
    command(*job, "run_dir=broken")
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_a_model_in_the_working_directory_trains(command, tmp_path):
    (tmp_path / "my_module.py").write_text("from tests.cli.jobs import Points, Regression\n")
    own = ["model._target_=my_module.Regression", "data._target_=my_module.Points"]
    command(*OWN, *own, "model.hidden=7", "data.count=6")
    assert weights(tmp_path / "run")["net.0.weight"].shape == (7, 3)
    assert len(column(tmp_path / "run", "train/loss")) == 3


def test_a_strategy_in_the_working_directory_can_be_dry_run(command, tmp_path):
    (tmp_path / "my_strategy.py").write_text("from shardtrain import ShardedStrategy\n")
    own = ["strategy=sharded", "strategy._target_=my_strategy.ShardedStrategy"]
    assert "PASSED" in command(*JOB, *own, "dry_run=true", "check.stages=[plan]").stdout


def test_a_models_own_dataloader_is_not_replaced_by_the_built_in_text(command, tmp_path):
    command(*OWN, "model._target_=tests.cli.jobs.SelfFeeding")
    assert len(column(tmp_path / "run", "train/loss")) == 4


def test_a_number_may_come_from_the_environment(command, tmp_path, monkeypatch):
    monkeypatch.setenv("WIDTH", "24")
    command(*JOB, "run_dir=run", "trainer.max_steps=1e0", "model.width=${oc.env:WIDTH}")
    assert weights(tmp_path / "run")["net.norm.weight"].shape == (24,)


def test_a_setting_that_lightning_refuses_late_is_still_a_config_error(command):
    refusal = command(*JOB, "trainer.val_check_interval=0.5", status=2).stderr
    assert "val_check_interval" in refusal
    assert "Traceback" not in refusal


def test_checkpoints_can_be_switched_off(command, tmp_path):
    command(*JOB, "run_dir=run", "trainer.enable_checkpointing=false")
    assert {file.name for file in (tmp_path / "run").iterdir()} == {"config.yaml", "metrics.csv"}
