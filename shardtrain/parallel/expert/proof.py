"""A rule only claims that stacked experts can be taken apart. Made-up tokens test that."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

Call = Callable[[Tensor, Tensor, Tensor], Tensor]  # of tokens, ids and weights
_TOKENS = 32  # that choose alike, which is more than an expert's capacity would let through
_WEIGHTS = 0.25, 1.5


def pattern(like: Tensor, *shape: int) -> Tensor:
    numbers = torch.arange(1, torch.Size(shape).numel() + 1, device=like.device)
    return numbers.sin().view(shape).to(like.dtype)


def disproof(own: Call, whole: Call, like: Tensor, count: int) -> str | None:
    """`own` has a rank's experts, and `whole` has `count` copies of the first of them."""
    tokens = pattern(like, _TOKENS, like.shape[1])
    weights = like.new_tensor(_WEIGHTS).expand(_TOKENS, 2)
    first = torch.zeros(_TOKENS, 1, dtype=torch.long, device=like.device)
    alone = own(tokens[-1:], first[:1], like.new_ones(1, 1))
    if _differ(own(tokens, first, weights[:, :1])[-1:], _WEIGHTS[0] * alone):
        return "gives another result for tokens and choices taken one at a time"
    with suppress(RuntimeError):  # the copies share their memory, which not every operation takes
        ids = torch.cat([first, first + count - 1], 1)
        if count > 1 and _differ(whole(tokens, ids, weights)[-1:], sum(_WEIGHTS) * alone):
            return (
                "gives another result with only some of its experts, or one choice a token, as with"
                " a capacity, normalised weights or arithmetic on an expert's number"
            )
    return None


def _differ(found: Tensor, expected: Tensor) -> bool:
    is_rounded = found.element_size() < 4 or torch.is_autocast_enabled(found.device.type)
    tolerance = 0.05 if is_rounded else 0.005  # of bfloat16, and of TF32
    return bool((found - expected).float().norm() > tolerance * expected.float().norm())
