"""Experts that are the members of a list, which the layer around them calls as it likes.

Each call is a *round*: every rank sends its tensor to the owner of the expert that it calls, and
runs its own experts for the others. A rank whose layer has ended serves rounds until all have.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shardtrain import _torch, trees
from shardtrain.comm.exchanges import Exchange, Program, run_program
from shardtrain.comm.tags import Routing
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.parallel.expert import routing
from shardtrain.parallel.expert.experts import Experts, Slot, digest, settings_of, slots_of
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.plan import ExpertsPlan
from shardtrain.tensor.activation import Activation, plain
from shardtrain.tensor.shard import Args, Function, Kwargs


class _Form(NamedTuple):
    """Of a tensor that travels. With it go the generators, so dropout draws the caller's mask."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    generators: list[bytes]
    expert: int
    records: bool
    autocast: torch.dtype | None
    settings: bytes  # a digest of those of the caller's copy of the expert


@dataclass
class _Layer:
    """One forward of the layer. Every round hangs from `token`, so backward keeps their order."""

    slots: list[list[Slot]]  # of each expert
    values: Sequence[Tensor]
    token: Tensor
    records: bool
    rounds: int = 0

    def of_expert(self, values: Sequence[Tensor], expert: int) -> Sequence[Tensor]:
        start = sum(map(len, self.slots[:expert]))
        return values[start : start + len(self.slots[expert])]


class ListedExperts(Experts):
    """Owns the layer's forward that is under way. An expert runs once for each call, on just the
    tensor of that call, so nothing is assumed about what it computes."""

    def __init__(self, module: nn.Module, plan: ExpertsPlan, world: World) -> None:
        super().__init__(module, plan, world)
        self.members: list[tuple[nn.Module, Function]] = []  # each with its own forward
        self._layer: _Layer | None = None

    def around(self, forward: Function, args: Args, kwargs: Kwargs, caller: nn.Module) -> Any:
        """The forward of the layer that calls the experts."""
        if self._layer is not None:
            return forward(*args, **kwargs)
        slots = [slots_of(member) for member, _ in self.members]
        sources = (*caller.parameters(), *trees.leaves((args, kwargs), Tensor))
        records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sources)

        def with_values(*values: Tensor) -> Any:
            token = torch.empty(0, device=self.world.device, requires_grad=records)
            layer = self._layer = _Layer(slots, values, token, torch.is_grad_enabled())
            try:
                output = forward(*args, **kwargs)
                while self._some_rank_calls(False):
                    self._round(layer, None, layer.token.detach())
            finally:
                self._layer = None
            return _tied(output, layer.token) if layer.token.requires_grad else output

        return self._with_values([slot for own in slots for slot in own], with_values)

    def call(self, expert: int, args: Args, kwargs: Kwargs) -> Tensor:
        given = [*args, *kwargs.values()]
        if len(given) != 1 or not (isinstance(given[0], Tensor) and given[0].is_floating_point()):
            raise self._unfit("is not called with just one tensor of floats")
        self._refuse_hooks(self.members[expert][0])
        if self._layer is None and _torch.in_backward():
            raise ShardingError(
                f"An expert of {self.plan.name} is called again in backward, as under a checkpoint"
                " around it, where the other ranks cannot follow. Checkpoint the whole layer."
            )
        if self._layer is None:
            alone = lambda tensor: self.call(expert, (tensor,), {})  # noqa: E731
            return cast(Tensor, self.around(alone, tuple(given), {}, self.module))
        self._some_rank_calls(True)
        return self._round(self._layer, expert, plain(given[0]))

    def _unfit(self, fault: str) -> ShardingError:
        return ShardingError(
            f"sharding.rules.{self.plan.rule}: an expert of {self.plan.name} {fault}. Each takes"
            " one tensor, leaves it unchanged and returns another, in one type on all ranks."
            " Change the experts, or remove the rule."
        )

    def _some_rank_calls(self, here: bool) -> bool:
        return self.world.any_rank([here], Routing(f"calling an expert of {self.plan.name}"))[0]

    def _round(self, layer: _Layer, expert: int | None, tensor: Tensor) -> Tensor:
        world, records = self.world, torch.is_grad_enabled()
        layer.rounds += 1
        program = partial(self._travel, layer, expert, records)
        host, device = world.random_state()
        states = [host] if device is None else [host, device]
        with torch.set_grad_enabled(layer.records):
            tensor = tensor if records else tensor.detach()
            output, layer.token, *states = run_program(
                world, program, tensor, layer.token, *layer.values, *states
            )
        world.set_random_state((states[0], None if device is None else states[1]))
        return output if records else output.detach()

    def _travel(
        self,
        layer: _Layer,
        expert: int | None,
        records: bool,
        at: MeshCoord,
        tensor: Tensor,
        token: Tensor,
        *rest: Tensor,
    ) -> Program:
        values, states = rest[: len(layer.values)], rest[len(layer.values) :]
        ranks, name = self.plan.cut.expert_ranks, f"{self.plan.name} (call {layer.rounds})"
        own, owner = self.plan.cut.slice_of(at), self._owner_of(expert)
        form = None
        if expert is not None:
            device = tensor.device.type
            autocast = (
                torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            )
            settings = self._settings(layer, values, expert)
            form = _Form(
                tuple(tensor.shape),
                tensor.dtype,
                routing.as_bytes(states),
                expert,
                records,
                autocast,
                settings,
            )
        calls = yield from routing.exchange_values(
            [form] * ranks, token.device, f"naming experts of {name}"
        )
        dtype = self._one_type(calls)
        calls = [call if call and self._owner_of(call.expert) == own else None for call in calls]
        sizes, received = _sizes(form, owner, ranks), [_numel(call) for call in calls]
        rows = torch.cat([tensor.flatten().to(dtype), token.to(dtype)])
        rows = yield Exchange(rows, "expert", Routing(f"sending tokens to {name}"), sizes, received)

        outputs, answers = [], cast(list[_Form | None], [None] * ranks)
        for rank, (call, part) in enumerate(zip(calls, rows.split(received), strict=True)):
            if call is not None:
                output, answers[rank] = self._serve(at, layer, values, call, part)
                outputs.append(output.flatten())
        served = [(answer, outputs[0].dtype if outputs else None) for answer in answers]
        heard = yield from routing.exchange_values(
            served, token.device, f"naming results of {name}"
        )
        dtype = self._one_type([*answers, *(kind for _, kind in heard)])
        form = None if owner is None else heard[owner][0]
        tag, sizes = Routing(f"returning tokens from {name}"), [_numel(one) for one in answers]
        rows = torch.cat([*outputs, rows[:0].to(dtype)])
        rows = yield Exchange(rows, "expert", tag, sizes, _sizes(form, owner, ranks))
        if form is None:
            return rows.detach(), rows[:0].clone(), *states
        return (
            rows.view(form.shape).clone(),
            rows[:0].clone(),
            *map(routing.as_tensor, form.generators),
        )

    def _settings(self, layer: _Layer, values: Sequence[Tensor], expert: int) -> bytes:
        own = layer.of_expert(values, expert)
        return digest(settings_of(self.members[expert][0], layer.slots[expert], own))

    def _owner_of(self, expert: int | None) -> int | None:
        if expert is None:
            return None
        return next(n for n, (span,) in enumerate(self.plan.cut.spans) if expert < sum(span))

    def _one_type(self, forms: Sequence[_Form | torch.dtype | None]) -> torch.dtype:
        dtypes = {one.dtype if isinstance(one, _Form) else one for one in forms if one is not None}
        if len(dtypes) > 1:
            raise self._unfit(f"is used with {' and '.join(sorted(map(str, dtypes)))} at once")
        return dtypes.pop() if dtypes else torch.float32

    def _serve(
        self, at: MeshCoord, layer: _Layer, values: Sequence[Tensor], call: _Form, flat: Tensor
    ) -> tuple[Tensor, _Form]:
        (member, forward), slots = self.members[call.expert], layer.slots[call.expert]
        self._require_same_settings(self._settings(layer, values, call.expert), call.settings)
        self._note_load(at, call.expert, prod(call.shape[:-1]))
        with (
            self._holding(member, slots, layer.of_expert(values, call.expert)),
            _drawing_from(call.generators, flat.device) as generators,
            torch.set_grad_enabled(call.records),
            torch.autocast(flat.device.type, call.autocast, enabled=call.autocast is not None),
        ):
            version = _torch.version_of(tensor := flat.view(call.shape).clone())
            output = forward(tensor)
            states = routing.as_bytes([generator.get_state() for generator in generators])
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            raise self._unfit("does not return one tensor of floats")
        if _torch.version_of(tensor) != version:
            raise self._unfit("writes to its argument")
        return output, call._replace(
            shape=tuple(output.shape), dtype=output.dtype, generators=states
        )


