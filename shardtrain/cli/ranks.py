"""Who started this process, and how many ranks the job has."""

import os
from typing import NamedTuple

import torch
from omegaconf import DictConfig, ListConfig, open_dict

from shardtrain.errors import ConfigError
from shardtrain.plan import values
from shardtrain.plan.config import require_possible_size

_CPU_RANKS = 2


class Launch(NamedTuple):
    """The ranks that a launcher has started already."""

    launcher: str
    devices: int
    num_nodes: int


def outside_launch() -> Launch | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
        return Launch("torchrun", devices, int(env["WORLD_SIZE"]) // devices)
    # Lightning's own test: in a shell that Slurm opened, it starts the ranks itself.
    if "SLURM_NTASKS" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        nodes = int(env.get("SLURM_NNODES", 1))
        return Launch("Slurm", int(env["SLURM_NTASKS"]) // nodes, nodes)
    return None


def joins_other_nodes() -> bool:
    """Whether Lightning is told of other nodes in one of the further ways that it knows."""
    return bool(os.environ.keys() & {"MASTER_ADDR", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"})


def is_first_rank() -> bool:
    ranks = (os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    return next(filter(None, ranks), "0") == "0"


def is_single(cfg: DictConfig) -> bool:
    return str(cfg.strategy.get("_target_")).endswith(".SingleDeviceStrategy")


def settle_ranks(cfg: DictConfig) -> None:
    """Replace each `auto` among the trainer's accelerator, devices and num_nodes."""
    launch = outside_launch()
    with open_dict(cfg):
        trainer = cfg.trainer
        kinds = ("auto", "cpu", "cuda", "gpu")
        kind = values.choice("trainer.accelerator", trainer.get("accelerator", "auto"), kinds)
        on_gpu = torch.cuda.is_available() if kind == "auto" else kind != "cpu"
        trainer.accelerator = "cuda" if on_gpu else "cpu"
        here = max(torch.cuda.device_count(), 1) if on_gpu else _CPU_RANKS
        if is_single(cfg):
            chosen = trainer.get("devices")
            trainer.devices = chosen[:1] if isinstance(chosen, ListConfig) else 1
            trainer.num_nodes = 1
        if not (on_gpu and isinstance(trainer.get("devices"), ListConfig)):
            trainer.devices = _count(trainer, "devices", launch.devices if launch else here)
        trainer.num_nodes = _count(trainer, "num_nodes", launch.num_nodes if launch else 1)
    require_possible_size(world_size(cfg))


def ranks_per_node(cfg: DictConfig) -> int:
    devices = cfg.trainer.devices
    return len(devices) if isinstance(devices, ListConfig) else int(devices)


def world_size(cfg: DictConfig) -> int:
    return ranks_per_node(cfg) * int(cfg.trainer.num_nodes)


def check_launch(cfg: DictConfig) -> None:
    """Refuse a job that would wait for ranks which nobody starts."""
    launch = outside_launch()
    devices, nodes = ranks_per_node(cfg), cfg.trainer.num_nodes
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if cfg.trainer.accelerator == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            "trainer.accelerator: this job wants CUDA, and there is no GPU here. "
            "Add dry_run=true to check it, or trainer.accelerator=cpu to train on the CPU."
        )
    if launch is None:
        if nodes > 1 and not joins_other_nodes():
            raise ConfigError(
                f"trainer.num_nodes: {nodes} nodes need a launcher. Start the job with torchrun "
                "or srun, add dry_run=true to check it here, or set trainer.num_nodes=1."
            )
    elif (launch.devices, launch.num_nodes) != (devices, nodes):
        raise ConfigError(
            f"trainer.devices: the job has {devices} ranks on each of {nodes} nodes, but "
            f"{launch.launcher} started {launch.devices} on each of {launch.num_nodes}. Start one "
            "process per rank, or set trainer.devices=auto trainer.num_nodes=auto."
        )
    elif launch.launcher == "Slurm" and devices * nodes > 1 and is_batch_script:
        raise ConfigError("Slurm started only one of the ranks. Put srun before the command.")


def _count(trainer: DictConfig, name: str, default: int) -> int:
    given = trainer.get(name)
    if given is None or str(given).lower() in ("auto", "-1"):
        return default
    return values.integer(f"trainer.{name}", given, least=1)
