"""Run the recorded steps that one tensor depends on. Always on the CPU, so that one seed gives one
model on any hardware."""

from collections.abc import Container, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from shardtrain._torch import without_modes
from shardtrain.init.constants import Constant
from shardtrain.init.draws import drawing_from
from shardtrain.init.history import OPERANDS, Step, Storage, View, last_write, now, steps_behind
from shardtrain.trees import leaves, mapped

aten = torch.ops.aten
Memory = dict[Storage, torch.UntypedStorage]

_SOURCE_ARGUMENT = {aten.copy_.default: 1, aten._to_copy.default: 0, aten.clone.default: 0}


@contextmanager
def eagerly() -> Iterator[None]:
    """Out of reach of whatever the caller is inside: recording, simulation, a default device."""
    with without_modes(), torch.no_grad():
        yield


def contents(storage: Storage) -> torch.UntypedStorage:
    """A storage's present bytes, in new memory unless it is already real."""
    if storage.real is not None:
        return storage.real
    steps = steps_behind(storage)
    last_read = {read: step.time for step in steps for read in step.reads}
    last_read[storage] = now()
    memory: Memory = {}
    with torch.autocast("cpu", enabled=False):  # the casts of an autocast block were recorded
        for step in steps:
            _run(step, memory, last_read)
            memory = {s: held for s, held in memory.items() if last_read.get(s, 0) > step.time}
    return _allocated(storage, memory)


def stored_value(view: View) -> tuple[Tensor, list[torch.dtype]] | None:
    """If a view only repeats a constant: that constant, and the dtypes it went through.

    Any part of such a tensor can be read without the rest.
    """
    casts: list[torch.dtype] = []
    time = now()
    while view.storage.real is None and (step := last_write(view.storage, time)):
        if step.func is copy_mapped_bytes:
            return view.over(step.args[0].value.untyped_storage()), casts
        if step.func not in _SOURCE_ARGUMENT or view != (step.results[0] or step.args[0]):
            break
        casts.insert(0, view.dtype)
        source = step.args[_SOURCE_ARGUMENT[step.func]]
        if isinstance(source, Constant):
            return source.value.expand(view.shape), casts
        if not isinstance(source, View) or source.shape != view.shape:
            break
        view, time = source, step.time
    return None


def copy_mapped_bytes(raw: Tensor) -> Tensor:
    """The step that gives a storage the bytes of a mapped file."""
    return raw.clone()


def _run(step: Step, memory: Memory, wanted: Container[Storage]) -> None:
    def real(arg: View | Constant) -> Tensor:
        return arg.value if isinstance(arg, Constant) else arg.over(_allocated(arg.storage, memory))

    args, kwargs = mapped((step.args, step.kwargs), OPERANDS, real)
    draw = nullcontext() if step.draw is None else drawing_from(step.draw)
    with draw, _default_dtype(step.default_dtype):
        results = leaves(step.func(*args, **kwargs), Tensor)
    for view, result in zip(step.results, results, strict=False):
        if view is None or view.storage not in wanted:
            continue
        fits = result.untyped_storage().nbytes() == view.storage.meta.nbytes()
        if fits and View.like(result, view.storage) == view:
            memory[view.storage] = result.untyped_storage()
        else:  # a kernel may lay its result out differently from its meta version
            real(view).copy_(result)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _allocated(storage: Storage, memory: Memory) -> torch.UntypedStorage:
    if storage not in memory:
        zeros = torch.zeros(storage.meta.nbytes(), dtype=torch.uint8, device="cpu")
        memory[storage] = zeros.untyped_storage()
    return memory[storage]
