"""What can be said of a sharded tensor without its values. None of this communicates."""

from typing import Any

import torch

from shardtrain import _torch
from shardtrain.tensor.ops.names import functions, getters, setters
from shardtrain.tensor.registry import Args, Function, Kwargs, register
from shardtrain.tensor.sharded import Sharded


@register(
    *getters(
        """shape dtype device layout ndim itemsize nbytes name names requires_grad is_leaf grad_fn
        grad_dtype retains_grad output_nr _base _version _cdata _backward_hooks
        _post_accumulate_grad_hooks is_meta is_cpu is_cuda is_mps is_xpu is_xla is_mtia is_ipu
        is_maia is_vulkan is_sparse is_sparse_csr is_quantized is_mkldnn is_nested"""
    ),
    *setters("requires_grad _backward_hooks _post_accumulate_grad_hooks"),
    *functions(
        """size dim ndimension numel nelement stride storage_offset element_size get_device
        is_contiguous is_floating_point is_complex is_signed is_conj is_neg is_inference is_pinned
        is_shared is_same_size has_names _is_view result_type requires_grad_ retain_grad __len__
        __dir__ dim_order"""
    ),
    _torch.has_compatible_shallow_copy_type,
)
def _from_the_wrapper(func: Function, args: Args, kwargs: Kwargs) -> object:
    with _torch.without_subclass_handlers():
        return func(*args, **kwargs)


def stand_in(tensor: Any) -> Any:
    """A plain tensor with the same shape, dtype and device, and one element of memory."""
    if not isinstance(tensor, Sharded):
        return tensor
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


@register(
    *functions(
        """new new_empty new_empty_strided new_full new_ones new_tensor new_zeros empty_like
        zeros_like ones_like full_like rand_like randn_like randint_like"""
    )
)
def _of_the_same_kind(func: Function, args: Args, kwargs: Kwargs) -> object:
    if not args:
        return func(**{key: stand_in(value) for key, value in kwargs.items()})
    if not isinstance(args[0], Sharded):
        return NotImplemented
    return func(stand_in(args[0]), *args[1:], **kwargs)


@register(*functions("to type_as view_as reshape_as expand_as"))
def _like_another(func: Function, args: Args, kwargs: Kwargs) -> object:
    if not any(isinstance(other, Sharded) for other in (*args[1:], *kwargs.values())):
        return NotImplemented
    return func(
        args[0], *map(stand_in, args[1:]), **{key: stand_in(value) for key, value in kwargs.items()}
    )
