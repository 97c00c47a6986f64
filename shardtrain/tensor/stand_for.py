"""An edge in the autograd graph from some values to a tensor that does not hold them."""

from typing import Any, cast

import torch
from torch import Tensor


def stand_for(value: Tensor, target: Tensor) -> Tensor:
    """These values, with their gradient going to `target`."""
    return cast(Tensor, _StandFor.apply(target, [value]))


class _StandFor(torch.autograd.Function):
    """Forward: the value, which autograd does not see in its list. Backward: the identity."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
