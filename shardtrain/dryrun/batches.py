"""The tensors in a batch, whatever holds them."""

from collections.abc import Callable

from torch import Tensor

from shardtrain.trees import Tree, leaves, mapped, records, snapshot


def _holds_tensors(value: object) -> bool:
    """The user's own batch classes too."""
    attributes = getattr(value, "__dict__", {}).values()
    return records(value) or any(isinstance(item, Tensor) for item in attributes)


def tensors_in(batch: Tree) -> list[Tensor]:
    return list(leaves(batch, Tensor, _holds_tensors))


def with_tensors(batch: Tree, change: Callable[[Tensor], object]) -> Tree:
    """In new lists and dicts, even those without a tensor: a step may pop from them."""
    return mapped(snapshot(batch, lambda _: False, {}), Tensor, change, _holds_tensors)


def identical(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.allclose(other.to(one.dtype), 0, 0, equal_nan=True)


def all_equal(batches: list[Tree]) -> bool:
    first, *others = map(tensors_in, batches)
    return all(len(own) == len(first) and all(map(identical, own, first)) for own in others)
