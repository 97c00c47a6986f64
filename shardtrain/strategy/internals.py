"""Lightning's private names. No other module uses one, and a test says when one has moved."""

# ruff: noqa: F401

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Any, Generic, TypeVar

from lightning.fabric.strategies.strategy import _apply_filter as apply_filter
from lightning.fabric.utilities.data import _set_sampler_epoch as set_sampler_epoch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.distributed import _init_dist_connection as init_dist_connection
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed as share_out_threads
from lightning.fabric.utilities.distributed import _sync_ddp_if_available as sync_ddp_if_available
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging, weight_averaging
from lightning.pytorch.core import saving
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops import _EvaluationLoop as EvaluationLoop
from lightning.pytorch.loops.fetchers import _DataFetcher as DataFetcher
from lightning.pytorch.plugins import CheckpointIO, LayerSync
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher as ScriptLauncher
from lightning.pytorch.trainer.connectors import checkpoint_connector, data_connector
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities.core.inheritance import get_all_subclasses
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader
from torchmetrics import Metric

from shardtrain import patching
from shardtrain.strategy import packages

T = TypeVar("T")
Checkpoint = dict[str, Any]


@dataclass(frozen=True)
class Attribute(Generic[T]):
    """A dotted path from an instance of `owner`. A module is taken from the instance's package."""

    owner: type | ModuleType
    path: str

    def get(self, instance: object) -> T:
        return getattr(*self._locate(instance))

    def set(self, instance: object, value: T) -> None:
        setattr(*self._locate(instance), value)

    def patched(self, instance: object, value: T) -> AbstractContextManager[None]:
        return patching.patched(*self._locate(instance), value)

    def _locate(self, instance: object) -> tuple[object, str]:
        if isinstance(self.owner, ModuleType):
            instance = packages.matching(self.owner, instance)
        *parents, name = self.path.split(".")
        holder = reduce(getattr, parents, instance)
        getattr(holder, name)  # setting a name that has moved would silently do nothing
        return holder, name


class Method(Attribute[Callable[..., T]]):
    """One that is called with the instance first, and returns a T."""

    def __call__(self, instance: object, *args: object) -> T:
        return self.get(instance)(*args)


class LauncherHook(ABC):
    """Lightning asks a strategy for its launcher by a private name. This gives it a public one."""

    @abstractmethod
    def make_launcher(self) -> Any: ...

    def _configure_launcher(self) -> None:
        self._launcher = self.make_launcher()


class FabricHooks(LauncherHook):
    """Likewise, for what only Fabric sets and calls."""

    num_nodes: int

    def __init__(self) -> None:
        super().__init__()
        self._backward_sync_control: Any = self

    @abstractmethod
    def set_world_ranks(self) -> None: ...

    @abstractmethod
    def no_backward_sync(
        self, module: nn.Module, enabled: bool
    ) -> AbstractContextManager[None]: ...

    def _set_world_ranks(self) -> None:
        self.set_world_ranks()

    _num_nodes = property(fset=lambda self, count: setattr(self, "num_nodes", count))


def is_fabrics_own_hook(hook: object) -> bool:
    """It checks, on a model's outputs, that the backward was started by `fabric.backward`."""
    function = getattr(hook, "func", None)
    is_named = getattr(function, "__name__", None) == "_backward_hook"
    return is_named and function.__module__.endswith("fabric.wrappers")


def unwrap_loader_classes() -> None:
    """`Fabric.launch(function)` leaves its wrappers on them if the function raises."""
    for base in (DataLoader, BatchSampler):
        for kind in get_all_subclasses(base) | {base}:
            for name in ("__init__", "__setattr__", "__delattr__"):
                if f"__old{name}" in vars(kind):
                    setattr(kind, name, vars(kind)[f"__old{name}"])
                    delattr(kind, f"__old{name}")


