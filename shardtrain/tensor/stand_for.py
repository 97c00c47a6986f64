"""Edges in the autograd graph from some values to a place that does not hold them."""

from typing import Any, cast

import torch
from torch import Tensor


def stand_for(value: Tensor, target: Tensor) -> Tensor:
    """These values, with their gradient going to `target`."""
    return cast(Tensor, _StandFor.apply(target, [value]))


def noting_gradient(
    value: Tensor, device: torch.device, gradients: dict[int, Tensor], key: int
) -> Tensor:
    """Gives the value a history that adds its gradient to `gradients[key]`. A leaf's graph would
    keep the value alive."""
    anchor = torch.empty(0, device=device, requires_grad=True)
    return cast(Tensor, _Noting.apply(anchor, [value], gradients, key))


class _StandFor(torch.autograd.Function):
    """Forward: the value, which autograd does not see in its list. Backward: the identity."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Noting(torch.autograd.Function):
    """Forward: the value. Backward: keeps its gradient."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, value: list[Tensor], gradients: dict[int, Tensor], key: int
    ) -> Tensor:
        ctx.gradients, ctx.key = gradients, key
        return value.pop()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        earlier = cast("Tensor | None", ctx.gradients.get(ctx.key))
        ctx.gradients[ctx.key] = gradient if earlier is None else earlier + gradient
        return None, None, None, None
