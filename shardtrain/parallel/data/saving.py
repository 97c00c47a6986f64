"""Keeps gathered weights out of the autograd graph: it saves where to find them again."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.parallel.data.group import ParamGroup
from shardtrain.parallel.data.reading import Read, slices_for
from shardtrain.parallel.data.scheduler import scheduler_of
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.sharded import Sharded

_Saved = Callable[[], Tensor]
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


def saving_by_reference(reads: Sequence[Read]) -> AbstractContextManager[Any]:
    """The context for a function of these reads. Activations are saved as they would have been."""
    if not torch.is_grad_enabled() or not _torch.saved_tensor_hooks_allowed():
        return nullcontext()
    # Autograd keeps the hooks with the graph, so they must let go of the reads.
    return _Hooks(list(reads), _torch.saved_tensor_hooks_in_force())


class _Hooks(torch.autograd.graph.saved_tensors_hooks):
    """In force during one function of weights."""

    def __init__(self, reads: list[Read], outer: tuple[Callable[..., Any], ...] | None) -> None:
        def pack(tensor: Tensor) -> _Saved:
            with _torch.without_subclass_handlers():
                is_dense = tensor.layout == torch.strided and not tensor.is_nested
                base = tensor._base if is_dense else None
                for read in reads:
                    if (tensor is read.value or base is read.value) and not read.joined:
                        return SavedWeight(read, tensor)
                if is_dense and type(tensor) is Tensor and not tensor.requires_grad:
                    for read in reads:  # compiled code saves its views detached
                        if not read.joined and _lies_in(tensor, read.value):
                            return SavedWeight(read, tensor)
                if outer is None:
                    return _SavedActivation(tensor)
            packed = outer[0](tensor)
            return lambda: cast(Tensor, outer[1](packed))

        self._reads = reads
        super().__init__(pack, _call)

    def __exit__(self, *args: object) -> None:
        super().__exit__(*args)
        self._reads.clear()


def _lies_in(tensor: Tensor, value: Tensor) -> bool:
    """A unit's weights share one storage, and none overlaps another."""
    if not _torch.shares_storage(tensor, value) or not tensor.numel():
        return False
    start = tensor.storage_offset() * tensor.itemsize - value.storage_offset() * value.itemsize
    return bool(0 <= start < value.nbytes)


@_torch.never_traced
def _call(saved: _Saved) -> Tensor:
    return saved()


class _SavedActivation:
    """Autograd stops checking for writes to saved tensors once there are hooks."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), tensor._version

    def __call__(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(f"{_MODIFIED}: a tensor of shape {list(self.tensor.shape)}.")
        return self.tensor


class SavedWeight:
    """Where backward finds a weight, or a view of one, again."""

    __slots__ = ("geometry", "group", "is_view", "number", "rounded_to", "shard", "steps")

    def __init__(self, read: Read, tensor: Tensor, *, is_view: bool = False) -> None:
        """With `is_view`, even the whole weight counts as a view of it."""
        self.is_view = is_view or tensor is not read.value
        self.group, self.number, self.rounded_to = read.group, read.number, read.rounded_to
        self.shard, self.steps = read.shard, read.shard.steps
        self.geometry = (
            None if tensor is read.value else read.shard.world.each(geometry_of, tensor, read.value)
        )

    def __call__(self) -> Tensor:
        shard, group, number = self.shard, self.group, self.number
        if shard.steps != self.steps:
            raise RuntimeError(f"{_MODIFIED}: an optimizer changed {shard.name} after its forward.")
        # As in torch, a view keeps the old values after `p.data = new`, and p itself does not.
        if self.is_view and group.tensors[number].shard is not shard:
            group, number = ParamGroup(shard.name, [Sharded(shard)], lone=True), 0
        scheduled = not group.lone and _torch.in_backward()
        if scheduled:
            scheduler_of(shard).enter_backward(group)
        value = slices_for(group, number, self.rounded_to)[number]
        if not scheduled:
            group.reshard()
        if self.rounded_to is not None:
            value = value.to(self.rounded_to)
        if self.geometry is None:
            return value.detach()
        return cast(Tensor, shard.world.each(view_like, value, self.geometry))


class _Geometry(NamedTuple):
    """All that makes a view of a weight what it is."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int  # in bytes, from the weight's own start
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool


def geometry_of(at: MeshCoord, view: Tensor, value: Tensor) -> _Geometry:
    offset = int(view.storage_offset() * view.itemsize - value.storage_offset() * value.itemsize)
    return _Geometry(view.shape, view.stride(), offset, view.dtype, view.is_conj(), view.is_neg())


def view_like(at: MeshCoord, value: Tensor, geometry: _Geometry) -> Tensor:
    shape, stride, offset, dtype, is_conj, is_neg = geometry
    start = (int(value.storage_offset()) * value.itemsize + offset) // dtype.itemsize
    if dtype == value.dtype:
        view = value.as_strided(shape, stride, start)
    else:
        view = value.new_empty(0, dtype=dtype).set_(value.untyped_storage(), start, shape, stride)
    view = view.conj() if is_conj else view
    return _torch.negative_view(view) if is_neg else view
