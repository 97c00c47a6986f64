"""Kinds of event, each with the cure for ranks that part ways at one.

A collective's tag may be any text. These classes mark the texts that have a cure.
"""

from collections.abc import Iterable
from typing import NamedTuple


class EndOfData(str):
    """A rank comes to the end of its training data."""

    cure = (
        "Their training data ended at different times, and every step needs every rank. Give all"
        " ranks equally many batches, or set limit_train_batches to the smallest number."
    )


class NewShapes(str):
    """Tensor peers compare the shapes of a batch."""

    cure = (
        "Context or tensor peers got different batches, but they compute one batch together."
        " Split data by trainer.distributed_sampler_kwargs['rank'] and ['num_replicas'], not by"
        " the global rank, and draw random numbers from the global generators of torch, numpy"
        " or random, or from ones seeded by that data rank."
    )


class Saving(str):
    """A `save_pretrained` gathers its weights."""

    cure = (
        "Call save_pretrained on every rank: all of them gather, and one writes. To save on one"
        " rank alone, pass it state_dict=, from shardtrain.full_state_dict on every rank."
    )


class NewBuffers(str):
    """Ranks agree on the shapes of their buffers."""

    cure = (
        "Ranks share rank 0's buffers, and this changed its shape outside a step on only some of"
        " them. Set sharding.broadcast_buffers to false, so that each keeps its own."
    )


class LoneRead(str):
    """A weight is gathered outside its unit."""

    cure = (
        "Reading a sharded tensor outside its unit is a collective, so every rank must do it, in"
        " one order. Take whole = p.detach()[...] on every rank, and use that where only one rank"
        " runs, as a logger's `experiment` does on rank 0."
    )


class Synced(str):
    """A logged value or a metric is reduced."""

    cure = (
        "Every rank must sync the same values, in one order, type and shape. Log it on every"
        " rank, or without sync_dist."
    )


class Entering(str):
    """A rank enters a module that all must enter."""

    cure = (
        "Every rank must call the same outermost modules, in one order, and tensor-parallel peers"
        " the same units inside them. To run a model on some ranks only, put every rank inside"
        " shardtrain.gathered(module)."
    )


class CallingBlock(str):
    """A rank comes to a block of a pipeline."""

    cure = (
        "In a pipeline, all ranks must call the same blocks in one order. Skip blocks alike on"
        " every rank, or set sharding.mesh.pipeline to 1."
    )


class Routing(str):
    """Tokens travel to their experts, or back."""

    cure = (
        "With sharding.mesh.expert, ranks run each other's tokens, so all must call the same layers"
        " of experts in one order, also inside gathered(), and use their results in the loss. Give"
        " all ranks equally many batches, let generate run to one length, or set it to 1. A list's"
        " members may be skipped only within the forward of the module that holds the list."
    )


class EarlyRead(str):
    """Within a pipeline's window, a rank needs what only the window's end would bring."""

    cure = (
        "Within an accumulation window, all stages of a pipeline must meet to read a gradient or a"
        " value of the step, or to freeze or hook a weight. Do it on every rank, or only at the"
        " window's last batch. self.log needs no meeting."
    )


class Request(NamedTuple):
    """An event that only some ranks need to come to. The others serve it on their way."""

    action: str
    unit: str
    model: int  # its server's number in the world
    parts: tuple[int, ...] = ()
    writes: int = 0  # to the unit's weights since ranks last met: the values that it must see

    def __str__(self) -> str:
        return f"{self.action} {self.unit}"


Event = str | Request
Priority = tuple[int, ...]  # of a request; the lowest goes first

# An earlier kind explains a later one: a rank that reads a weight meets the others in a unit.
_KINDS = (
    *(EndOfData, NewShapes, Saving, NewBuffers, LoneRead, EarlyRead, Synced, CallingBlock),
    *(Routing, Entering),
)
ANY_CURE = "Every rank must reach the same collectives, in one order."
_TOO_LATE = (
    "Ranks may skip units, but here some wanted one after the others had gone on. Call it equally"
    " often on every rank that uses it, or move the loop inside a unit (sharding.units)."
)


def cure_for(events: Iterable[Event]) -> str:
    kinds = set(map(type, events))
    other = _TOO_LATE if Request in kinds else ANY_CURE
    return next((kind.cure for kind in _KINDS if kind in kinds), other)
