"""What expert ranks tell each other before tokens travel."""

import pickle
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shardtrain.comm.exchanges import Exchange
from shardtrain.comm.tags import Routing
from shardtrain.errors import ShardingError
from shardtrain.plan.layout import Span
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.plan import ExpertsPlan

T = TypeVar("T")
_MESSAGE_BYTES = 12288  # room for two generators like the CPU's, of 5,056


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
    choices = choices.masked_fill((choices < 0) | (choices > plan.count), plan.count + 1)
    counts = choices.new_zeros(plan.count + 2).scatter_add_(0, choices, torch.ones_like(choices))
    numbers = iter(
        torch.cat([counts[-1:], (yield from exchange_counts(plan, at, counts))]).tolist()
    )
    if next(numbers):
        raise ShardingError(
            f"{plan.name} got an id that is negative, or beyond its {plan.count} experts. To leave"
            " a choice out, give it the weight 0."
        )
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


def exchange_values(
    values: Sequence[T], device: torch.device, tag: str
) -> Generator[Exchange, Tensor, list[T]]:
    """One small value to each expert rank, and one from each."""
    data = b"".join(pickle.dumps(value).ljust(_MESSAGE_BYTES) for value in values)
    assert len(data) == len(values) * _MESSAGE_BYTES
    rows, ones = as_tensor(data).view(len(values), -1).to(device), [1] * len(values)
    rows = yield Exchange(rows, "expert", Routing(tag), ones, ones)
    return list(map(pickle.loads, as_bytes(rows.cpu().unbind())))


def as_bytes(tensors: Sequence[Tensor]) -> list[bytes]:
    return [tensor.numpy().tobytes() for tensor in tensors]


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
