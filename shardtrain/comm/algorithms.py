"""Which of torch.distributed's calls make up a collective.

Each method starts its calls and returns them, with a function that gives the result after they
have been waited for. `sizes` are the members' lengths, or None if those are equal.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.polled import Polled
from shardtrain.comm.world import Op, Sizes

Started = tuple[list[Any], Callable[[], Tensor]]
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
COMBINE: dict[Op, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class Native:
    """The backend's own collectives."""

    def all_gather(
        self, group: dist.ProcessGroup, local: Tensor, whole: Tensor, sizes: Sizes
    ) -> Started:
        """`local` may be this member's part of `whole` already."""
        if sizes is None:
            return [_torch.all_gather_single(whole, local, group, async_op=True)], lambda: whole
        parts = _parts(group, whole, sizes)
        parts[group.rank()].copy_(local)
        return [
            dist.broadcast(part, group=group, async_op=True, group_src=source)
            for source, part in enumerate(parts)
            if len(part)
        ], lambda: whole

    def reduce_scatter(self, group: dist.ProcessGroup, whole: Tensor, sizes: Sizes) -> Started:
        if sizes is None:
            own = whole.new_empty(len(whole) // group.size())
            return [
                _torch.reduce_scatter_single(own, whole, group=group, async_op=True)
            ], lambda: own
        parts = _parts(group, whole, sizes)
        return [
            dist.reduce(part, group=group, async_op=True, group_dst=owner)
            for owner, part in enumerate(parts)
            if len(part)
        ], parts[group.rank()].clone

    def all_reduce(self, group: dist.ProcessGroup, tensor: Tensor, op: Op) -> Started:
        return [dist.all_reduce(tensor, _OPS[op], group, async_op=True)], lambda: tensor


class NativeOnGloo(Native):
    """The calls that NCCL gets, so that CPU ranks can test them."""

    def reduce_scatter(self, group: dist.ProcessGroup, whole: Tensor, sizes: Sizes) -> Started:
        works, result = super().reduce_scatter(group, whole, sizes)
        if sizes is not None:
            return works, result
        is_cpu = whole.is_cpu

        def finish() -> Tensor:
            work = works.pop()  # freed on this thread, where torch's profiler sees it
            if not is_cpu:
                work.wait()
            return result()

        # Gloo cannot wait for this one in short turns. Its wait copies the result, which on a card
        # must be in the caller's stream, so there a barrier shows that all ranks have started it.
        return [Polled(works[0]) if is_cpu else dist.barrier(group, async_op=True)], finish


class Pairwise(Native):
    """Exchanges between two ranks at a time, which Gloo does faster than its own collectives."""

    def all_gather(
        self, group: dist.ProcessGroup, local: Tensor, whole: Tensor, sizes: Sizes
    ) -> Started:
        parts = _parts(group, whole, sizes)
        works = [
            _exchange(group, local, to, parts[source], source) for to, source in _partners(group)
        ]
        parts[group.rank()].copy_(local)
        return works, lambda: whole

    def reduce_scatter(self, group: dist.ProcessGroup, whole: Tensor, sizes: Sizes) -> Started:
        parts, works, received = _parts(group, whole, sizes), [], []
        own = parts[group.rank()]
        for to, source in _partners(group):
            received.append(torch.empty_like(own))
            works.append(_exchange(group, parts[to], to, received[-1], source))

        def total() -> Tensor:
            for part in (own, *received[1:]):
                received[0].add_(part)
            return received[0]

        return works, total

    def all_reduce(self, group: dist.ProcessGroup, tensor: Tensor, op: Op) -> Started:
        if group.size() > 2:  # members would add in different orders, and differ in the last bit
            return super().all_reduce(group, tensor, op)
        theirs, other = torch.empty_like(tensor), 1 - group.rank()
        work = _exchange(group, tensor.view(-1), other, theirs.view(-1), other)
        return [work], lambda: COMBINE[op](tensor, theirs, out=tensor)


def _parts(group: dist.ProcessGroup, whole: Tensor, sizes: Sizes) -> tuple[Tensor, ...]:
    return whole.split_with_sizes(list(sizes or [len(whole) // group.size()] * group.size()))


def _partners(group: dist.ProcessGroup) -> list[tuple[int, int]]:
    """For each round, whom this member sends to and receives from."""
    members, own = group.size(), group.rank()
    return [((own + shift) % members, (own - shift) % members) for shift in range(1, members)]


def _exchange(
    group: dist.ProcessGroup, sent: Tensor, to: int, received: Tensor, source: int
) -> Any:
    sent_sizes, received_sizes = [0] * group.size(), [0] * group.size()
    sent_sizes[to], received_sizes[source] = len(sent), len(received)
    return dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group, async_op=True)