def _numel(form: _Form | None) -> int:
    return 0 if form is None else prod(form.shape)


def _sizes(form: _Form | None, owner: int | None, ranks: int) -> list[int]:
    return [_numel(form) * (rank == owner) for rank in range(ranks)]


@contextmanager
def _drawing_from(states: list[bytes], device: torch.device) -> Iterator[list[torch.Generator]]:
    """They are not put back: the round's end sets every rank's own."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(routing.as_tensor(state))
    yield generators


def _tied(output: Any, token: Tensor) -> Any:
    """The first float is the result, which on a rank that called no expert may have no history."""
    floats = [t for t in trees.leaves(output, Tensor, trees.records) if t.is_floating_point()]
    wanted = {id(t) for n, t in enumerate(floats) if n == 0 or t.requires_grad}

    def tie(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Activation):
            return tensor.tied(tie)
        return cast(Tensor, _Tie.apply(tensor, token))

    return trees.mapped(output, Tensor, lambda t: tie(t) if id(t) in wanted else t, trees.records)


class _Tie(torch.autograd.Function):
    """The identity, whose backward also goes through every round."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor) -> Tensor:
        ctx.save_for_backward(token)  # so that every rank's recompute starts here, and gets here
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            raise ShardingError(
                "sharding.mesh.expert: a list of experts has no second-order gradients, since ranks"
                " would go through them in different orders. Stack the experts' weights, or leave"
                " out create_graph."
            )
        return gradient, torch.empty_like(ctx.saved_tensors[0])
