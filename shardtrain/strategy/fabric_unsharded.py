"""Modules that a loop builds or moves through Fabric, and then may never shard.

Fabric asks the same of a strategy for those as for a model that is about to be sharded, and that
may not fit. So weights are made and moved only when a module is called unsharded.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules import module as hooks

from shardtrain import _torch
from shardtrain.engine.placing import fill_quantised
from shardtrain.init import deferred_init
from shardtrain.init.tensor import DeferredTensor, materialize
from shardtrain.tensor.sharded import Sharded


@contextmanager
def building(device: torch.device) -> Iterator[None]:
    built: WeakSet[nn.Module] = WeakSet()

    def note(module: nn.Module, name: str, value: object) -> None:
        built.add(module)

    with (
        hooks.register_module_parameter_registration_hook(note),
        hooks.register_module_module_registration_hook(note),
        deferred_init(),
    ):
        yield
    _place_when_called(built, device)


def move(module: nn.Module, device: torch.device) -> None:
    if any(True for _ in module.parameters()):
        _place_when_called(module.modules(), device)
    else:  # such as a metric, which is updated without a forward
        place(module, device)


@torch.inference_mode(False)
def place(module: nn.Module, device: torch.device) -> None:
    cancel(module)
    fill_quantised(module)
    for parameter in module.parameters():
        if isinstance(parameter, DeferredTensor):  # in place, as it may be tied
            value = materialize(parameter, device)
            _torch.swap_contents(parameter, nn.Parameter(value, parameter.requires_grad))
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]
            for stale in DeferredTensor.ATTRIBUTES:
                vars(parameter).pop(stale, None)
    module.to(device)


def cancel(module: nn.Module) -> None:
    for inner in module.modules():
        for key, hook in list(inner._forward_pre_hooks.items()):
            if isinstance(hook, _Place):
                del inner._forward_pre_hooks[key]


def _place_when_called(modules: Iterable[nn.Module], device: torch.device) -> None:
    for module in modules:
        if not any(isinstance(parameter, Sharded) for parameter in module.parameters()):
            module.register_forward_pre_hook(_Place(device), prepend=True)


class _Place:
    """A forward pre-hook that runs once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: object) -> None:
        place(module, self._device)
