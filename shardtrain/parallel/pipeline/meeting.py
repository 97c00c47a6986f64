"""One exchange between the stages' hosts, for all that they have to tell each other."""

from collections.abc import Generator
from contextlib import suppress
from typing import Any

from shardtrain.comm.world import World

# Yields once, what this stage says, and is sent what every stage has said.
Topic = Generator[object, list[Any], None]


def meet(world: World, tag: str, *topics: Topic) -> None:
    """All topics speak before the first hears. So none may depend on what another has heard."""
    everyones = world.gather_objects([next(topic) for topic in topics], tag, "pipeline")
    for topic, said in zip(topics, zip(*everyones, strict=True), strict=True):
        with suppress(StopIteration):
            topic.send(list(said))
