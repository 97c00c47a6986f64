"""Which chunk has each tensor that depends on a weight."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from shardtrain.comm.world import World, bytes_of
from shardtrain.parallel.pipeline.agreement import Agreement
from shardtrain.parallel.pipeline.forms import Arguments, Form, Predictor, written_by
from shardtrain.parallel.pipeline.identity import ByIdentity
from shardtrain.parallel.pipeline.meeting import Topic
from shardtrain.parallel.pipeline.placeholder import Cell, Placeholder, become, placeholder_type
from shardtrain.parallel.pipeline.transfers import packed, room, unpacked
from shardtrain.tensor.activation import plain
from shardtrain.tensor.shard import Args, Function, Kwargs

_SMALL = 2**12  # elements


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """What all stages know alike of one tensor."""

    chunk: int
    what: str
    form: Form
    number: int = -1
    needs: frozenset[int] = frozenset()  # the transfers that its gradient goes back through
    added: set[int] = field(default_factory=set)  # to them by writes; all its aliases share this
    has_aliases: bool = False
    is_borrowed: bool = False  # a write to it would have to reach something that it cannot

    @property
    def all_needs(self) -> frozenset[int]:
        return self.needs | self.added if self.added else self.needs


class _Postponed(NamedTuple):
    """A function of placeholders, and of other tensors as they were."""

    func: Function
    args: Args
    kwargs: Kwargs


class Values:
    """Owns the record of those tensors until `settle`, which gives every stage the ones still held.

    Such a tensor is a `Placeholder` on every stage but its own. There it is one too if its chunk
    runs later, or if the step has returned it. Any other tensor is computed by all stages, from
    the same batch.
    """

    def __init__(self, world: World, meet: Callable[[str], bool], *, are_split: bool) -> None:
        """`meet` settles for a hook that does what it is told, if it can.

        With `are_split`, peers may each hold only a part of such a tensor.
        """
        self._are_split = are_split
        self.predictor, self.agreement = Predictor(world.device), Agreement(world)
        self.is_tracing = False
        self.world, self._stage, self._meet = world, world.coords[0].pipeline, meet
        self._of: ByIdentity[Tensor, Value] = ByIdentity()
        self.of = self._of.get
        self._numbers = count()
        self._postponed: ByIdentity[Tensor, _Postponed] = ByIdentity()  # by its result

    def stage_of(self, value: Value) -> int:
        return value.chunk % self.world.mesh.pipeline

    def add(self, tensor: Tensor, value: Value) -> Tensor:
        value.number, self._of[tensor] = next(self._numbers), value
        return tensor

    def placeholder(
        self, form: Form, what: str, stage: int, replaced: Tensor | None = None
    ) -> Placeholder:
        return placeholder_type(replaced)(form, self.world.device, what, stage, self._postpone)

    def hidden(self, tensor: Tensor) -> Tensor:
        """A placeholder even on its own stage, so that all stages meet if it is read."""
        if isinstance(tensor, Placeholder) or (value := self.of(tensor)) is None:
            return tensor
        result = self.placeholder(value.form, value.what, self._stage)
        result.cell, self._of[result] = Cell(tensor), value
        return result

    def local(self, tensor: Tensor) -> Tensor:
        """Its values, with their history, on the stage that has computed them."""
        if not isinstance(tensor, Placeholder):
            return tensor
        if tensor.cell is not None and tensor.cell.tensor is not None:
            return tensor.cell.tensor
        func, args, kwargs = self._postponed.get(tensor) or tensor.refuse()
        arguments = Arguments(args, kwargs)
        args, kwargs = arguments.with_tensors(map(self.local, arguments.tensors))
        return cast(Tensor, func(*args, **kwargs))

    def share(self, tensor: Tensor, form: Form, stage: int, tag: str) -> Tensor:
        """A copy on every stage, for which all wait."""
        with torch.no_grad():
            if stage == self._stage:
                data = packed(self.local(tensor), self.world)
            else:
                data = room(form, self.world)
            return unpacked(self.world.broadcast(data, "pipeline", tag, stage).wait(), form)

    def settle(self) -> Topic:
        live, wholes = self._still_held(), dict[int, Tensor]()
        for tensor, value in live:
            if _is_hidden(tensor):
                if value.number not in wholes:
                    wholes[value.number] = plain(self.local(tensor).detach())
                become(tensor, wholes[value.number].detach(), self.world)
        by_number = {value.number: (tensor, value) for tensor, value in live}
        held = {n: v.form for n, (_, v) in by_number.items() if self.stage_of(v) == self._stage}
        lists = yield [number for number in by_number if number not in held], held
        self.exchange({number: tensor for number, (tensor, _) in by_number.items()}, lists)
        for tensor, (func, args, kwargs) in self._postponed.items():
            if not any(isinstance(t, Placeholder) for t in Arguments(args, kwargs).tensors):
                become(tensor, func(*args, **kwargs).detach().clone(), self.world)
        self.forget()

    def _still_held(self) -> list[tuple[Tensor, Value]]:
        """To make a tensor whole takes all peers, and one may have collected it as garbage."""
        live = sorted(self._of.items(), key=lambda item: item[1].number)
        if not self._are_split:
            return live
        keys = [(value.number, _is_hidden(tensor)) for tensor, value in live]
        held = self.world.gather_objects(set(keys), "listing what peers keep", "peers")
        common = set.intersection(*held)
        return [item for item, key in zip(live, keys, strict=True) if key in common]

    @torch.no_grad()
    def exchange(
        self, live: dict[int, Tensor], lists: list[tuple[list[int], dict[int, Form]]]
    ) -> None:
        """`lists` has the numbers that each stage wants, and the forms of those that it holds."""
        world, wanted = self.world, {number for theirs, _ in lists for number in theirs}
        for stage, (_, held) in enumerate(lists):
            for forms in _messages({n: held[n] for n in sorted(wanted & held.keys())}):
                if stage == self._stage:
                    own = [bytes_of(packed(self.local(live[number]), world)) for number in forms]
                    world.broadcast(_joined(own), "pipeline", None, stage).wait()
                    continue
                for number, tensor in zip(forms, self._receive(forms, stage), strict=True):
                    if number in live:
                        become(live[number], unpacked(tensor, forms[number]), world)

    def _receive(self, forms: dict[int, Form], stage: int) -> list[Tensor]:
        """Tensors with memory of their own, since a view would keep or save all the others."""
        world = self.world
        rooms = [room(form, world) for form in forms.values()]
        flat = list(map(bytes_of, rooms))
        message = world.broadcast(_joined(flat), "pipeline", None, stage).wait()
        for own, part in zip(flat, message.split(list(map(len, flat))), strict=True):
            own.copy_(part)
        return rooms

    def forget(self) -> None:
        self.agreement.forget()
        self._of.clear()
        self._postponed.clear()

    def _postpone(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Lightning divides and copies the loss, and a callback may add it up."""
        if self.is_tracing:
            return NotImplemented
        arguments = Arguments(args, kwargs)
        first = next(t for t in arguments.tensors if isinstance(t, Placeholder))
        writes = written_by(func, args, kwargs)
        found = None if writes else self.predictor.outline(func, arguments, [])
        if found is None or not isinstance(form := found[0], Form):
            has_arrived = self._meet(f"reads {first.what}") and not isinstance(first, Placeholder)
            return func(*args, **kwargs) if has_arrived else NotImplemented
        result = self.placeholder(form, first.what, first.stage)
        as_now = arguments.with_tensors(map(_as_it_is_now, arguments.tensors))
        self._postponed[result] = _Postponed(func, *as_now)
        return result


def _messages(forms: dict[int, Form]) -> list[dict[int, Form]]:
    """Small tensors travel together, such as all that a window has logged."""
    small = {number: form for number, form in forms.items() if prod(form.shape) <= _SMALL}
    return [*filter(None, [small]), *({n: form} for n, form in forms.items() if n not in small)]


def _joined(flat: list[Tensor]) -> Tensor:
    return torch.cat(flat) if flat[1:] else flat[0]


def _is_hidden(tensor: Tensor) -> bool:
    return isinstance(tensor, Placeholder) and tensor.cell is not None


def _as_it_is_now(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Placeholder) else tensor.detach().clone()
