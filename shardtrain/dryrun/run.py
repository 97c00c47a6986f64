"""Runs the stages in order. Whatever goes wrong in one ends up in the report."""

import copy
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule, LightningModule

from shardtrain import _torch
from shardtrain.dryrun import places, planning
from shardtrain.dryrun.capacity.stage import check_capacity
from shardtrain.dryrun.in_process import without_real_groups
from shardtrain.dryrun.job import Job, fresh_trainer_args, leaving_no_trace
from shardtrain.dryrun.processes import check_numerics_anywhere, check_processes
from shardtrain.dryrun.report import Report, Stage
from shardtrain.dryrun.settings import Check, read_check
from shardtrain.errors import ConfigError
from shardtrain.init import is_deferred
from shardtrain.plan import values
from shardtrain.plan.config import load_config
from shardtrain.strategy.packages import is_a

_NOT_ASKED_FOR = {
    "capacity": "Memory: the capacity stage was not asked for.",
    "numerics": "The numbers: neither the numerics nor the processes stage was asked for.",
    "processes": "Loaders that end at different times, and starting the ranks: the processes stage"
    " was not asked for.",
}


def dry_run(
    make_module: Callable[[], LightningModule],
    *,
    sharding: Mapping[str, Any] | str | os.PathLike[str] | None,
    world_size: int,
    train_dataloaders: object = None,
    val_dataloaders: object = None,
    datamodule: LightningDataModule | None = None,
    ckpt_path: str | os.PathLike[str] | None = None,
    check: object = None,
    **trainer_args: Any,
) -> Report:
    """Check in this process whether a sharded job is planned right, fits and computes right.

    Returns a report with `ok`, `problems`, `unchecked` and `to_dict()`. Faults of the job are
    listed there, and never raised. `check` takes the keys of the config's `check`.
    """
    if is_a(train_dataloaders, LightningDataModule):
        train_dataloaders, datamodule = None, train_dataloaders
    loaders = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders}

    def make_job(shrink: tuple[str, ...]) -> Job:
        if shrink:
            raise ConfigError(
                "check.shrink: overrides need the command line's config. Call dry_run again with"
                " a smaller model and check={'stages': ['numerics']}."
            )
        config, ranks = load_config(sharding), values.integer("world_size", world_size, least=1)
        nodes = values.integer("trainer.num_nodes", trainer_args.get("num_nodes", 1), least=1)
        return Job(
            make_module=_Unshared(make_module),
            make_data=lambda: loaders | {"datamodule": copy.copy(datamodule)},
            make_trainer_args=partial(fresh_trainer_args, trainer_args),
            config=config,
            mesh=config.resolve_mesh(ranks, ranks // nodes),
            on_cuda=_on_cuda(trainer_args.get("accelerator", "auto")),
            ckpt_path=None if ckpt_path is None else os.fspath(ckpt_path),
            seeded_alike="PL_GLOBAL_SEED" in os.environ,
        )

    return run_stages(make_job, check)


def _on_cuda(accelerator: object) -> bool:
    if accelerator == "auto":
        return torch.cuda.is_available()
    return accelerator in ("cuda", "gpu") or "CUDA" in type(accelerator).__name__


class _Unshared:
    """`lambda: model` hands over the user's own weights, which must be neither cut nor trained."""

    def __init__(self, make: Callable[[], LightningModule]) -> None:
        self._make = make
        self._prebuilt: bool | None = None

    def __call__(self) -> LightningModule:
        module = self._make if is_a(self._make, LightningModule) else self._make()
        if self._prebuilt is None and is_a(module, LightningModule):
            # The first call is inside `deferred_init`, where no new weight has values.
            self._prebuilt = not all(is_deferred(p) or p.is_meta for p in module.parameters())
        if not self._prebuilt:
            return module
        with _torch.without_dispatch_modes():
            return copy.deepcopy(module)


def run_stages(
    make_job: Callable[[tuple[str, ...]], Job],
    given: object,
    started: Callable[[str], None] = lambda name: None,
) -> Report:
    """`make_job` takes overrides. The plan is always made, since every stage needs one."""
    report, job, plan, check = Report(0), None, None, Check()
    needs_checkpoint = False
    with leaving_no_trace(), without_real_groups():
        with _stage(report, "plan", started) as stage:
            check = read_check(given)
            job = make_job(())
            report.world_size = job.mesh.size()
            module, plan = planning.plan_of(job)
            planning.describe(plan, stage)
            planning.check_checkpoint(job, module, stage)
            needs_checkpoint = bool(job.ckpt_path and planning.names_on_meta(module))
            del module
        if job is None or plan is None:
            report.left_out.append("Everything else: there is no plan to run.")
            return report
        small = partial(make_job, check.shrink) if check.shrink else lambda: job
        stages = {
            "capacity": lambda stage: check_capacity(job, plan, check, stage),
            "numerics": lambda stage: check_numerics_anywhere(
                small(), None if check.shrink else plan, check, stage
            ),
            "processes": lambda stage: check_processes(small(), check, stage),
        }
        for name in (name for name in stages if name in check.stages):
            with _stage(report, name, started) as stage:
                if name != "capacity" and check.shrink:
                    stage.notes.append(f"It ran with check.shrink: {' '.join(check.shrink)}")
                if name != "processes" and dist.is_initialized():
                    stage.give_up(
                        "This process has a process group, so it cannot simulate other ranks. Call"
                        " dry_run before training, or in a process of its own."
                    )
                elif name != "capacity" and needs_checkpoint:
                    stage.give_up(
                        "Only the checkpoint has the model's weights, and it is not read."
                    )
                else:
                    stages[name](stage)
        report.left_out += _left_out(job, check, report.stages)
    return report


@contextmanager
def _stage(report: Report, name: str, started: Callable[[str], None]) -> Iterator[Stage]:
    stage, start = Stage(name), time.perf_counter()
    report.stages.append(stage)
    started(name)
    try:
        yield stage
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # as Lightning passes it on
            raise KeyboardInterrupt from None
        stage.problems.append(places.described(stop))
    except Exception as error:
        if places.needs_gpu(error):
            stage.give_up(f"The job asks for a GPU by name. {places.described(error)}")
        elif name != "plan" and places.raised_by_dry_run(error):
            stage.give_up(f"The dry run itself failed. {places.described(error)}")
        else:
            stage.config_is_wrong = isinstance(error, ConfigError)
            stage.problems.append(places.described(error))
    stage.seconds = time.perf_counter() - start


def _left_out(job: Job, check: Check, stages: list[Stage]) -> list[str]:
    ran = set(check.stages) | ({"numerics"} if "processes" in check.stages else set())
    ran |= {"processes" for stage in stages if "real_processes" in stage.facts}
    found = [text for name, text in _NOT_ASKED_FOR.items() if name not in ran]
    if job.config.compile:
        found.append("Compiling: every stage ran the model eagerly.")
    if job.make_trainer_args().get("sync_batchnorm"):
        found.append("sync_batchnorm, which needs GPUs: each rank kept its own statistics.")
    if job.on_cuda:
        found.append("GPU kernels, NCCL, the network and speed: everything ran on this CPU.")
    return found
