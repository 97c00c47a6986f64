"""Everything private that we take from torch, and the differences between its versions."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

# Recording a construction.

no_dispatch_modes = _disable_current_modes
no_torch_function = torch._C.DisableTorchFunction
no_torch_function_override: Any = torch._C._disabled_torch_function_impl


def wrapper_tensor(cls: type, shape: Any, stride: Any, offset: int, dtype: torch.dtype) -> Any:
    """A tensor without memory, whose class answers for its device."""
    with torch.inference_mode(False):  # it may become a view of an ordinary tensor
        return Tensor._make_wrapper_subclass(
            cls,
            shape,
            stride,
            offset,
            dtype=dtype,
            device=torch.device("meta"),
            dispatch_device=True,
        )


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def takes_device(op: Any) -> bool:
    return any(arg.name == "device" and arg.kwarg_only for arg in op._schema.arguments)


def returns_its_argument(op: Any) -> bool:
    return any(out.alias_info and out.alias_info.is_write for out in op._schema.returns)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if op is torch.ops.aten.native_batch_norm.default and args[5]:
        return list(args[3:5])  # its schema keeps quiet about the running statistics
    return [
        args[index] if index < len(args) else kwargs.get(arg.name)
        for index, arg in enumerate(op._schema.arguments)
        if arg.alias_info and arg.alias_info.is_write
    ]


def pending_trunc_normal() -> dict[str, Any] | None:
    """The arguments of `nn.init.trunc_normal_`, if that is what called our caller."""
    frame = sys._getframe(2)
    if frame.f_code is not torch.nn.init._no_grad_trunc_normal_.__code__:
        return None
    return {name: frame.f_locals[name] for name in ("mean", "std", "a", "b", "generator")}
