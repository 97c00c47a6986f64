"""DDP's meaning, written out plainly: whole weights, gradients averaged, rank 0's buffers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor, nn
from typing_extensions import override

from shardtrain import _torch
from shardtrain.comm.real import DEFAULT_TIMEOUT
from shardtrain.comm.world import World
from shardtrain.dryrun.numerics.values import of_every_rank
from shardtrain.engine.placing import fill_quantised
from shardtrain.init import deferred_init, is_deferred, materialize
from shardtrain.init.starting import fill_other_tensors
from shardtrain.patching import patched
from shardtrain.plan.config import ShardingConfig
from shardtrain.strategy import internals, metrics
from shardtrain.strategy.ranks import MeshStrategy
from shardtrain.strategy.strategy import NoLoss


class GradientAverager:
    """After each backward that reaches a watched parameter, averages the module's gradients."""

    def __init__(self, module: nn.Module, world: World) -> None:
        self._module, self._world = module, world
        self._watched: set[Tensor] = set()
        self._due = False

    def watch_parameters(self) -> None:
        for parameter in self._module.parameters():
            if parameter.requires_grad and parameter not in self._watched:
                self._watched.add(parameter)
                parameter.register_post_accumulate_grad_hook(self._average_afterwards)

    def _average_afterwards(self, parameter: Tensor) -> None:
        if not self._due:
            self._due = True
            _torch.after_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        """What was accumulated earlier is equal on all ranks, so it stays as it is."""
        self._due = False
        parameters = list(self._module.parameters())
        by_rank = of_every_rank(self._world, [parameter.grad for parameter in parameters])
        with _torch.without_modes():
            for parameter, gradients in zip(parameters, zip(*by_rank, strict=True), strict=True):
                if given := [own.to_dense() for own in gradients if own is not None]:
                    wide = torch.promote_types(parameter.dtype, torch.float32)
                    total = torch.stack(given).sum(0, dtype=wide)
                    parameter.grad = (total / len(gradients)).to(parameter.dtype)


@torch.no_grad()
def adopt_first_ranks(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel():
            with torch.inference_mode(tensor.is_inference()):
                first = tensor.clone(memory_format=torch.contiguous_format)
                dist.broadcast(first, 0)
                tensor.data.copy_(first)


class Unsharded(MeshStrategy):
    """Uses none of the sharded runtime. Unlike DDPStrategy, it also runs on simulated ranks."""

    def __init__(
        self, config: ShardingConfig, timeout: timedelta | float = DEFAULT_TIMEOUT
    ) -> None:
        super().__init__(config, timeout, "gloo")
        self._accumulating = False
        self._buffers_may_differ = True
        self._for_this_run = ExitStack()

    @property
    def _module(self) -> LightningModule:
        return cast(LightningModule, self.lightning_module)

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with deferred_init():  # as the sharded run's `configure_model` draws its weights
            yield

    @override
    def model_to_device(self) -> None:
        fill_quantised(self._module)
        made: dict[int, tuple[Tensor, nn.Parameter]] = {}
        for owner in self._module.modules():
            for name, old in owner._parameters.items():
                if old is not None and is_deferred(old):
                    if id(old) not in made:
                        made[id(old)] = old, nn.Parameter(materialize(old), old.requires_grad)
                    owner._parameters[name] = made[id(old)][1]
        fill_other_tensors(self._module, self.world)

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._averager = GradientAverager(self._module, self.world)
        holders = [self._module, *internals.callbacks.get(trainer)]
        self._for_this_run.enter_context(metrics.counting_samples_once(holders, self.world))

    @override
    def training_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        self._share_buffers()
        self._buffers_may_differ = not self._accumulating
        self._averager.watch_parameters()
        output = super().training_step(*args, **kwargs)
        skipped = output is None and self._module.automatic_optimization
        return {"loss": NoLoss()} if skipped else output

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        self._averager.watch_parameters()

    @override
    def on_validation_start(self) -> None:
        self._share_buffers()

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with patched(self, "_accumulating", True):
            yield

    @override
    def teardown(self) -> None:
        self._for_this_run.close()
        if self._world is not None:
            self._world.guard(False)

    def _share_buffers(self) -> None:
        wanted = self.config.options.broadcast_buffers and self.world_size > 1
        if wanted and self._buffers_may_differ:
            adopt_first_ranks(self._module.buffers())
        self._buffers_may_differ = False
