"""Hooks on a parameter's AccumulateGrad node, and `register_multi_grad_hook`, which uses that."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.tensor.shard import Owner
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.stand_for import stand_for

Hook = Callable[..., Any]


def unless_none(hook: Hook) -> Hook:
    """A unit's backward reaches all of its parameters, but hooks hear only of real gradients.

    A multi-grad hook has counted on hearing of each, and takes None for one that is unused.
    """
    if _torch.nodes_of_multi_grad_hook(hook) is not None:
        return hook
    return lambda gradient: None if gradient is None else hook(gradient)


def watch(parameter: Sharded, node: Any) -> None:
    """Someone holds the node, so gradients must take the way through it."""
    parameter.has_hooks = parameter.node_is_watched = True
    if "shardtrain" not in node.metadata:
        node.metadata["shardtrain"] = True
        hooks = weakref.ref(_torch.hooks_of(node.register_hook))
        node.register_prehook(partial(_postpone, hooks, parameter.shard.owner))


class _Postponed:
    """Such hooks read `.grad`, which is complete only at the end of backward."""

    def __init__(self, hook: Hook, owner: Owner) -> None:
        self.hook, self._owner = hook, owner

    def __call__(self, inputs: Any, outputs: Any) -> None:
        if outputs[0] is not None:
            self._owner.when_gradients_complete(partial(self.hook, inputs, outputs))


def _postpone(hooks: Any, owner: Owner, gradients: Any) -> None:
    for key, hook in list(hooks().items()):
        if not isinstance(hook, _Postponed):
            hooks()[key] = _Postponed(hook, owner)


@torch.inference_mode(False)
@torch.enable_grad()
def _node_of(parameter: Tensor) -> Any:
    use: Any = stand_for(torch.empty(0), parameter)
    return use.grad_fn.next_functions[0][0]


def held_node(parameter: Tensor) -> Any:
    """Its node, if someone may have put hooks on that."""
    if isinstance(parameter, Sharded):
        may_have_hooks = parameter.node_is_watched
    else:  # a node holds a reference to its tensor
        may_have_hooks = type(parameter) is nn.Parameter and _torch.has_other_holders(parameter)
    return _node_of(parameter) if may_have_hooks and parameter.requires_grad else None


def carry_over(old: Any, parameter: Sharded) -> Any:
    """Give a new parameter the hooks of its predecessor's node. Returns the node to keep alive."""
    with _torch.without_subclass_handlers():
        tensor_hooks = list((parameter._backward_hooks or {}).values())
    counted = [nodes for hook in tensor_hooks if (nodes := _torch.nodes_of_multi_grad_hook(hook))]
    before, after = _torch.hooks_of(old.register_prehook), _torch.hooks_of(old.register_hook)
    if not (counted or before or after):
        return None
    watch(parameter, node := _node_of(parameter))
    for nodes in counted:
        nodes[:] = [node if other is old else other for other in nodes]
    for hooks, register in ((before, node.register_prehook), (after, node.register_hook)):
        for key, hook in hooks.items():
            if getattr(hook, "func", None) is not _postpone:
                register(partial(_while_registered, hooks, key))
    return node


def _while_registered(hooks: dict[int, Any], key: int, *args: Any) -> Any:
    """So that the user's handle still removes it."""
    hook = hooks.get(key)
    return None if hook is None else getattr(hook, "hook", hook)(*args)


def is_hooked(parameter: Sharded) -> bool:
    """Whether something waits for this rank's own gradient of it."""
    if not parameter.has_hooks:
        return False
    with _torch.without_subclass_handlers():
        return bool(parameter.node_is_watched or parameter._backward_hooks)
