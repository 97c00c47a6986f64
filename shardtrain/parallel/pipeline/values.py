"""Which stage has each tensor that depends on a weight."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardtrain import trees
from shardtrain.comm.world import World
from shardtrain.parallel.pipeline.agreement import Agreement
from shardtrain.parallel.pipeline.forms import Form, Predictor, tensors_in, written_by
from shardtrain.parallel.pipeline.placeholder import Placeholder, become
from shardtrain.parallel.pipeline.transfers import packed, room, unpacked
from shardtrain.tensor.shard import Args, Function, Kwargs


@dataclass(eq=False)
class Value:
    """What all stages know alike of one tensor."""

    stage: int
    what: str
    form: Form
    number: int = -1
    needs: frozenset[int] = frozenset()  # the transfers that its gradient goes back through
    added: set[int] = field(default_factory=set)  # to them by writes; all its aliases share this
    has_aliases: bool = False
    is_borrowed: bool = False  # a write to it would have to reach something that it cannot

    @property
    def all_needs(self) -> frozenset[int]:
        return self.needs | self.added


class Values:
    """Owns the record of those tensors until `settle`, which gives every stage the ones still held.

    Such a tensor is real on its stage, and a `Placeholder` on every other. Any other tensor is
    computed by all stages, from the same batch.
    """

    def __init__(self, world: World) -> None:
        self.predictor, self.agreement = Predictor(world.device), Agreement(world)
        self.is_tracing = False
        self._world, self._stage = world, world.coords[0].pipeline
        self._of: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._numbers = count()
        self._postponed: list[tuple[weakref.ref[Tensor], partial[Tensor]]] = []

    def of(self, tensor: Tensor) -> Value | None:
        return cast("Value | None", self._of.get(tensor))

    def add(self, tensor: Tensor, value: Value) -> Tensor:
        value.number, self._of[tensor] = next(self._numbers), value
        return tensor

    def placeholder(self, form: Form, what: str, stage: int) -> Placeholder:
        return Placeholder(form, self._world.device, what, stage, self._postpone)

    def share(self, tensor: Tensor | None, form: Form, stage: int, tag: str | None) -> Tensor:
        """A copy on every stage, for which all wait."""
        with torch.no_grad():
            is_here = tensor is not None and stage == self._stage
            data = packed(cast(Tensor, tensor), self._world) if is_here else room(form, self._world)
            return unpacked(self._world.broadcast(data, "pipeline", tag, stage).wait(), form)

    def settle(self) -> None:
        self.agreement.check()
        self.exchange({value.number: (tensor, value) for tensor, value in self._of.items()})
        for reference, compute in self._postponed:
            is_known = not any(isinstance(t, Placeholder) for t in tensors_in(compute.args))
            if is_known and (tensor := reference()) is not None:
                become(tensor, compute().detach().clone())
        self.forget()

    def exchange(self, live: dict[int, tuple[Tensor, Value]]) -> None:
        wanted = [number for number, (_, value) in live.items() if value.stage != self._stage]
        held = {number: value.form for number, (_, value) in live.items() if number not in wanted}
        lists = self._world.gather_objects((wanted, held), "listing what stages keep", "pipeline")
        wanted_anywhere = {number for theirs, _ in lists for number in theirs}
        for stage, (_, forms) in enumerate(lists):
            for number in sorted(wanted_anywhere & forms.keys()):
                tensor = live[number][0] if number in live else None
                shared = self.share(tensor, forms[number], stage, None)
                if tensor is not None and stage != self._stage:
                    become(tensor, shared)

    def forget(self) -> None:
        self.agreement.forget()
        self._of.clear()
        self._postponed.clear()

    def _postpone(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Lightning divides and copies the loss, and a callback may add it up."""
        if self.is_tracing or written_by(func, args, kwargs):
            return NotImplemented
        found = self.predictor.outline(func, args, kwargs, [])
        if found is None or not isinstance(form := found[0], Form):
            return NotImplemented
        first = next(t for t in tensors_in((args, kwargs)) if isinstance(t, Placeholder))
        result = self.placeholder(form, first.what, first.stage)
        as_now = trees.mapped((args, kwargs), Tensor, _as_it_is_now)
        self._postponed.append((weakref.ref(result), partial(_call, func, *as_now)))
        return result


def _as_it_is_now(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Placeholder) else tensor.detach().clone()


def _call(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    return cast(Tensor, func(*args, **kwargs))
