"""Autograd's own entry points, when they are given sharded tensors."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from shardtrain import _torch
from shardtrain.tensor import node_hooks
from shardtrain.tensor.ops.names import setters
from shardtrain.tensor.ops.properties import stand_in
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.sharded import Sharded, whole_value
from shardtrain.tensor.stand_for import stand_for


def _edge(tensor: Any) -> Any:
    """Edges keep the call from coming back here, and handlers stay on for the backward itself."""
    if not isinstance(tensor, Sharded):
        return tensor
    if not tensor.requires_grad:
        raise RuntimeError(f"Cannot differentiate by {tensor.shard.name}: it does not require grad")
    tensor.has_hooks = True  # its own gradient is looked at, so none may go around it
    with torch.enable_grad():
        use: Any = stand_for(stand_in(tensor), tensor)  # its node is valid only while it lives
    return GradientEdge(use.grad_fn.next_functions[0][0], 0)


@register(torch.autograd.grad)
def _grad(func: Function, args: Args, kwargs: Kwargs) -> object:
    outputs, inputs = args
    if not any(isinstance(tensor, Sharded) for tensor in inputs):
        return NotImplemented
    gradients = func(
        outputs, [_edge(tensor) for tensor in inputs], **{**kwargs, "materialize_grads": False}
    )
    if not kwargs.get("materialize_grads"):
        return gradients
    return tuple(
        torch.zeros_like(stand_in(tensor), requires_grad=kwargs["create_graph"])
        if gradient is None
        else gradient
        for tensor, gradient in zip(inputs, gradients, strict=True)
    )


@register(torch.autograd.backward, Tensor.backward)
def _backward(func: Function, args: Args, kwargs: Kwargs) -> object:
    inputs = kwargs.get("inputs")
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs or ()
    if not any(isinstance(tensor, Sharded) for tensor in inputs):
        return NotImplemented
    return func(*args, **{**kwargs, "inputs": [_edge(tensor) for tensor in inputs]})


@register(Tensor.view_as, Tensor.expand_as)
def _own_view(func: Function, args: Args, kwargs: Kwargs) -> object:
    """`p.view_as(p).grad_fn.next_functions` is how torch and others find p's AccumulateGrad."""
    tensor = args[0]
    if len(args) != 2 or args[1] is not tensor or tensor.shard.is_inside_unit:
        return NotImplemented
    if not (torch.is_grad_enabled() and tensor.requires_grad):
        return NotImplemented
    view: Any = stand_for(whole_value(tensor), tensor)
    node_hooks.watch(tensor, view.grad_fn.next_functions[0][0])
    return view


def _before_new_role(tensor: Sharded) -> None:
    if tensor.is_parameter and tensor.shard.plan is not None:
        tensor.shard.owner.before_new_role(tensor.shard.name)


@register(Tensor.requires_grad_, *setters("requires_grad"))
def _set_trainable(func: Function, args: Args, kwargs: Kwargs) -> object:
    with _torch.without_subclass_handlers():
        changes = args[0].requires_grad != (
            args[1] if args[1:] else kwargs.get("requires_grad", True)
        )
    if changes:
        _before_new_role(args[0])
    return NotImplemented


@register(Tensor.register_hook)
def _register_hook(func: Function, args: Args, kwargs: Kwargs) -> object:
    tensor, hook = args
    _before_new_role(tensor)
    tensor.has_hooks = True
    with _torch.without_subclass_handlers():
        return func(tensor, node_hooks.unless_none(hook))


@register(Tensor.register_post_accumulate_grad_hook)
def _register_hook_after_reduce(func: Function, args: Args, kwargs: Kwargs) -> object:
    tensor, hook = args
    if not tensor.is_parameter:
        with _torch.without_subclass_handlers():
            return func(tensor, hook)
    _before_new_role(tensor)
    if tensor.hooks_after_reduce is None:
        tensor.hooks_after_reduce = OrderedDict()
    handle = RemovableHandle(tensor.hooks_after_reduce)
    tensor.hooks_after_reduce[handle.id] = hook
    return handle
