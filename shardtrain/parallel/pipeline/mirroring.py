"""Lets all stages see the form of what a block leaves in an argument, outside training."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.parallel.pipeline.arguments import Held, changed_owners, contents
from shardtrain.parallel.pipeline.forms import Form
from shardtrain.parallel.pipeline.tracing import Trace
from shardtrain.trees import Tree


@contextmanager
def mirrored(objects: list[object], trace: Trace, chunk: int, block: str) -> Iterator[None]:
    """Afterwards every stage's objects look alike, with placeholders for the block's new tensors.

    So code between the blocks may ask a cache for its length. All stages wait for this.
    """
    world, before = trace.world, [contents([value]) for value in objects]
    yield
    stage = trace.batch.schedule.stage_of(chunk)
    if objects:
        trace.catch_up(None)
    is_here, what = world.coords[0].pipeline == stage, f"what {block} has left in an argument"
    for value, old in zip(objects, before, strict=True):
        has_changed = is_here and changed_owners(old, contents([value]))
        data = _dumps(value, old) if has_changed else None
        data = world.broadcast_object(data, f"waiting for {what}", stage, "pipeline")
        if data is not None and not is_here:

            def load(key: int | Form | str, old: list[Held] = old) -> object:
                if isinstance(key, Form):
                    return trace.values.placeholder(key, what, stage)
                return world.device if isinstance(key, str) else old[key].tensor

            vars(value).update(_loads(data, load))


def _dumps(value: object, before: list[Held]) -> bytes:
    unchanged = {(id(tensor), version): n for n, (_, tensor, version) in enumerate(before)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: object) -> object:
            if isinstance(part, Tensor):
                with _torch.without_function_handlers():
                    return unchanged.get((id(part), _torch.version_of(part)), Form.of(part))
            return "device" if isinstance(part, torch.device) and part.type != "cpu" else None

    Pickler(stream := io.BytesIO()).dump(vars(value))
    return stream.getvalue()


def _loads(data: bytes, load: Callable[..., object]) -> Tree:
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(load)

    return Unpickler(io.BytesIO(data)).load()
