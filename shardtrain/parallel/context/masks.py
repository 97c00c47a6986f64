"""Attention masks that are made a few rows at a time, and transformers' way of asking for one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtrain import trees
from shardtrain.comm.world import World
from shardtrain.tensor import shapes
from shardtrain.tensor.activation import Activation, warn_at_users_line
from shardtrain.tensor.shard import Args, Function, Kwargs

_KEEPING = {Tensor.to, Tensor.contiguous, Tensor.__getitem__}


class _State(NamedTuple):
    """`rows` takes the first query and their number."""

    rows: Callable[[int, int], Tensor]
    world: World
    whole: list[Tensor]  # once it has been made, and so may have been written


class LazyMask(Activation):
    """Samples x 1 x queries x keys. Attention takes its rows in pieces."""

    state: _State
    PRECEDENCE = 2

    def rows(self, start: int, count: int) -> Tensor:
        made = self.state.whole
        return made[0].narrow(-2, start, count) if made else self.state.rows(start, count)

    def whole(self) -> Tensor:
        if not self.state.whole:
            self.state.whole.append(self.state.rows(0, self.shape[-2]))
        return self.state.whole[0]

    @classmethod
    def compute(cls, func: Function, args: Args, kwargs: Kwargs) -> Any:
        mask = next(trees.leaves((args, kwargs), LazyMask))
        if func in _KEEPING and args[0] is mask and _changes_nothing(func, args, kwargs):
            return mask
        if func is Tensor.clone and not mask.state.whole:
            return LazyMask.blank(
                mask.state._replace(whole=[]), mask.shape, mask.dtype, mask.device
            )
        warn_at_users_line(
            f"sharding.mesh.context: {shapes.name_of(func)} needs the whole attention mask, of"
            f" shape {list(mask.shape)}, on every rank.",
            mask.state.world,
        )
        args, kwargs = trees.mapped((args, kwargs), LazyMask, LazyMask.whole)
        return func(*args, **kwargs)


def _changes_nothing(func: Function, args: Args, kwargs: Kwargs) -> bool:
    mask = args[0]
    if func is Tensor.__getitem__:
        entries = shapes.spelt_out(args[1], mask.ndim)
        return len(entries) == mask.ndim and all(map(shapes.takes_all, entries, mask.shape))
    blank = torch.empty(0, dtype=mask.dtype, device=mask.device)
    return func(blank, *args[1:], **kwargs) is blank


@contextmanager
def lazy_masks(world: World) -> Iterator[None]:
    """For the masks of padding, packed documents and sliding windows."""
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None:
        yield
        return
    makers = masking.ALL_MASK_ATTENTION_FUNCTIONS
    make = makers["sdpa"]
    makers["sdpa"] = partial(_lazy, getattr(make, "args", [make])[0], world)
    try:
        yield
    finally:
        makers["sdpa"] = make


def _lazy(make: Function, world: World, *args: Any, **options: Any) -> Tensor | None:
    if args or options.get("q_length", 1) == 1 or options.get("use_vmap"):
        return make(*args, **options)
    # It may not outlive the step's writes to its padding.
    options = trees.mapped(options, Tensor, torch.clone)
    everything = {"mask_function": lambda sample, head, query, key: key >= 0}
    if (outline := make(**options | everything)) is None:
        return None

    def rows(start: int, count: int) -> Tensor:
        place = {"q_offset": options.get("q_offset", 0) + start, "q_length": count}
        always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return make(**options | place | always)

    return LazyMask.blank(_State(rows, world, []), outline.shape, outline.dtype, outline.device)
