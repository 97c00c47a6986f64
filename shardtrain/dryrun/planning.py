"""Stage 1: the plan at full size, without weights."""

import traceback
from contextlib import suppress
from dataclasses import asdict
from math import prod
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from shardtrain.checkpoint import find
from shardtrain.dryrun.job import Job, Stop
from shardtrain.dryrun.playing import Weightless
from shardtrain.dryrun.report import Stage
from shardtrain.engine.optimizers import elementwise_classes
from shardtrain.init import deferred_init
from shardtrain.plan import summary
from shardtrain.plan.build import make_plan
from shardtrain.plan.plan import Plan
from shardtrain.strategy.strategy import AUTOCAST_DTYPES


class _Planning(Weightless):
    found: Plan

    @override
    def setup(self, trainer: Trainer) -> None:
        self.precision_plugin.convert_module(self._module)
        dtype = AUTOCAST_DTYPES.get(self.precision_plugin.precision)
        self.found = make_plan(self._module, self.config, self.mesh, autocast_dtype=dtype)
        raise Stop


def weightless_module(job: Job) -> LightningModule:
    try:
        with deferred_init():
            return job.module()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if "Deferred" not in str(error) and Path(frames[-1].filename).parent.name != "init":
            raise
    return job.module()  # its constructor does something that cannot be recorded


def names_on_meta(module: LightningModule) -> list[str]:
    return [name for name, t in (*module.named_parameters(), *module.named_buffers()) if t.is_meta]


def plan_of(job: Job) -> tuple[LightningModule, Plan]:
    """Through a Trainer, which checks its own arguments and calls the hooks that build a model."""
    elementwise_classes(job.config.options.elementwise_optimizers)
    module = weightless_module(job)
    strategy = _Planning(job.pinned_config, **job.strategy_args).play(None)
    built_later = any(is_overridden(hook, module) for hook in ("setup", "configure_model"))
    with job.trainer(strategy, job.mesh.size(), callbacks=[]) as trainer, suppress(Stop):
        strategy.defer_setup_hook(module)
        trainer.fit(module, **job.make_data() if built_later else {})
    return module, strategy.found


def describe(plan: Plan, stage: Stage) -> None:
    rows = summary.rows(plan)
    units = [unit for unit in plan.units if unit.parameters]
    sizes = {p.name: prod(p.layout.shape) for p in plan.parameters}
    held = summary.bytes_per_rank(plan)
    stage.facts |= {
        "mesh": asdict(plan.mesh),
        "parameters": sum(sizes.values()),
        "trainable_parameters": sum(sizes[p.name] for p in plan.parameters if p.trainable),
        "rows": [_plain(asdict(row)) for row in rows],
        "units": [
            {
                "name": unit.name,
                "bytes": sum(sizes[p.name] * p.dtype.itemsize for p in unit.parameters),
            }
            for unit in units
        ],
        "checkpointed": list(plan.checkpointed),
        "weight_bytes_per_rank": held,
    }


def _plain(row: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in row.items()}


def check_checkpoint(job: Job, module: LightningModule, stage: Stage) -> None:
    """From its index alone."""
    if job.ckpt_path is not None:
        misfits = find.misfits(job.ckpt_path, module)
        stage.facts["checkpoint"] = {"path": job.ckpt_path, "fits": not misfits}
        if misfits:
            stage.problems.append(" ".join([f"{job.ckpt_path} does not fit the model.", *misfits]))
        else:
            stage.notes.append(f"{job.ckpt_path} fits the model. Its weights were not read.")
