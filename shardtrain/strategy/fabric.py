"""`FabricStrategy`: where a hand-written loop meets the engines of its models."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from os import PathLike
from typing import Any, cast

import torch
from lightning.fabric.strategies import STRATEGY_REGISTRY, ParallelStrategy
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from shardtrain.checkpoint.format import State
from shardtrain.comm.real import DEFAULT_TIMEOUT
from shardtrain.engine.engine import engine_of
from shardtrain.errors import ConfigError
from shardtrain.plan.config import load_config
from shardtrain.strategy import fabric_models, fabric_unsharded, internals, metrics
from shardtrain.strategy.fabric_checkpoints import FabricCheckpointer, Filters
from shardtrain.strategy.fabric_models import Models, unwrapped
from shardtrain.strategy.launcher import Launcher
from shardtrain.strategy.ranks import AUTOCAST_DTYPES, MeshRanks, before_leaving
from shardtrain.strategy.saver import refuse_plugin


class FabricStrategy(MeshRanks, internals.FabricHooks, ParallelStrategy):
    """Trains the models of a Fabric loop with their parameters sharded, to DDP's numbers.

    Args:
        sharding: A mapping, a DictConfig or a YAML path. None shards everything over all ranks.
        async_save: Write checkpoints in the background.
        save_trainable_only: Leave frozen parameters out of checkpoints.
        timeout: How long a rank waits for the others, as a timedelta or in seconds.
        process_group_backend: By default NCCL on CUDA and Gloo on CPU.
    """

    def __init__(
        self,
        sharding: Mapping[str, Any] | str | PathLike[str] | None = None,
        *,
        async_save: bool = False,
        save_trainable_only: bool = False,
        timeout: timedelta | float = DEFAULT_TIMEOUT,
        process_group_backend: str | None = None,
    ) -> None:
        super().__init__(load_config(sharding), timeout, process_group_backend)
        if self.config.mesh.pipeline != 1:
            raise ConfigError(
                "sharding.mesh.pipeline: a pipeline's schedule needs the Trainer's accumulation"
                " window, which a Fabric loop does not show. Set it to 1, or use ShardedStrategy."
            )
        self._models = Models(self.config)
        self._checkpointer = FabricCheckpointer(self, async_save, save_trainable_only)
        self._until_teardown = ExitStack()

    def __deepcopy__(self, memo: dict[int, object]) -> "FabricStrategy":
        """Fabric's wrapper of a model holds the strategy, and a copy runs on the same ranks."""
        return self

    @override
    def make_launcher(self) -> "_FunctionLauncher":
        return _FunctionLauncher(self, self._script_launcher())

    @override
    def setup_environment(self) -> None:
        refuse_plugin(self.checkpoint_io)
        super().setup_environment()
        before_leaving[self] = self._at_exit  # Fabric never calls `teardown`

    @override
    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Fabric's empty mode would lose the initialisation."""
        deferring = fabric_unsharded.building(self.root_device)
        with super().module_init_context(), nullcontext() if empty_init is False else deferring:
            yield

    @override
    def module_to_device(self, module: nn.Module) -> None:
        if self._world is not None and self.mesh.size("peers") > 1:
            self._until_teardown.enter_context(metrics.counting_samples_once([module], self.world))
        fabric_unsharded.move(module, self.root_device)

    @override
    def setup_module(self, module: nn.Module) -> nn.Module:
        fabric_unsharded.cancel(module)
        forward = self._models.add(
            module, self.world, AUTOCAST_DTYPES.get(self.precision.precision)
        )
        self._checkpointer.note_initial_weights(module)
        return forward

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """One whose models are not all set up yet is adapted at its first step."""
        if not fabric_models.unsharded_parameters(optimizer):
            self._models.adapt(optimizer)
        return optimizer

    @override
    def process_dataloader(self, dataloader: DataLoader[Any]) -> DataLoader[Any]:
        if self.mesh.size("peers") == 1:
            return dataloader
        return self._models.batches.watched(dataloader, self.distributed_sampler_kwargs["rank"])

    @override
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        engine = engine_of(cast(nn.Module, unwrapped(module)))
        return engine.accumulating() if engine and enabled else nullcontext()

    @override
    @torch.compiler.disable
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        name = self._models.adapt(optimizer)
        output = super().optimizer_step(optimizer, **kwargs)
        self._checkpointer.saver.check()
        self._models.batches.after_step(name)
        self.world.begin_step(f"going on after a step of {name}")
        return output

    all_reduce = MeshRanks.reduce

    @override
    def save_checkpoint(
        self,
        path: str | PathLike[str],
        state: State,
        storage_options: object = None,  # which Fabric never passes
        filter: Filters | None = None,
    ) -> None:
        plain = {key: unwrapped(value) for key, value in state.items()}
        self._checkpointer.save(os.fspath(path), plain, filter or {})

    @override
    def load_checkpoint(
        self,
        path: str | PathLike[str],
        state: nn.Module | Optimizer | State | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> State:
        url, target = os.fspath(path), unwrapped(state)
        if isinstance(target, nn.Module | Optimizer):
            self._checkpointer.load_raw(url, target, strict, weights_only)
            return {}
        state = cast(State, state or {})
        plain = {key: unwrapped(value) for key, value in state.items()}
        remainder = self._checkpointer.load(url, plain, strict, weights_only)
        state.update(plain)
        return remainder

    def finish_saving(self) -> None:
        """Wait until every checkpoint is on the disk. Every rank must call this."""
        self._checkpointer.saver.finish()

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon(error)
            raise

    def _end_loop(self) -> None:
        self.finish_saving()
        self._models.end_training()

    def _abandon(self, error: BaseException) -> None:
        if self._world is not None:
            self._world.abandon(error)
        if failure := self._checkpointer.saver.finish_alone():
            rank_zero_warn(str(failure))  # raising would hide what stopped the loop

    def _at_exit(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:  # it is ending the program
            self._abandon(error)
        else:
            self.teardown()

    @override
    def teardown(self) -> None:
        """Weights and process groups stay. The program's end calls this if nothing else has."""
        if before_leaving.pop(self, None) is None or self.world.failed:
            return
        self._until_teardown.close()
        self.world.guard(False)
        with self._failing_together(), self.world.without_timeout():  # rank 0 may be exporting
            self._end_loop()
            self.barrier("teardown")  # a rank that exits sooner would look like a failed one
        self.precision.teardown()


class _FunctionLauncher:
    """Sees how the function of `fabric.launch(function)` ends, whoever has started the ranks."""

    def __init__(self, strategy: FabricStrategy, starter: Launcher | None) -> None:
        self._strategy, self._starter = strategy, starter
        self.is_interactive_compatible = starter is None

    def launch(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        call = partial(function, *args, **kwargs)
        with self._strategy._failing_together():
            result = call() if self._starter is None else self._starter.launch(call)
            self._strategy._end_loop()
        return result


STRATEGY_REGISTRY.register("sharded", FabricStrategy, "Sharded parameters", override=True)
