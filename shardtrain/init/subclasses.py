"""Subclasses of `nn.Parameter` over deferred tensors, such as bitsandbytes' weights."""

import copy
from functools import cache
from typing import Any

from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.init.tensor import DeferredTensor


def make_subclass(cls: type, data: Tensor, require_grad: bool = False, **options: Any) -> Any:
    """In place of torch's, which takes only a tensor that has memory."""
    if not (isinstance(data, DeferredTensor) and issubclass(cls, nn.Parameter)):
        return _torch.make_subclass(cls, data, require_grad, **options)
    kind = cls if issubclass(cls, DeferredTensor) else _deferred(cls)
    parameter = DeferredTensor.__new__(kind, data.place)
    parameter._is_param = True
    return parameter.requires_grad_(require_grad)


@cache
def _deferred(cls: type) -> Any:
    """Libraries know it by its name."""
    members = {
        "__module__": cls.__module__,
        "data": vars(DeferredTensor)["data"],  # even while a simulation replaces Parameter's
        "__deepcopy__": _deep_copy,
        "__torch_function__": _torch.no_torch_function_override,
    }
    return type(cls.__name__, (cls, DeferredTensor), members)


def _deep_copy(self: DeferredTensor, memo: dict[int, object]) -> Tensor:
    twin = memo[id(self)] = make_subclass(type(self), self.detach().clone(), self.requires_grad)
    own = {name: value for name, value in vars(self).items() if name not in self.ATTRIBUTES}
    vars(twin).update(copy.deepcopy(own, memo))
    return twin
