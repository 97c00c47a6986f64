"""Train one job."""

from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from shardtrain.cli import job, ranks, run_dir
from shardtrain.cli.children import kill_children, wait_for_children
from shardtrain.cli.display import say
from shardtrain.cli.hooks import Finish, Start
from shardtrain.cli.metrics_file import LogBeforeSaving
from shardtrain.cli.progress import StepBar
from shardtrain.cli.restarts import move_to_fresh_store
from shardtrain.comm import network
from shardtrain.comm.joining import leave_at_exit
from shardtrain.errors import ConfigError
from shardtrain.plan.build import make_plan
from shardtrain.plan.config import load_config
from shardtrain.strategy import internals, launcher
from shardtrain.strategy.signals import SaveOnSignal


def train(cfg: DictConfig) -> None:
    """Everything that can be refused is built first, while this is still the only process."""
    launcher.follow_launcher()
    ranks.check_launch(cfg)
    sharding = load_config(cfg.sharding)
    if job.is_sharded(cfg):
        mesh = sharding.resolve_mesh(ranks.world_size(cfg), ranks.ranks_per_node(cfg))
    resume = run_dir.checkpoint_to_resume(cfg)
    last = run_dir.checkpoints(cfg) / "last.ckpt"
    trainer = _trainer(cfg)
    module, datamodule = job.build_module(cfg), job.build_datamodule(cfg)
    job.require_data(module, datamodule)
    is_built_later = any(is_overridden(hook, module) for hook in ("setup", "configure_model"))
    if job.is_sharded(cfg) and not is_built_later:
        make_plan(module, sharding, mesh)
    run_dir.create(Path(cfg.run_dir))

    finish = Finish(last if cfg.trainer.get("enable_checkpointing", True) else None)
    trainer.callbacks += [finish, SaveOnSignal(last)]  # type: ignore[attr-defined]
    if ranks.is_first_rank():
        _announce(cfg, module, resume)
    network.allow_connections(ranks.world_size(cfg))
    move_to_fresh_store()
    # Before the other ranks start, so that they inherit their share of the cores.
    internals.share_out_threads(ranks.ranks_per_node(cfg))
    try:
        with launcher.launching():  # under Lightning's own strategies too
            trainer.fit(module, datamodule=datamodule, ckpt_path=resume)
    except BaseException as error:
        kill_children(trainer, error)
        if isinstance(error, MisconfigurationException):
            raise ConfigError(f"trainer: {error}") from None
        raise
    leave_at_exit()  # Lightning's own strategies leave a Gloo group running
    if trainer.is_global_zero:
        _conclude(trainer, finish, resume)
    wait_for_children(trainer)


def _trainer(cfg: DictConfig) -> Trainer:
    args = job.trainer_args(cfg)
    callbacks = [Start(cfg), LogBeforeSaving(), *args.pop("callbacks")]
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if args.get("enable_progress_bar", True) and not has_bar:
        callbacks.append(StepBar())
    strategy, loggers = job.build_strategy(cfg), job.build_loggers(cfg)
    try:
        return Trainer(strategy=strategy, callbacks=callbacks, logger=loggers, **args)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise ConfigError(f"trainer: {error}") from None


def _announce(cfg: DictConfig, module: LightningModule, resume: str | None) -> None:
    count, world = sum(p.numel() for p in module.parameters()), ranks.world_size(cfg)
    size = f" ({count:,} parameters)" if count else ""
    where = f"{world} {cfg.trainer.accelerator.upper()} {'rank' if world == 1 else 'ranks'}"
    strategy = cfg.strategy._target_.rpartition(".")[2]
    say(f"Training {type(module).__name__}{size} on {where} with {strategy}", "bold")
    say(f"Run folder: {cfg.run_dir}")
    if resume:
        say(f"Resuming from {resume}")
        for key, (old, new) in run_dir.changes(cfg).items():
            say(f"  {key} is {new}, and was {old} at the last start")
    say()


def _conclude(trainer: Trainer, finish: Finish, resume: str | None) -> None:
    if finish.saved_step is not None:
        say(f"\nCheckpoint: {finish.checkpoint}")
    elif resume and finish.checkpoint:
        say(
            f"Nothing is left to train: {resume} is at step {trainer.global_step}. "
            "Raise trainer.max_steps or trainer.max_epochs, or name another run_dir."
        )
