"""Which chunk runs an operation, and which tensors only one chunk has."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline.forms import Form
from shardtrain.parallel.pipeline.placeholder import Placeholder
from shardtrain.parallel.pipeline.values import Value, Values
from shardtrain.tensor.sharded import Sharded


class Router:
    """Owns one forward's records of weights and buffers, which count as values of their chunks."""

    def __init__(self, values: Values, buffers: Mapping[int, tuple[str, int]], stage: int) -> None:
        """`buffers` has the name and chunk of each block's, by id."""
        self._values, self._buffers, self._stage = values, buffers, stage
        self._resident: dict[tuple[int, int], tuple[Tensor, Value]] = {}

    def chunk_for(self, given: Sequence[Tensor]) -> int | None:
        """None if all stages have all of them."""
        chunks, bound, holders = [], [], []  # a gradient binds a tensor to its chunk and later ones
        for tensor in given:
            if (value := self._values.of(tensor)) is not None:
                chunks.append(value.chunk)
                bound += [value.chunk] * (value.form.requires_grad and torch.is_grad_enabled())
            elif isinstance(tensor, Placeholder):
                tensor.refuse()
            elif isinstance(tensor, Sharded):
                holders.append(tensor.shard.layout.chunks)
            elif id(tensor) in self._buffers:
                chunks.append(self._buffers[id(tensor)][1])
        if not holders:
            return max(chunks, default=None)
        # Weights are dear to send, so go where they all are if the other tensors can.
        common = sorted(set.intersection(*map(set, holders)))
        ahead = [chunk for chunk in common if chunk >= max(chunks, default=0)]
        behind = [chunk for chunk in reversed(common) if chunk >= max(bound, default=0)]
        return next(iter([*ahead, *behind]), max([*chunks, *(own[0] for own in holders)]))

    def value_of(self, tensor: Tensor, chunk: int, user: str) -> Value | None:
        """None for what all stages have."""
        value = self._values.of(tensor)
        if value is None and isinstance(tensor, Placeholder):
            tensor.refuse()
        if value is None and (isinstance(tensor, Sharded) or id(tensor) in self._buffers):
            return self._resident_value(tensor, chunk)
        if torch.is_grad_enabled() and not (value and value.form.requires_grad):
            has_history = tensor.requires_grad if value is None else tensor.grad_fn is not None
            if has_history:
                raise ShardingError(
                    f"For {user}, the step uses a tensor of shape {list(tensor.shape)} whose"
                    f" gradient pipeline stage {self._stage} cannot trace: a block has stored it,"
                    " a custom autograd.Function outside the blocks has made it, or it is an input"
                    " that requires a gradient. Return it from its block, or take it with a forward"
                    " hook. In place of torch.utils.checkpoint, use"
                    " sharding.activation_checkpointing."
                )
        return value

    def _resident_value(self, tensor: Tensor, user: int) -> Value:
        if isinstance(tensor, Sharded):
            name, holders = tensor.shard.name, tensor.shard.layout.chunks
            chunk = max((holder for holder in holders if holder <= user), default=holders[0])
        else:
            name, chunk = self._buffers[id(tensor)]
        known = self._resident.get((id(tensor), chunk))
        if known is None or known[1].form.requires_grad != tensor.requires_grad:
            with torch.enable_grad():
                value = Value(chunk, name, Form.of(tensor), is_borrowed=True)
            self._resident[id(tensor), chunk] = tensor, value
        return self._resident[id(tensor), chunk][1]
