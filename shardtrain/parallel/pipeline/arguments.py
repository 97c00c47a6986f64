"""Objects in which a block leaves something, as a key-value cache."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardtrain import _torch, trees
from shardtrain.parallel.pipeline.forms import Form
from shardtrain.parallel.pipeline.tracing import Trace
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Tree

_OF_ANY_MODULE = set(vars(nn.Module()))
_ATOMS = {type(None), bool, int, float, str, torch.dtype, FunctionType}


def is_stateful(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Tensor) and not callable(value)


def is_cache(value: object) -> bool:
    """Of keys and values, as in transformers: each layer reads only what it has left there."""
    return hasattr(value, "get_seq_length")


def held_by(modules: Iterable[nn.Module]) -> list[object]:
    """The objects among their attributes, in which a block could pass something to another."""
    values = [value for _, value in _attributes(modules)]
    found = [v for v in values if isinstance(v, list | dict) or is_stateful(v)]
    return list({id(v): v for v in (*found, *trees.leaves(values, nn.Module))}.values())


def _attributes(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, object]]:
    tables = ((module, vars(module)) for module in modules)
    return [
        (module, table[key])
        for module, table in tables
        for key in table.keys() - _OF_ANY_MODULE
        if type(table[key]) not in _ATOMS
    ]


class Held(NamedTuple):
    """A tensor in an object."""

    owner: object
    tensor: Tensor
    version: int


def contents(objects: Iterable[object], modules: Iterable[nn.Module] = ()) -> list[Held]:
    """The objects' tensors at any depth, and those in the modules' attributes."""
    found: list[Held] = []
    pending: list[tuple[object, Any]] = [(value, value) for value in objects]
    for module, value in _attributes(modules):
        pending.append((module if isinstance(value, Tensor) else value, value))
    seen: set[int] = set()
    with _torch.without_function_handlers():
        while pending:
            owner, value = pending.pop()
            if isinstance(value, Tensor):
                if not isinstance(value, Sharded):
                    found.append(Held(owner, value, _torch.version_of(value)))
            elif id(value) not in seen:
                seen.add(id(value))
                pending += [(owner, part) for part in _parts(value) if type(part) not in _ATOMS]
    return found


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, nn.Module):  # only its own tensors
        return [part for part in vars(value).values() if isinstance(part, Tensor)]
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return vars(value).values() if is_stateful(value) else ()


def changed_owners(before: list[Held], after: list[Held]) -> list[object]:
    one, other = (
        {(id(h.owner), id(h.tensor), h.version): h for h in own} for own in (before, after)
    )
    return [(one | other)[key].owner for key in one.keys() ^ other.keys()]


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
