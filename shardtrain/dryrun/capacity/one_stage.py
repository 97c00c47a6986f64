"""Answers for the other stages of a pipeline, so that one can be measured alone."""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shardtrain.comm.world import Pending
from shardtrain.parallel.data.bucket import Bucket
from shardtrain.parallel.pipeline import forms, state
from shardtrain.parallel.pipeline.outlines import Outlines
from shardtrain.parallel.pipeline.owner import Pipeline
from shardtrain.parallel.pipeline.placeholder import Placeholder, become
from shardtrain.parallel.pipeline.tracing import Call, Trace
from shardtrain.parallel.pipeline.values import Values
from shardtrain.patching import patched
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Tree

_NUMBERING = re.compile("(^|_)(idx|index|id)$")


@contextmanager
def other_stages_answering() -> Iterator[None]:
    """Their blocks run here until their outputs are learnt, which is within the first step."""
    gather = Bucket.gather

    def gather_any(bucket: Bucket, rounded: bool) -> Pending[list[Tensor]]:
        shard, at = bucket.tensors[0].shard, bucket.world.coords[0]
        if at.pipeline in shard.layout.stages:
            return gather(bucket, rounded)
        return Pending.done([shard.local.new_empty(shard.layout.slice_shape(at))])

    with (
        patched(Bucket, "gather", gather_any),
        patched(Trace, "ask", _work_out),
        patched(Values, "exchange", _fill_in),
        patched(state, "used", _used_or_elsewhere),
    ):
        yield


def learn_alike_blocks_once(pipeline: Pipeline) -> None:
    """Of other stages' blocks, those that are built alike are taken to return the same shapes."""
    known: dict[object, dict[Hashable, Outlines]] = {}
    stage, stage_of = pipeline.world.coords[0].pipeline, pipeline.executor.schedule.stage_of
    for block in pipeline.blocks:
        if stage_of(block.chunk) != stage:
            block.outlines = known.setdefault(_build_of(block.module), {})


def _build_of(block: nn.Module) -> object:
    settings = [
        (name, key, value)
        for name, module in block.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str) and not _NUMBERING.search(key)
    ]
    return (
        repr(block),
        tuple(settings),
        tuple(p.shard.layout.shape for p in block.parameters() if isinstance(p, Sharded)),
    )


def _blank(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Placeholder):
        return tensor
    make = torch.empty if tensor.is_floating_point() else torch.zeros
    blank = make(tensor.shape, dtype=tensor.dtype)
    return blank.requires_grad_().clone() if tensor.requires_grad else blank


def _work_out(trace: Trace, call: Call, arguments: forms.Arguments, found: Tree) -> Tree:
    if found is not None:
        return found
    args, kwargs = arguments.with_tensors(blanks := list(map(_blank, arguments.tensors)))
    return forms.outline(call.run(*args, **kwargs), blanks, call.written)


def _fill_in(values: Values, live: dict[int, Tensor], lists: object) -> None:
    for tensor in live.values():
        if isinstance(tensor, Placeholder):
            with torch.no_grad():
                become(tensor, _blank(tensor), values.world)


def _used_or_elsewhere(parameters: Sequence[Sharded]) -> set[int]:
    return {
        number
        for number, p in enumerate(parameters)
        if p.sharded_grad is not None or (p.requires_grad and _is_elsewhere(p))
    }


def _is_elsewhere(parameter: Sharded) -> bool:
    return parameter.shard.world.coords[0].pipeline not in parameter.shard.layout.stages
