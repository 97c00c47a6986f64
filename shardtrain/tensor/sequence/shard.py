"""An activation whose positions are split between ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.errors import ShardingError
from shardtrain.tensor import shapes
from shardtrain.tensor.activation import Activation, plain
from shardtrain.tensor.sequence import blocks
from shardtrain.tensor.sequence.collectives import collective, gradient_scale
from shardtrain.tensor.sequence.split import Split
from shardtrain.tensor.shard import Args, Function, Kwargs

# Given the call's leading shard, returns the result, or NotImplemented for whole values.
Rule = Callable[["SequenceShard", Function, Args, Kwargs], Any]


@dataclass
class _Lent:
    """A whole copy, of which the step has a view."""

    whole: Tensor
    version: int
    state: "_State"


@dataclass(eq=False)
class _State:
    """`local` may be split along the tensor axis in turn."""

    local: Tensor
    split: Split
    lent: list[_Lent] = field(default_factory=list)  # shared with its aliases


class SequenceShard(Activation):
    """Has the whole shape, and this rank's positions. Rules compute on those alone, where an
    operation treats each position by itself."""

    state: _State
    PRECEDENCE = 1
    rules: ClassVar[dict[Function, Rule]] = {}
    pointwise: ClassVar[Rule]

    @staticmethod
    def of(local: Tensor, split: Split) -> "SequenceShard":
        if torch.is_grad_enabled() and local.requires_grad:
            return cast(SequenceShard, _Wrap.apply(local, split)).with_own_node()
        return _blank(local, split)

    def local(self) -> Tensor:
        """This rank's positions, with their history."""
        state = self.state
        for lent in state.lent:
            if (version := _torch.version_of(lent.whole)) != lent.version:
                lent.version = version
                lent.state.local.copy_(lent.state.split.take(lent.whole))
        if not self.must_use_node:
            self.is_bypassed |= torch.is_grad_enabled()
            return state.local
        return cast(Tensor, _Unwrap.apply(self))

    def whole(self) -> Tensor:
        return self.state.split.join(plain(self.local()))

    def tied(self, tie: Callable[[Tensor], Tensor]) -> Tensor:
        local = self.local()
        local = local.tied(tie) if isinstance(local, Activation) else tie(local)
        return SequenceShard.of(local, self.state.split)

    def source(self) -> Tensor:
        local = self.state.local
        if self.must_use_node:
            return super().source()
        return local.source() if isinstance(local, Activation) else local

    def derived(self, result: Any, split: Split) -> Any:
        """A rule's result, from this tensor's local one."""

        def wrapped(local: Tensor) -> Tensor:
            if local is self.state.local and split == self.state.split:
                return self
            shard = SequenceShard.of(local, split)
            if _is_alias(local, self.state.local):
                shard.state.lent = self.state.lent
            return shard

        return (
            wrapped(result) if isinstance(result, Tensor) else trees.mapped(result, Tensor, wrapped)
        )

    def before_write(self) -> None:
        if self.state.lent:
            raise ShardingError(
                "The step writes in place to an activation of which it has sliced some positions,"
                " and the slice would miss that. Compute it out of place."
            )

    def after_write(self, local: Tensor) -> "SequenceShard":
        """Its own node must follow."""
        self.state.local, self.is_watched, self.is_bypassed = local, False, False
        if torch.is_grad_enabled() and local.requires_grad:
            _torch.swap_contents(self, SequenceShard.of(local, self.state.split))
            self.with_own_node()
        return self

    @classmethod
    def compute(cls, func: Function, args: Args, kwargs: Kwargs) -> Any:
        shards = list(trees.leaves((args, kwargs) if kwargs else args, SequenceShard))
        if not shards:
            raise ShardingError(
                f"{shapes.name_of(func)} got an activation that is split between ranks, in a"
                " container other than a list, tuple or dict. Pass it in one of those."
            )
        # Context peers' parts hold those of tensor peers.
        lead = next((s for s in shards if s.state.split.axis == "context"), shards[0])
        rule = cls.rules.get(func) or (cls.pointwise if shapes.is_pointwise(func, args) else None)
        result = (
            NotImplemented if rule is None or "out" in kwargs else rule(lead, func, args, kwargs)
        )
        if result is NotImplemented:
            blocks.note_whole(func, lead.state.split)
            return on_whole_values(func, args, kwargs, shards)
        return result


def on_whole_values(func: Function, args: Args, kwargs: Kwargs, shards: list[SequenceShard]) -> Any:
    """Writes reach the shards: at once, or at their next use if they come through a view."""
    wholes = {id(shard): (shard, shard.whole()) for shard in shards}
    versions = {key: _torch.version_of(whole) for key, (_, whole) in wholes.items()}
    args, kwargs = trees.mapped((args, kwargs), SequenceShard, lambda shard: wholes[id(shard)][1])
    result = func(*args, **kwargs)
    for key, (shard, whole) in wholes.items():
        is_written = _torch.version_of(whole) != versions[key]
        if is_written or (result is whole and shapes.writes_first(func, kwargs)):
            shard.before_write()
            shard.after_write(shard.local().copy_(shard.state.split.take(whole)))
        if result is whole:
            result = shard
        elif any(_is_alias(tensor, whole) for tensor in trees.leaves(result, Tensor)):
            shard.state.lent.append(
                _Lent(whole, _torch.version_of(whole), _State(shard.state.local, shard.state.split))
            )
    return result


def _is_alias(one: Tensor, other: Tensor) -> bool:
    while isinstance(one, SequenceShard) and isinstance(other, SequenceShard):
        one, other = one.state.local, other.state.local
    with _torch.without_function_handlers():
        return one.layout == torch.strided and bool(_torch.shares_storage(one, other))


def _blank(local: Tensor, split: Split) -> SequenceShard:
    shape = split.whole_shape(local.shape)
    return SequenceShard.blank(_State(local, split), shape, local.dtype, local.device)


class _Wrap(torch.autograd.Function):
    """Forward: a shard of these positions. Backward: their part of a whole gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, split: Split) -> Tensor:
        ctx.split = split
        return _blank(local, split)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        world, axis = ctx.split.world, ctx.split.axis
        parts = ctx.split.stacked(plain(gradient), with_zeros=True)
        return collective("take", parts, world, axis, gradient_scale(world, axis)), None


class _Unwrap(torch.autograd.Function):
    """Forward: a shard's positions. Backward: the whole gradient."""

    @staticmethod
    def forward(ctx: Any, shard: SequenceShard) -> Tensor:
        ctx.split = shard.state.split
        return shard.state.local.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        split: Split = ctx.split
        factor = 1 / gradient_scale(split.world, split.axis)
        parts = collective("join", plain(gradient), split.world, split.axis, factor)
        return split.unstacked(parts)
