"""A job's folder: one for all ranks and restarts, with its config and checkpoints."""

import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import yaml
from lightning.pytorch.strategies import Strategy
from omegaconf import DictConfig

from shardtrain.checkpoint.find import newest_checkpoint
from shardtrain.cli.compose import resolved
from shardtrain.cli.ranks import joins_other_nodes, outside_launch
from shardtrain.cli.restarts import agent_store
from shardtrain.errors import ConfigError

_RUNS = Path("runs")


def choose(cfg: DictConfig, overrides: list[str]) -> Path:
    """`run_dir`, or else a folder below runs/. Nothing is made yet."""
    if (given := cfg.get("run_dir")) is not None:
        if "://" in str(given):
            raise ConfigError(f"run_dir: {given} is a URL. Name a folder that all nodes can reach.")
        return Path(str(given)).expanduser().absolute()
    name = _launch_name(cfg, overrides)
    return fresh() if name is None else (_RUNS / name).absolute()


def fresh() -> Path:
    """A new folder's path. The process id keeps apart jobs that start in the same second."""
    return (_RUNS / _timestamp()).absolute()


def create(run_dir: Path) -> None:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"run_dir: cannot make {run_dir} ({error.strerror}). Name another folder."
        ) from None


def require_same_on_all_ranks(cfg: DictConfig, strategy: Strategy) -> None:
    first = strategy.broadcast(cfg.run_dir)
    if not strategy.reduce_boolean_decision(cfg.run_dir == first):
        raise ConfigError(
            f"run_dir: it is {first} on rank 0, and something else on another rank. "
            "Name one folder that all nodes reach under the same path."
        )


def write_config(cfg: DictConfig) -> None:
    file = Path(cfg.run_dir) / "config.yaml"
    partial = file.with_suffix(f".{uuid.uuid4().hex}")  # each node may write it, for its dry run
    text = yaml.safe_dump(resolved(cfg), sort_keys=False, allow_unicode=True)
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)


def changes(cfg: DictConfig) -> dict[str, tuple[object, object]]:
    """Each key that differs from the last start in this folder, with its old and new value."""
    try:
        saved = yaml.safe_load((Path(cfg.run_dir) / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    old, new = dict(_leaves("", saved)), dict(_leaves("", resolved(cfg)))
    pairs = {key: (old.get(key), new.get(key)) for key in old | new}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def checkpoint_to_resume(cfg: DictConfig) -> str | None:
    """The folder's newest checkpoint, unless `ckpt_path` names another for the first time.

    A restart repeats the command, `ckpt_path` included, and must not lose what came after it.
    """
    given = None if cfg.get("ckpt_path") in (None, "last") else str(cfg.ckpt_path)
    is_restart = (Path(cfg.run_dir) / "config.yaml").exists() and "ckpt_path" not in changes(cfg)
    if (given is None or is_restart) and (newest := newest_checkpoint(checkpoints(cfg))):
        if cfg.get("ckpt_path") is None:
            _require_same_job(cfg)
        return newest
    if given is None or "://" in given:
        return given
    if not Path(given).expanduser().exists():
        raise ConfigError(f"ckpt_path: {given} does not exist. Check the path.")
    return str(Path(given).expanduser())


def checkpoints(cfg: DictConfig) -> Path:
    periodic = cfg.callbacks.get("checkpoint") or {}
    return Path(periodic.get("dirpath") or Path(cfg.run_dir) / "checkpoints")


def _require_same_job(cfg: DictConfig) -> None:
    for key, (old, new) in changes(cfg).items():
        if key.startswith("model.") or key in ("seed", "data._target_", "data.path"):
            raise ConfigError(
                f"run_dir: {cfg.run_dir} holds a run whose {key} was {old}, not {new}. Name "
                "another run_dir, or add ckpt_path=last to go on from its checkpoint all the same."
            )


def _launch_name(cfg: DictConfig, overrides: list[str]) -> str | None:
    """What all ranks of a launch, and its restarts, can call it. None if this process leads."""
    env, launch = os.environ, outside_launch()
    if cfg.dry_run:
        return None
    if "SLURM_JOB_ID" in env and (launch or env.get("ENVIRONMENT") == "BATCH"):
        # One allocation can run several commands, which must not resume each other.
        command = hashlib.sha256(repr(overrides).encode()).hexdigest()[:6]
        return f"slurm-{env['SLURM_JOB_ID']}-{command}"
    if env.get("TORCHELASTIC_RUN_ID", "none") != "none":
        return "torchrun-" + re.sub(r"[^\w-]", "_", env["TORCHELASTIC_RUN_ID"])
    if (store := agent_store()) is not None:
        return store.compare_set("shardtrain/run", "", _timestamp()).decode()
    if launch or (cfg.trainer.num_nodes > 1 and joins_other_nodes()):
        raise ConfigError("run_dir: this launcher gives the ranks no common name. Add run_dir=DIR.")
    return None


def _timestamp() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-{os.getpid()}"


def _leaves(key: str, node: object) -> Iterator[tuple[str, object]]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _leaves(f"{key}.{name}".lstrip("."), child)
    else:
        yield key, node
