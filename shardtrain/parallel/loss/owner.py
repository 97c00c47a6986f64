"""Makes the calls of one model's heads return lazy logits."""

from collections.abc import Iterable
from typing import cast
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor

import shardtrain.parallel.loss.rules  # noqa: F401  # registers them
from shardtrain import _torch
from shardtrain.parallel.loss.head import Head
from shardtrain.parallel.loss.logits import Family, LazyLogits, Recipe
from shardtrain.plan.layout import Replicated
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.sharded import Sharded

# Their gathered weight may be the very memory that an optimizer writes.
_borrowing: WeakSet[Head] = WeakSet()


@register(F.linear)
def _head(func: Function, args: Args, kwargs: Kwargs) -> object:
    given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
    hidden, weight = given["input"], given["weight"]
    if not (type(weight) is Sharded and weight.shard.plan and weight.shard.plan.is_head):
        return NotImplemented
    head = Head(hidden[...] if isinstance(hidden, Sharded) else hidden, weight, given.get("bias"))
    shape, recording = hidden.shape[:-1], torch.is_grad_enabled()
    whole = torch.set_grad_enabled(recording)(lambda: _whole(head, shape))
    if _torch.is_transforming() or _torch.saved_tensor_hooks_in_force() or len(head.hidden) < 2:
        return whole()  # a recompute would not know which of the logits' uses to repeat
    if head.world.mesh.size("shard") == 1 or isinstance(weight.shard.layout.placement, Replicated):
        _borrowing.add(head)
    rows = torch.arange(len(head.hidden), device=hidden.device).view(shape)
    return LazyLogits.of(
        Recipe(Family(head), rows, len(shape), head.hidden.dtype, recording, whole)
    )


def _whole(head: Head, shape: Iterable[int]) -> Tensor:
    return head.logits().view(*shape, head.width)


def keep_weights_of_unused_logits() -> None:
    """When a forward ends: logits that the step has kept may outlive the optimizer's step."""
    while _borrowing:
        head = _borrowing.pop()
        with torch.inference_mode(False), torch.enable_grad():
            hidden, weight, bias = head.hidden, cast(Tensor, head.weight), head.bias
            head.replace(hidden, weight.clone(), bias if bias is None else bias.clone())
