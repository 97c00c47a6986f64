"""Collectives as one operator, which a graph holds and which calls the `World` when it runs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NoReturn, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import Pending, Sizes, World
from shardtrain.plan.mesh import Axis, Mesh, MeshCoord
from shardtrain.tensor.kept import kept_apart


class NotOneGraph(Exception):
    """Says why. It is raised before any of the block has run."""


class Caller:
    """One block. A graph takes its `handle` as data, so that equal blocks share the graph."""

    def __init__(self, name: str, world: World) -> None:
        self.name, self.world = name, world
        _callers[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([number], device="cpu")


_callers: WeakValueDictionary[int, Caller] = WeakValueDictionary()
_numbers = count()


class TracedWorld:
    """What rules see of a `World` while they are traced."""

    def __init__(self, mesh: Mesh, at: MeshCoord, handle: Tensor) -> None:
        self.mesh, self.coords = mesh, [at]
        self._handle, self._numbers = handle, count()

    def each(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.coords[0], *args)

    def random_state(self) -> NoReturn:
        raise NotOneGraph("its attention has dropout, which each rank draws for itself")

    def all_gather(
        self, local: Tensor, axis: Axis, tag: str, sizes: Sizes = None
    ) -> Pending[Tensor]:
        rows = local.shape[0] * self.mesh.size(axis) if sizes is None else sum(sizes)
        return self._record("all_gather", local, axis, rows, sizes or ())

    def reduce_scatter(self, whole: Tensor, axis: Axis, tag: str) -> Pending[Tensor]:
        return self._record("reduce_scatter", whole, axis, whole.shape[0] // self.mesh.size(axis))

    def all_reduce(self, tensor: Tensor, axis: Axis, tag: str) -> Pending[Tensor]:
        return self._record("all_reduce", tensor, axis)

    def all_to_all(
        self, tensor: Tensor, axis: Axis, tag: str, sent: Sequence[int], received: Sequence[int]
    ) -> Pending[Tensor]:
        assert list(sent) == list(received)
        return self._record("all_to_all", tensor, axis, sizes=sent)

    def _record(
        self, kind: str, tensor: Tensor, axis: Axis, rows: int = 0, sizes: Sequence[int] = ()
    ) -> Pending[Tensor]:
        number = next(self._numbers)
        return Pending.done(_operator(tensor, self._handle, kind, axis, number, rows, list(sizes)))


def _run(
    tensor: Tensor, handle: Tensor, kind: str, along: str, number: int, rows: int, sizes: list[int]
) -> Tensor:
    caller, axis = _callers[int(handle)], cast(Axis, along)
    # With its number, so that peers whose graphs differ get an error.
    world, tag = caller.world, f"running the graph of {caller.name} ({kind}, collective {number})"

    def exchanged() -> Tensor:
        if kind == "all_to_all":
            return world.all_to_all(tensor.contiguous(), axis, tag, sizes, sizes).wait()
        if kind == "reduce_scatter":
            return world.reduce_scatter(tensor.contiguous(), axis, tag).wait()
        own_copy = tensor.clone(memory_format=torch.contiguous_format)
        return world.all_reduce(own_copy, axis, tag).wait()

    if kind == "all_gather":
        result = world.all_gather(tensor.contiguous(), axis, tag, sizes or None).wait()
    else:
        result = kept_apart(exchanged)
    return result.clone() if result.storage_offset() else result  # kernels assume it is aligned


def _outline(
    tensor: Tensor, handle: Tensor, kind: str, along: str, number: int, rows: int, sizes: list[int]
) -> Tensor:
    return tensor.new_empty([rows] if kind in ("all_gather", "reduce_scatter") else tensor.shape)


def ordered_operator(schema: str, run: Callable[..., Any], outline: Callable[..., Any]) -> Any:
    """One that talks to other ranks, so that no compiler may drop, repeat or move it."""
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardtrain::{name}", outline, lib=_library)
    _torch.keep_in_order(operator := getattr(torch.ops.shardtrain, name).default)
    return operator


_library = torch.library.Library("shardtrain", "FRAGMENT")
_operator = ordered_operator(
    "collective(Tensor tensor, Tensor handle, str kind, str along, int number, SymInt rows,"
    " SymInt[] sizes) -> Tensor",
    _run,
    _outline,
)
