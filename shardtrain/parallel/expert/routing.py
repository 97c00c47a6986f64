"""How many tokens go from each rank to each expert."""

from collections.abc import Generator
from typing import NamedTuple

import torch
from torch import Tensor

from shardtrain.comm.exchanges import Exchange
from shardtrain.comm.tags import Routing
from shardtrain.plan.layout import Span
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.plan import ExpertsPlan


class Traffic(NamedTuple):
    """Of one rank, in choices: a token that chooses two experts travels twice."""

    sent: list[int]  # to each expert rank
    received: list[list[int]]  # from each expert rank, for each of this rank's experts


def reachable(plan: ExpertsPlan, at: MeshCoord) -> list[Span]:
    """The experts of each expert rank. Tensor peers send to the others."""
    cut = plan.cut
    return [cut.spans[cut.slice_of(at._replace(shard=n))][0] for n in range(cut.expert_ranks)]


def count_traffic(
    plan: ExpertsPlan, at: MeshCoord, ids: Tensor
) -> Generator[Exchange, Tensor, Traffic]:
    """The one place where the host waits for the device."""
    spans, (_, own), choices = reachable(plan, at), plan.span_of(at), ids.flatten()
    # transformers marks a choice that is no expert with their number.
    counts = choices.new_zeros(plan.count + 1).scatter_add_(0, choices, torch.ones_like(choices))
    numbers = iter((yield from exchange_counts(plan, at, counts)).tolist())
    return Traffic(
        [sum(next(numbers) for _ in range(length)) for _, length in spans],
        [[next(numbers) for _ in range(own)] for _ in spans],
    )


def exchange_counts(
    plan: ExpertsPlan, at: MeshCoord, counts: Tensor
) -> Generator[Exchange, Tensor, Tensor]:
    """The counts that this rank has sent, and then those that it has received."""
    spans, (_, own) = reachable(plan, at), plan.span_of(at)
    sent = torch.cat([counts.narrow(0, *span) for span in spans])
    tag = Routing(f"counting the tokens for {plan.name}")
    received = yield Exchange(sent, "expert", tag, [n for _, n in spans], [own] * len(spans))
    return torch.cat([sent, received])
