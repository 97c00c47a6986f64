"""Kinds of event, each with the cure for ranks that part ways at one.

A collective's tag may be any text. These classes mark the texts that have a cure.
"""

from collections.abc import Iterable


class EndOfData(str):
    cure = (
        "Their training data ended at different times, and every step needs every rank. Give all"
        " ranks equally many batches, or set limit_train_batches to the smallest number."
    )


class NewShapes(str):
    cure = (
        "Tensor-parallel peers got different batches, but they compute one batch together."
        " Split data by trainer.distributed_sampler_kwargs['rank'] and ['num_replicas'], not by"
        " the global rank, and draw random numbers from the global generators of torch, numpy"
        " or random, or from ones seeded by that data rank."
    )


class Saving(str):
    cure = (
        "Call save_pretrained on every rank: all of them gather, and one writes. To save on one"
        " rank alone, pass it state_dict=, from shardtrain.full_state_dict on every rank."
    )


class NewBuffers(str):
    cure = (
        "Ranks share rank 0's buffers, and this changed its shape outside a step on only some of"
        " them. Set sharding.broadcast_buffers to false, so that each keeps its own."
    )


class LoneRead(str):
    cure = (
        "Reading a sharded tensor outside its unit is a collective, so every rank must do it, in"
        " one order. Take whole = p.detach()[...] on every rank, and use that where only one rank"
        " runs, as a logger's `experiment` does on rank 0."
    )


class Synced(str):
    cure = (
        "Every rank must sync the same values, in one order, type and shape. Log it on every"
        " rank, or without sync_dist."
    )


class Entering(str):
    cure = (
        "Every rank must run the same units, in one order. Move the branch inside a unit"
        " (sharding.units), or give every rank the same one."
    )


# An earlier kind explains a later one: a rank that reads a weight meets the others in a unit.
_KINDS = (EndOfData, NewShapes, Saving, NewBuffers, LoneRead, Synced, Entering)
ANY_CURE = "Every rank must reach the same collectives, in one order."


def cure_for(events: Iterable[str]) -> str:
    kinds = set(map(type, events))
    return next((kind.cure for kind in _KINDS if kind in kinds), ANY_CURE)
