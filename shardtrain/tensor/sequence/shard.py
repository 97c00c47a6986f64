"""An activation whose positions are split between ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.errors import ShardingError
from shardtrain.tensor import shapes
from shardtrain.tensor.activation import Activation, plain, recording_if, refuse_write
from shardtrain.tensor.sequence import blocks
from shardtrain.tensor.sequence.collectives import collective, gradient_scale
from shardtrain.tensor.sequence.split import Split
from shardtrain.tensor.shapes import named
from shardtrain.tensor.shard import Args, Function, Kwargs

# Given the call's leading shard, returns the result, or NotImplemented for whole values.
Rule = Callable[["SequenceShard", Function, Args, Kwargs], Any]
_CONVOLUTIONS, _RECURRENT = named("conv1d conv2d conv3d"), named("lstm gru rnn_tanh rnn_relu")
_PRODUCTS = named("matmul __matmul__ bmm baddbmm")
_CHANGING_THE_TENSOR = {
    *named(
        "squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_ resize_ as_strided_ set_ detach_"
    ),
    cast(Any, Tensor.data).__set__,
}


@dataclass
class _Lent:
    """A whole copy of `local`, of which the step has a view."""

    whole: Tensor
    version: int
    local: Tensor
    split: Split

    def in_its_mode(self) -> AbstractContextManager[None]:
        """Whoever happens to notice a write must not decide whether autograd follows it."""
        return recording_if(self.whole.requires_grad)


class Aliases:
    """Owns what must follow a write to one local tensor's memory: the autograd nodes of the shards
    that are views of it, and whole copies that the step has views of."""

    def __init__(self) -> None:
        self.writes = 0
        self.lent: list[_Lent] = []
        self.members: WeakValueDictionary[int, SequenceShard] = WeakValueDictionary()
        self.is_detached = False  # whether some got their history through a node

    def take_writes_to_copies(self) -> None:
        written = [one for one in self.lent if _torch.version_of(one.whole) != one.version]
        if len(written) > 1:
            refuse_write("slices of its positions that come from different views of it")
        for one in written:
            self.check_writable(None)
            one.version = _torch.version_of(one.whole)
            with one.in_its_mode():
                one.local.copy_(one.split.take(one.whole))
                self.note_write(one)

    def check_writable(self, writer: "SequenceShard | None") -> None:
        others = [member for member in self.members.values() if member is not writer]
        if others and (self.is_detached or any(m.must_use_node for m in self.members.values())):
            refuse_write("a view of it, and a gradient hook or a custom autograd.Function")

    def note_write(self, source: _Lent | None = None) -> None:
        self.writes += 1
        for one in (one for one in self.lent if one is not source):
            with one.in_its_mode():
                one.whole.copy_(one.split.join(plain(one.local)))
            one.version = _torch.version_of(one.whole)
        for member in list(self.members.values()) if torch.is_grad_enabled() else ():
            if member.state.local.requires_grad:
                _torch.swap_contents(
                    member, SequenceShard.of(member.state.local, member.state.split)
                )
                member.with_own_node()


@dataclass(eq=False)
class _State:
    """`local` may be split along the tensor axis in turn."""

    local: Tensor
    split: Split
    aliases: Aliases | None = None  # until it has a view or is written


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
        if state.aliases is not None and state.aliases.lent:
            state.aliases.take_writes_to_copies()
        if not self.must_use_node:
            self.is_bypassed |= torch.is_grad_enabled()
            return state.local
        self.aliases.is_detached = True
        return cast(Tensor, _Unwrap.apply(self))

    @property
    def aliases(self) -> Aliases:
        aliases = self.state.aliases = self.state.aliases or Aliases()
        aliases.members[id(self)] = self
        return aliases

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
                shard.state.aliases = self.aliases
                self.aliases.members[id(shard)] = shard
            return shard

        return (
            wrapped(result) if isinstance(result, Tensor) else trees.mapped(result, Tensor, wrapped)
        )

    def before_write(self) -> None:
        self.aliases.check_writable(self)
        if self.aliases.lent and self.must_use_node:
            refuse_write("a slice of its positions, and a gradient hook or a custom Function")

    def after_write(self, local: Tensor) -> "SequenceShard":
        if torch.is_grad_enabled():
            self.state.local, self.is_watched, self.is_bypassed = local, False, False
            self.aliases.is_detached = False  # it has no views, or there would have been no write
        self.aliases.note_write()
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
            blocks.note_whole(func, lead.state.split, mixes=_mixes_positions(func, args, kwargs))
            return on_whole_values(func, args, kwargs, shards)
        return result


def on_whole_values(func: Function, args: Args, kwargs: Kwargs, shards: list[SequenceShard]) -> Any:
    """Writes reach the shards: at once, or at their next use if they come through a view."""
    if func in _CHANGING_THE_TENSOR and isinstance(args[0], SequenceShard):
        refuse_write(f"{shapes.name_of(func)}, which changes more than its values")
    wholes = {id(shard): (shard, _lent_copy(shard)) for shard in shards}
    lent = {key for key, (_, whole) in wholes.items() if whole is not None}
    copies = {key: shard.whole() if w is None else w for key, (shard, w) in wholes.items()}
    versions = {key: _torch.version_of(whole) for key, whole in copies.items()}
    args, kwargs = trees.mapped((args, kwargs), SequenceShard, lambda shard: copies[id(shard)])
    result = func(*args, **kwargs)
    for key, whole in copies.items():
        shard, is_written = wholes[key][0], _torch.version_of(whole) != versions[key]
        is_written |= args[0] is whole and shapes.writes_first(func, kwargs) if args else False
        if key in lent:
            shard.aliases.take_writes_to_copies()
        elif is_written:
            shard.before_write()
            shard.after_write(shard.local().copy_(shard.state.split.take(whole)))
        if result is whole:
            result = shard
        elif key not in lent and any(_is_alias(t, whole) for t in trees.leaves(result, Tensor)):
            state = shard.state
            shard.aliases.lent.append(_Lent(whole, versions[key], state.local, state.split))
    return result


def _lent_copy(shard: SequenceShard) -> Tensor | None:
    """So that slices of one shard are views of each other."""
    if (aliases := shard.state.aliases) is None or shard.must_use_node:
        return None
    local, records = shard.local(), shard.requires_grad and torch.is_grad_enabled()
    usable = (
        one for one in aliases.lent if one.local is local and one.whole.requires_grad >= records
    )
    return next((one.whole for one in usable), None)


def _mixes_positions(func: Function, args: Args, kwargs: Kwargs) -> bool:
    """In a way that would keep whole sequences, or scores of length squared, in every block."""
    shards = list(trees.leaves(args, SequenceShard))
    if func in _CONVOLUTIONS:
        return bool(shapes.argument(args, kwargs, 1, "weight").shape[2:].numel() > 1)
    if func is torch.einsum and isinstance(args[0], str) and "." not in args[0]:
        terms = args[0].replace(" ", "").partition("->")[0].split(",")
        pairs = zip(terms, trees.leaves(args, Tensor), strict=False)
        return (
            len({term[t.state.split.dim] for term, t in pairs if isinstance(t, SequenceShard)}) > 1
        )
    in_matrices = [shard for shard in shards if shard.state.split.dim >= shard.ndim - 2]
    return func in _RECURRENT or (func in _PRODUCTS and len(in_matrices) > 1)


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
