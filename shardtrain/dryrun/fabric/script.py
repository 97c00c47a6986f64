"""Runs an unchanged script, and decides what its `Fabric(...)` makes."""

import os
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

import torch.distributed as dist
from lightning.fabric import Fabric

from shardtrain.dryrun.job import Job, Stop, is_cuda
from shardtrain.dryrun.operators import Kwargs
from shardtrain.errors import ConfigError
from shardtrain.patching import patched
from shardtrain.plan import values
from shardtrain.strategy import internals
from shardtrain.strategy.fabric import FabricStrategy

_FOR_A_TRAINER = "Check a Trainer's job with shardtrain.dry_run, or with dry_run=true."
# Left alone, these would train for real.
_OTHER_LOOPS = {
    ("lightning.pytorch", "Trainer"): _FOR_A_TRAINER,
    ("pytorch_lightning", "Trainer"): _FOR_A_TRAINER,
    ("lightning_fabric", "Fabric"): "Import Fabric from lightning.fabric.",
}


@dataclass(frozen=True)
class Script:
    """A file and its arguments."""

    path: str
    args: tuple[str, ...] = ()

    def run(self, change: Callable[[Kwargs], Kwargs]) -> None:
        """Until its end, a `Stop` or a second Fabric. `change` gets the first one's arguments."""
        initialise, made = Fabric.__init__, False

        def initialise_changed(fabric: Fabric, **args: object) -> None:
            nonlocal made
            if made:
                raise Stop
            made = True
            initialise(fabric, **change(args))

        with ExitStack() as stack:
            stack.callback(internals.unwrap_loader_classes)
            stack.enter_context(patched(Fabric, "__init__", initialise_changed))
            stack.enter_context(patched(sys, "argv", [self.path, *self.args]))
            folder = os.path.dirname(os.path.realpath(self.path))
            stack.enter_context(patched(sys, "path", [folder, *sys.path]))
            stack.enter_context(patch.dict(os.environ))
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
            for name in ("init_process_group", "destroy_process_group"):  # the group is ours
                stack.enter_context(patched(dist, name, lambda *_, **__: None))
            try:
                with suppress(Stop):
                    runpy.run_path(self.path, run_name="__main__")
            except SystemExit as end:
                if end.code:
                    raise RuntimeError(f"the script exits with {end.code!r}") from end
        if not made:
            raise ConfigError(
                f"{self.path} ends without calling Fabric(...). Name the script that trains, with"
                " its arguments. It runs several times, so an import must not make that call."
            )


@dataclass(frozen=True, kw_only=True)
class FabricJob(Job):
    """A script, with what it has asked of Fabric."""

    script: Script
    has_own_strategy: bool = False  # a subclass of ours


def job_of(script: Script, devices: int | None, num_nodes: int | None) -> FabricJob:
    """Runs the script up to its Fabric. The numbers of ranks replace its own."""
    if not Path(script.path).is_file():
        raise ConfigError(f"{script.path} is no file. Give the path of a Python script.")
    given: Kwargs = {}

    def note(args: Kwargs) -> NoReturn:
        given.update(args)
        raise Stop

    with ExitStack() as stack:
        for (package, name), advice in _OTHER_LOOPS.items():
            with suppress(ImportError):
                kind, words = getattr(import_module(package), name), f"{package}.{name}. {advice}"
                stack.enter_context(patched(kind, "__init__", _refusal(script, words)))
        script.run(note)
    if (strategy := given.get("strategy", "auto")) == "sharded":
        strategy = FabricStrategy()
    if not isinstance(strategy, FabricStrategy):
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        raise ConfigError(
            f"Fabric's strategy is {name}, so {script.path} is not sharded. Pass it"
            " strategy=shardtrain.FabricStrategy()."
        )
    per_node = _count(given.get("devices", "auto")) if devices is None else devices
    per_node = values.integer("--devices", per_node, least=1)
    nodes = given.get("num_nodes", 1) if num_nodes is None else num_nodes
    ranks = per_node * values.integer("--num-nodes", nodes, least=1)
    return FabricJob(
        script=script,
        config=strategy.config,
        mesh=strategy.config.resolve_mesh(ranks, per_node),
        on_cuda=is_cuda(given.get("accelerator", "auto")),
        has_own_strategy=type(strategy) is not FabricStrategy,
    )


def _refusal(script: Script, words: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise ConfigError(f"{script.path} uses {words}")

    return refuse


def _count(devices: object) -> int:
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    if isinstance(devices, list | tuple):
        return len(devices)
    if not str(devices).isdigit():
        raise ConfigError(
            f"Fabric has devices={devices!r}, which depends on the machine. Say how many a node of"
            " the real job has, as in `shardtrain-check --devices 8 SCRIPT`."
        )
    return int(str(devices))
