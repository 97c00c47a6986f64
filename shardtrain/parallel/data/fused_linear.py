"""A linear layer whose backward adds its weight's gradient to the sum so far, in one product."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain import _torch

_WORTH_FUSING = 2**17  # elements of a weight; below, the Python costs more than the sum


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_worth_it = weight.ndim == 2 and weight.is_leaf and weight.numel() >= _WORTH_FUSING
    if not (is_worth_it and weight.requires_grad and torch.is_grad_enabled() and _is_usual(input)):
        return F.linear(input, weight, bias)
    if weight.is_complex() or (bias is not None and bias.shape != weight.shape[:1]):
        return F.linear(input, weight, bias)
    rows = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias)
    return cast(Tensor, rows).view(*input.shape[:-1], len(weight))


def _is_usual(input: Tensor) -> bool:
    is_dense = _torch.is_plain(input) and input.layout == torch.strided and not input.is_nested
    return is_dense and input.ndim > 0 and input.numel() > 0 and not _torch.is_transforming()


class _Linear(torch.autograd.Function):
    """Forward: `F.linear` of rows. Backward: spares the weight's gradient a tensor of its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.leaf = weight  # under saved-tensor hooks, what is saved comes back as another tensor
        return F.linear(rows, weight, bias)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), total = ctx.saved_tensors, ctx.leaf.grad
        for_rows = gradient.mm(weight) if ctx.needs_input_grad[0] else None
        for_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        if total is None or torch.is_grad_enabled() or not _torch.accumulates_everywhere():
            return for_rows, gradient.t().mm(rows), for_bias
        total.addmm_(gradient.t(), rows)
        return for_rows, None, for_bias
