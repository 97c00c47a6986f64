"""Registers operations that each rank can do on its own shard."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.tensor.ledger import Ledger
from shardtrain.tensor.reading import is_inside_unit, whole_value
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.store import Store, local_part

_MARK = "_shardtrain_replicated"


def replicated(tensor: Tensor) -> Tensor:
    """An alias of a plain tensor that the caller promises is equal on all ranks.

    Elementwise operations between it and a sharded tensor then need no communication.
    """
    if isinstance(tensor, Sharded):
        return tensor
    alias = tensor.view_as(tensor)
    setattr(alias, _MARK, True)
    return alias


def register_shardwise(
    funcs: Iterable[Function],
    *,
    writes: bool = False,
    check: Callable[..., bool] | None = None,
    early_return: Callable[..., Any] | None = None,
    local_function: Function | None = None,
) -> None:
    """Run these functions shard by shard wherever that gives the unsharded result.

    With `writes`, they change their first argument. The three callables take the function's own
    arguments: `early_return` may give the result at once (else None), a false `check` leaves the
    call to the gather route, and `local_function` replaces the function on the local tensors.
    """

    @register(*funcs)
    def route(func: Function, args: Args, kwargs: Kwargs) -> Any:
        if early_return is not None and (result := early_return(*args, **kwargs)) is not None:
            return result
        if kwargs.get("out") is not None or (check is not None and not check(*args, **kwargs)):
            return NotImplemented
        operands = [*args, *kwargs.values()]
        store = shared_store(operands, writes)
        if store is None:
            return NotImplemented
        local = localize(operands, store)
        result = (local_function or func)(
            *local[: len(args)], **dict(zip(kwargs, local[len(args) :], strict=True))
        )
        if writes:
            finish_write(operands)
            return operands[0]
        return NotImplemented if result is NotImplemented else Sharded(store.like(result))


def shared_store(operands: list[Any], writes: bool) -> Store | None:
    """The store whose layout the operation can work in, if it may work on shards."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    sharded = [tensor for tensor in tensors if isinstance(tensor, Sharded)]
    if not sharded or (writes and sharded[0] is not operands[0]):
        return None
    store = sharded[0].store
    if not all(_broadcasts_to(tensor, store) for tensor in tensors):
        return None
    if writes:
        if records_gradient(sharded[:1]):
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation."
            )
        # Writing the gathered copy too spares gathering the unit again.
        in_use = all(is_inside_unit(tensor.store) for tensor in sharded)
        return None if in_use and not _torch.in_backward() else store
    if not stays_sharded(tensors):
        return None
    fitting = (
        store.matches(t.store) if isinstance(t, Sharded) else hasattr(t, _MARK) for t in tensors
    )
    return store if all(fitting) else None


def stays_sharded(tensors: list[Tensor]) -> bool:
    """False for what autograd records, and inside a unit, where reads give the gathered value."""
    return not records_gradient(tensors) and not any(
        isinstance(tensor, Sharded) and is_inside_unit(tensor.store) for tensor in tensors
    )


def records_gradient(tensors: list[Any]) -> bool:
    with _torch.without_subclass_handlers():
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def localize(operands: list[Any], store: Store) -> list[Any]:
    """Each tensor's elements that go with the local elements of `store`."""
    return [
        _local(operand, store) if isinstance(operand, Tensor) else operand for operand in operands
    ]


def finish_write(operands: list[Any]) -> None:
    target = operands[0]
    target.store.changed()
    for source in operands[1:]:
        if isinstance(source, Tensor) and not isinstance(source, Sharded):
            note_source(target.store, source)
    if records_gradient([operand for operand in operands if isinstance(operand, Tensor)]):
        target.lost_history = True


def note_source(store: Store, source: Tensor) -> None:
    """Scalars are taken on trust: checking the clipping factor would stall the GPU every step."""
    if source.ndim and not hasattr(source, _MARK):
        store.world.attached(Ledger).note(store.name, source)


def _local(tensor: Tensor, store: Store) -> Tensor:
    if isinstance(tensor, Sharded):
        if tensor.store.matches(store):
            return tensor.store.local
        tensor = whole_value(tensor)
    return local_part(tensor, store.layout, store.world) if tensor.ndim else tensor.detach()


def _broadcasts_to(tensor: Tensor, store: Store) -> bool:
    shape = tensor.store.layout.shape if isinstance(tensor, Sharded) else tensor.shape
    target = store.layout.shape
    return shape == target or (
        len(shape) <= len(target)
        and all(
            size in (1, wanted)
            for size, wanted in zip(reversed(shape), reversed(target), strict=False)
        )
    )
