"""`.grad`, and assignment to `.data` and `.grad`."""

import weakref

from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.tags import LoneRead
from shardtrain.errors import ShardingError
from shardtrain.plan.layout import Layout, Replicated
from shardtrain.tensor.ops.names import functions, getters, setters
from shardtrain.tensor.ops.shardwise import note_source
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.shard import LocalShard, local_part
from shardtrain.tensor.sharded import Sharded, whole_value


@register(*getters("grad _grad"))
def _get_grad(func: Function, args: Args, kwargs: Kwargs) -> object:
    tensor: Sharded = args[0]
    tensor.shard.owner.complete_gradients()
    if tensor.is_parameter or tensor.sharded_grad is not None:
        return tensor.sharded_grad
    # As under DDP, only parameters' gradients are averaged.
    with _torch.without_subclass_handlers():
        return tensor.grad


@register(*setters("grad _grad"), Tensor.grad.__delete__)  # type: ignore[union-attr]
def _set_grad(func: Function, args: Args, kwargs: Kwargs) -> None:
    tensor, gradient = args[0], args[1] if len(args) > 1 else None
    if not isinstance(tensor, Sharded):
        tensor.grad = whole_value(args[1]).clone()
        return
    tensor.shard.owner.complete_gradients()
    if gradient is not None:
        if gradient.dtype != tensor.dtype:
            raise RuntimeError(
                f"Cannot assign a gradient of {gradient.dtype} to {tensor.shard.name},"
                f" which is {tensor.dtype}."
            )
        shard = _in_layout(gradient, tensor.shard)
        if shard.slot is None:
            shard.rest_like(tensor.shard)
        gradient = gradient if getattr(gradient, "shard", None) is shard else Sharded(shard)
    tensor.sharded_grad = gradient
    if not tensor.is_parameter:
        with _torch.without_subclass_handlers():
            tensor.grad = None


@register(*setters("data"))
def _set_data(func: Function, args: Args, kwargs: Kwargs) -> None:
    """As in torch, earlier aliases keep the old values, so swapping weights in and out works."""
    tensor, value = args
    if not isinstance(tensor, Sharded):
        tensor.data = whole_value(value).clone()
        return
    if value.shape != tensor.shape:
        _resize(tensor, value)
        return
    old, new = tensor.shard, _in_layout(value, tensor.shard)
    if not isinstance(value, Sharded):
        new.source = weakref.ref(value if value._base is None else value._base)
    if new is old:
        return
    if new.slot is not None:  # one shard cannot lie in two units' buffers
        new = new.like(new.local.clone())
    new.take_role_of(old)
    new.rest_like(old)
    if (new.local.dtype, new.device) != (old.local.dtype, old.device):
        with _torch.without_subclass_handlers():
            tensor.data = Sharded(new)
    tensor.shard, slot, old.slot = new, old.slot, None
    if slot is not None:
        if slot.holds(tensor):
            slot.replaced(None if isinstance(value, Sharded) else value)
        else:  # only an alias of the parameter was assigned to
            old.slot = slot


@register(Tensor.set_)
def _set(func: Function, args: Args, kwargs: Kwargs) -> object:
    if len(args) != 2 or not isinstance(args[1], Tensor):
        return _refuse_reshaping(func, args, kwargs)
    _set_data(func, args, kwargs)
    return args[0]


def _resize(tensor: Sharded, value: Tensor) -> None:
    """It is whole on every rank, with rank 0's values, until a Trainer plans the model anew."""
    old, world = tensor.shard, tensor.shard.world
    if old.is_inside_unit:
        raise ShardingError(
            f"The shape of {old.name} cannot change while it is gathered. Assign to its .data"
            " outside any forward, step or gathered(), such as between two fits."
        )
    whole = whole_value(value) if isinstance(value, Sharded) else value.detach()
    layout = Layout(shape=tuple(whole.shape), placement=Replicated())
    local = local_part(whole.to(world.device), layout, world)
    local = world.broadcast(local, "world", LoneRead(f"resizing {old.name}")).wait()
    new = LocalShard(local, layout, old.owner, old.parameter_name)
    new.rest_like(old)
    if old.slot is not None and old.slot.holds(tensor):
        old.slot.remove()
    with _torch.without_subclass_handlers():
        tensor.data = Sharded(new)
    tensor.shard, tensor.sharded_grad = new, None


def _in_layout(value: Tensor, like: LocalShard) -> LocalShard:
    if value.shape != like.layout.shape:
        raise ShardingError(
            f"Cannot assign a tensor of shape {list(value.shape)} to {like.name}, of shape"
            f" {list(like.layout.shape)}. Give it that shape."
        )
    if isinstance(value, Sharded):
        if value.shard.matches(like):
            return value.shard
        value = whole_value(value)
    else:
        note_source(like, value)
    return like.holding(local_part(value, like.layout, like.world))


@register(
    *functions(
        """resize_ resize_as_ t_ transpose_ squeeze_ unsqueeze_ swapaxes_ swapdims_ as_strided_
        share_memory_"""
    )
)
def _refuse_reshaping(func: Function, args: Args, kwargs: Kwargs) -> object:
    if not isinstance(args[0], Sharded):
        return NotImplemented
    raise ShardingError(
        f"{func.__name__} would change the shape or memory of {args[0].shard.name}, which is"
        " sharded. Assign a new tensor to its .data instead."
    )


@register(_torch.flatten_rnn_weights)
def _leave_unflattened(func: Function, args: Args, kwargs: Kwargs) -> None:
    """`flatten_parameters` on CUDA would move shards into cuDNN's buffer. It works without."""