# The loops
active_loop = Attribute[EvaluationLoop](Trainer, "_active_loop")
is_restarting = Attribute[bool](Trainer, "fit_loop._restarting")
logged_steps = Attribute[int](Trainer, "fit_loop.epoch_loop._batches_that_stepped")
is_accumulating = Method[bool](Trainer, "fit_loop._should_accumulate")
has_read_epoch = Method[bool](Trainer, "fit_loop.epoch_loop._num_ready_batches_reached")
should_validate = Method[bool](Trainer, "fit_loop.epoch_loop._should_check_val_fx")
after_closure = Method[None](Trainer, "precision_plugin._after_closure")
layer_sync = Attribute[LayerSync | None](Trainer, "strategy._layer_sync")

# Data
fetcher = Attribute[DataFetcher | None](Trainer, "fit_loop._data_fetcher")
last_reload_epoch = Attribute[float](Trainer, "fit_loop._last_train_dl_reload_epoch")
prepare_data = Method[None](Trainer, "_data_connector.prepare_data")
prepare_data_barrier = Method[AbstractContextManager[None]](data_connector, "_InfiniteBarrier")
prepare_loader = Method[object](Trainer, "_data_connector._prepare_dataloader")
request_loaders = Method[object](EvaluationLoop, "_data_source.dataloader")  # of any loop
loaders_of_loop = Attribute[CombinedLoader](EvaluationLoop, "_combined_loader")
flattened_loaders = Attribute[list[object]](CombinedLoader, "_flattened")
loader_states = Method[list[dict[str, Any]]](CombinedLoader, "_state_dicts")
load_loader_states = Method[None](CombinedLoader, "_load_state_dicts")
wrapped_sampler = Attribute[object](DistributedSamplerWrapper, "dataset._sampler")

# Checkpoints
checkpoint_plugin = Attribute[CheckpointIO | None](Trainer, "strategy._checkpoint_io")
load_file = Method[Checkpoint](saving, "pl_load")
legacy_unpickling = Method[AbstractContextManager[None]](checkpoint_connector, "pl_legacy_patch")
parse_ckpt_path = Method[object](checkpoint_connector, "_CheckpointConnector._parse_ckpt_path")
slurm_checkpoint_path = Method[str](Trainer, "_checkpoint_connector.hpc_save_path")
checkpoint_folder = Method[str](ModelCheckpoint, "_ModelCheckpoint__resolve_ckpt_dir")
link_checkpoint = Method[None](ModelCheckpoint, "_link_checkpoint")
steps_between_saves = Attribute[int](ModelCheckpoint, "_every_n_train_steps")
last_step_saved = Attribute[int](ModelCheckpoint, "_last_global_step_saved")

# Signals
note_sigterm = Method[None](Trainer, "_signal_connector._sigterm_notifier_fn")
broadcast_sigterm = Method[None](Trainer, "fit_loop.epoch_loop._broadcast_sigterm_tensor")

# Logging
loggers = Attribute[list[Logger]](Trainer, "_loggers")
end_logged_batch = Method[None](Trainer, "_logger_connector.on_batch_end")
log_step = Method[None](Trainer, "_logger_connector.update_train_step_metrics")
training_results = Attribute[Any](Trainer, "fit_loop.epoch_loop._results")
log_metrics = Method[None](Trainer, "_logger_connector.log_metrics")
metrics = Attribute[dict[str, dict[str, Tensor]]](Trainer, "_logger_connector.metrics")
metric_reductions = Attribute[dict[str, object]](Metric, "_reductions")

# Callbacks
callbacks = Attribute[list[Callback]](Trainer, "callbacks")  # public, but not declared
attach_model_callbacks = Method[None](Trainer, "_callback_connector._attach_model_callbacks")
average_model = Attribute[nn.Module | None](WeightAveraging, "_average_model")
averaging_sees_override = Method[bool](weight_averaging, "is_overridden")

# What our subclasses of strategies and launchers override or set, and so must spell themselves
INHERITED = {"_backward_sync_control", "_call_children_scripts", "_configure_launcher", "_launcher"}
