"""All that losses need of each row of logits, from one pass over chunks of rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.comm.world import World

Transform = Callable[[Tensor], Tensor]  # pointwise, as a soft cap
_CHUNKS = 16
_ROWS_WORTH_A_CHUNK = 128
_MOST_ELEMENTS = 2**27  # of a chunk's logits
LOGSUMEXP, SUM, PICKED = 0, 1, slice(2, None)  # columns of the result


class Request(NamedTuple):
    """`columns` has some for each of `rows`. Those that are not `own` are another rank's."""

    rows: Tensor
    columns: Tensor
    own: Tensor


def chunk_length(rows: int, width: int) -> int:
    """Even a small job has two, so that a dry run of it checks what a large one does."""
    fewest = min(_ROWS_WORTH_A_CHUNK, -(-rows // 2))
    return max(min(max(-(-rows // _CHUNKS), fewest), _MOST_ELEMENTS // width), 1)


def statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    request: Request,
    transform: Transform,
    world: World,
) -> Tensor:
    return cast(Tensor, _Statistics.apply(hidden, weight, bias, request, transform, world))


def largest(
    at: object,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    transform: Transform,
) -> tuple[Tensor, Tensor]:
    """Each row's, and its column."""
    pieces = rows.split(chunk_length(len(rows), len(weight)))
    found = [_widened(transform(_product(hidden[own], weight, bias))).max(-1) for own in pieces]
    return torch.cat([one.values for one in found]), torch.cat([one.indices for one in found])


def apart(*tensors: Tensor | None) -> list[Any]:
    """Aliases to differentiate by, so that one's gradient takes no way through another."""
    return [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]


class _Statistics(torch.autograd.Function):
    """Forward: keeps no logits. Backward: computes each chunk's again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        request: Request,
        transform: Transform,
        world: World,
    ) -> Tensor:
        result = world.each(_forward, hidden, weight, bias, *request, transform)
        ctx.save_for_backward(hidden, weight, bias, result[:, LOGSUMEXP].clone(), *request)
        ctx.transform, ctx.world = transform, world
        return cast(Tensor, result)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # for a higher order, autograd must see whole logits
            own = apart(*saved[:3])
            result = _of_rows(own[0], own[1], own[2], Request(*saved[4:]), ctx.transform)
            inputs = [tensor for tensor, needed in zip(own, wanted, strict=True) if needed]
            found = torch.autograd.grad(result, inputs, gradient, create_graph=True)
        else:
            found = ctx.world.each(_backward, gradient, wanted, ctx.transform, *saved)
        gradients = iter(found)
        return *(next(gradients) if needed else None for needed in wanted), None, None, None


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):  # they have been cast
        return F.linear(hidden, weight, bias)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _of_rows(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, request: Request, transform: Transform
) -> Tensor:
    logits = _widened(transform(_product(hidden[request.rows], weight, bias)))
    picked = logits.gather(-1, request.columns).masked_fill(~request.own, 0)
    return torch.cat([logits.logsumexp(-1, keepdim=True), logits.sum(-1, keepdim=True), picked], -1)


def _chunks(width: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    length = chunk_length(len(tensors[0]), width)
    return zip(*(tensor.split(length) for tensor in tensors), strict=True)


def _forward(
    at: object,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    columns: Tensor,
    own: Tensor,
    transform: Transform,
) -> Tensor:
    chunks = _chunks(len(weight), rows, columns, own)
    return torch.cat([_of_rows(hidden, weight, bias, Request(*c), transform) for c in chunks])


def _backward(
    at: object,
    gradient: Tensor,
    wanted: tuple[bool, ...],
    transform: Transform,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *by_row: Tensor,
) -> list[Tensor]:
    wide = torch.promote_types(weight.dtype, torch.float32)
    for_hidden = torch.zeros_like(hidden) if wanted[0] else None
    for_weight = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
    for_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None
    for upstream, logsumexp, rows, columns, own in _chunks(len(weight), gradient, *by_row):
        raw = _product(states := hidden[rows], weight, bias).requires_grad_()
        with torch.enable_grad():
            logits = _widened(transform(raw))
        for_logits = (logits - logsumexp[:, None]).exp_().mul_(upstream[:, LOGSUMEXP, None])
        for_logits.add_(upstream[:, SUM, None]).scatter_add_(-1, columns, upstream[:, PICKED] * own)
        for_raw = for_logits if logits is raw else torch.autograd.grad(logits, raw, for_logits)[0]
        del raw, logits, for_logits
        with torch.autocast(hidden.device.type, enabled=False):
            if for_hidden is not None:
                for_hidden.index_add_(0, rows, for_raw @ weight)
            if for_weight is not None and weight.dtype == wide:
                for_weight.addmm_(for_raw.t(), states)
            elif for_weight is not None:
                for_weight.add_(for_raw.t() @ states)
        if for_bias is not None:
            for_bias.add_(for_raw.sum(0, dtype=wide))
        del for_raw
    return [
        found.to(weight.dtype) for found in (for_hidden, for_weight, for_bias) if found is not None
    ]
