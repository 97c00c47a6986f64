"""Objects in which a block leaves something, as a key-value cache."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shardtrain import _torch, trees
from shardtrain.parallel.pipeline.forms import Form
from shardtrain.parallel.pipeline.tracing import Trace
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Tree

_OF_ANY_MODULE = set(vars(nn.Module()))


def is_stateful(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Tensor) and not callable(value)


def is_cache(value: object) -> bool:
    """Of keys and values, as in transformers: each layer reads only what it has left there."""
    return hasattr(value, "get_seq_length")


def held_by(block: nn.Module) -> list[object]:
    """The objects among its modules' attributes, in which it could pass something to another."""
    tables = map(vars, block.modules())
    values = [table[key] for table in tables for key in table.keys() - _OF_ANY_MODULE]
    found = [v for v in values if isinstance(v, list | dict) or is_stateful(v)]
    return list({id(v): v for v in (*found, *trees.leaves(values, nn.Module))}.values())


def contents(value: object) -> list[tuple[Tensor, int]]:
    """Its tensors at any depth, each with its version."""
    seen: dict[int, Tree] = {}
    if isinstance(value, nn.Module):  # only its own attributes
        seen.update(enumerate(vars(value).values()))
    else:
        trees.snapshot(value, is_stateful, seen)
    tensors = [t for t in seen.values() if isinstance(t, Tensor) and not isinstance(t, Sharded)]
    with _torch.without_function_handlers():
        return [(tensor, _torch.version_of(tensor)) for tensor in tensors]


def has_changed(value: object, before: list[tuple[Tensor, int]]) -> bool:
    return [(id(t), n) for t, n in contents(value)] != [(id(t), n) for t, n in before]


@contextmanager
def mirrored(objects: list[object], trace: Trace, stage: int, block: str) -> Iterator[None]:
    """Afterwards every stage's objects look alike, with placeholders for the block's new tensors.

    So code between the blocks may ask a cache for its length. All stages wait for this.
    """
    world, before = trace.world, list(map(contents, objects))
    yield
    is_here, what = world.coords[0].pipeline == stage, f"what {block} has left in an argument"
    for value, old in zip(objects, before, strict=True):
        data = _dumps(value, old) if is_here and has_changed(value, old) else None
        data = world.broadcast_object(data, f"waiting for {what}", stage, "pipeline")
        if data is not None and not is_here:

            def load(key: int | Form | str, old: list[tuple[Tensor, int]] = old) -> object:
                if isinstance(key, Form):
                    return trace.values.placeholder(key, what, stage)
                return world.device if isinstance(key, str) else old[key][0]

            vars(value).update(_loads(data, load))


def _dumps(value: object, before: list[tuple[Tensor, int]]) -> bytes:
    unchanged = {(id(tensor), version): n for n, (tensor, version) in enumerate(before)}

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
