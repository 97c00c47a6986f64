"""Experts whose weights are stacked in one module, called with tokens, ids and routing weights.

Each rank calls the module's own forward on the tokens that reach it, as if the module had only that
rank's experts and each token had chosen one. The sender weighs and adds what comes back.
"""

import inspect
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.exchanges import Exchange, Program, run_program
from shardtrain.comm.tags import Routing
from shardtrain.errors import ShardingError
from shardtrain.parallel.expert import proof, routing
from shardtrain.parallel.expert.experts import (
    Experts,
    Slot,
    digest,
    hooked_inside,
    mark_renumbered,
    settings_of,
    slots_of,
)
from shardtrain.parallel.expert.proof import Call
from shardtrain.patching import swapped
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.activation import plain
from shardtrain.tensor.sequence.collectives import collective
from shardtrain.tensor.sequence.rules import aligned
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.tensor.sharded import Sharded


class StackedExperts(Experts):
    """No token is dropped, so every result is the one that the whole module would give."""

    _is_proven = False
    _constants: Sequence[float] = ()  # among the arguments of the call that is under way

    def __call__(self, forward: Function, args: Args, kwargs: Kwargs) -> Tensor:
        if self.world.mesh.expert == 1 and self._needs_all_tokens():
            mark_renumbered(slots_of(self.module), False)
            return cast(Tensor, forward(*args, **kwargs))  # on whole weights
        self._refuse_hooks(self.module)
        call, (tokens, ids, weights) = self._understood(forward, args, kwargs)
        self._constants = [v for v in (*args, *kwargs.values()) if isinstance(v, int | float)]
        rows = (tensor.flatten(0, -2) for tensor in (tokens, ids.long(), weights))
        call = partial(_as_given, call, tokens.ndim, ids.dtype)
        output = self._of_positions(call, *rows)
        return output.reshape(*tokens.shape[:-1], output.shape[-1])

    def _needs_all_tokens(self) -> bool:
        """What peers that share a batch can do together instead."""
        drops = any(isinstance(m, nn.Dropout) and m.p and m.training for m in self.module.modules())
        return drops or hooked_inside(self.module) is not None

    def _understood(self, forward: Function, args: Args, kwargs: Kwargs) -> tuple[Call, Args]:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        keys = [key for key, value in given.items() if isinstance(value, Tensor)]
        if kwargs:
            places = {name: n for n, name in enumerate(inspect.signature(forward).parameters)}
            keys.sort(key=lambda key: key if isinstance(key, int) else places.get(key, len(places)))
        floats = [key for key in keys if given[key].is_floating_point()]
        keys = [*floats[:1], *(key for key in keys if key not in floats), *floats[1:]]
        tensors = tuple(given[key] for key in keys)
        if not (
            (len(keys), len(floats)) == (3, 2)
            and tensors[0].ndim > 1
            and tensors[0].shape[:-1] == tensors[1].shape[:-1]
            and tensors[1].shape == tensors[2].shape
            and tensors[1].dtype != torch.bool
        ):
            got = ", ".join(f"{given[key].dtype} {list(given[key].shape)}" for key in keys)
            raise self._unfit(f"is called with {got or 'no tensor'}")

        def call(*tensors: Tensor) -> Tensor:
            own = given | dict(zip(keys, tensors, strict=True))
            output = forward(*[own.pop(n) for n in range(len(args))], **own)
            if not isinstance(output, Tensor) or output.shape[:-1] != tensors[0].shape[:-1]:
                raise self._unfit("does not return one row for each token")
            return output

        return call, tensors

    def _unfit(self, fault: str) -> ShardingError:
        key = f"rules.{self.plan.rule}" if self.plan.rule else "mesh"
        return ShardingError(
            f"sharding.{key}: {self.plan.name} {fault}. Stacked experts take tokens [..., width],"
            " the ids [..., k] of their experts and their weights [..., k], and return the weighted"
            " sum of what each expert makes of each token by itself. Put them in such a module or"
            " in a ModuleList, or give them parallel: none."
        )

    def _of_positions(self, call: Call, *inputs: Tensor) -> Tensor:
        """Context peers send their own positions. Tensor peers send all, to different experts."""
        tokens, is_cut = inputs[0], self.plan.cut.tensor_ranks > 1
        if not isinstance(tokens, SequenceShard) or tokens.state.split.dim != 0:
            if not is_cut:
                return self._send(call, *map(plain, inputs))
            shared = (collective("share", plain(t), self.world, "tensor") for t in inputs)
            return collective("sum", self._send(call, *shared), self.world, "tensor")
        split = tokens.state.split
        own = [aligned(tensor, split, 2) for tensor in inputs]
        if split.axis == "context":
            return SequenceShard.of(self._of_positions(call, *own), split)
        if not is_cut:
            return SequenceShard.of(split.take(self._send(call, *map(split.join, own))), split)
        output = self._send(call, *(split.unstacked(split.run("gather", t)) for t in own))
        return SequenceShard.of(split.run("scatter", split.stacked(output)), split)

    def _send(self, call: Call, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        slots, world = slots_of(self.module), self.world

        def with_values(*values: Tensor) -> Tensor:
            if self.plan.cut.tensor_ranks > 1:
                values = tuple(
                    value if _is_slice(slot) else collective("share", value, world, "tensor")
                    for slot, value in zip(slots, values, strict=True)
                )
            return run_program(world, partial(self._travel, call, slots), tokens, ids, *values)[0]

        results = self._with_values(slots, with_values)
        return (results * weights.unsqueeze(-1)).sum(1).to(results.dtype)

    def _travel(
        self,
        call: Call,
        slots: list[Slot],
        at: MeshCoord,
        tokens: Tensor,
        ids: Tensor,
        *values: Tensor,
    ) -> Program:
        """Each token's result for each of its choices, or zeros where a tensor peer gets that."""
        plan, (first, own) = self.plan, self.plan.span_of(at)
        if plan.rule is not None and plan.cut.expert_ranks > 1 and not _torch.is_faking():
            yield from self._compare_settings(slots, values, ids.device)
        traffic = yield from routing.count_traffic(plan, at, ids)
        sent, received = traffic.sent, list(map(sum, traffic.received))
        for number, counts in enumerate(zip(*traffic.received, strict=True)):
            self._note_load(at, first + number, sum(counts))
        order = self._order(at, ids.flatten())[: sum(sent)]
        tag = Routing(f"sending tokens to {plan.name}")
        rows = yield Exchange(tokens[order // ids.shape[1]], "expert", tag, sent, received)

        repeats = torch.tensor(traffic.received, device=ids.device).flatten()
        experts = torch.arange(own, device=ids.device).repeat(len(received))
        experts = experts.repeat_interleave(repeats, output_size=len(rows))
        if not len(rows):  # or backward would leave this rank out of the exchanges
            rows, experts = torch.cat([rows, rows.new_ones(1, rows.shape[1])]), ids.new_zeros(1)
        rows = self._compute(call, slots, at, rows, experts, values)[: sum(received)]

        tag = Routing(f"returning tokens from {plan.name}")
        rows = yield Exchange(rows, "expert", tag, received, sent)
        results = rows.new_zeros(ids.numel(), rows.shape[1]).index_copy_(0, order, rows)
        return (results.unflatten(0, ids.shape),)

    def _compare_settings(
        self, slots: list[Slot], values: Sequence[Tensor], device: torch.device
    ) -> Generator[Exchange, Tensor, None]:
        own = [*self._constants, *settings_of(self.module, slots, values)]
        if own:
            digests, tag = [digest(own)] * self.plan.cut.expert_ranks, f"comparing {self.plan.name}"
            for other in (yield from routing.exchange_values(digests, device, tag)):
                self._require_same_settings(digests[0], other)

    def _order(self, at: MeshCoord, choices: Tensor) -> Tensor:
        """By expert, with those that this rank does not send at the end."""
        if self.plan.cut.tensor_ranks > 1:
            count, spans = self.plan.count, routing.reachable(self.plan, at)
            keys = choices.new_full((count + 1,), count)
            for start, length in spans:
                keys[start : start + length] = torch.arange(start, start + length).to(keys)
            choices = keys[choices]
        return choices.argsort(stable=True)

    def _compute(
        self,
        call: Call,
        slots: list[Slot],
        at: MeshCoord,
        rows: Tensor,
        experts: Tensor,
        values: Sequence[Tensor],
    ) -> Tensor:
        plan, span = self.plan, self.plan.span_of(at)
        values = [
            value.narrow(0, *span) if self._is_per_expert(s) and not _is_slice(s) else value
            for s, value in zip(slots, values, strict=True)
        ]
        run, before = partial(self._with, call, slots), _random_state(rows.device)
        if plan.rule is not None and not self._is_proven and not _torch.is_faking():
            self._prove(run, slots, values, span[1], rows, before)
        output = run(values, span[1], rows, experts.unsqueeze(1), rows.new_ones(len(rows), 1))
        self._require_no_draw(before, rows.device)
        return output

    def _with(
        self, call: Call, slots: list[Slot], values: Sequence[Tensor], count: int, *inputs: Tensor
    ) -> Tensor:
        counters = [(vars(self.module), name, count) for name in self.plan.counters]
        with self._holding(self.module, slots, values), swapped(counters):
            return call(*inputs)

    def _require_no_draw(self, before: Tensor, device: torch.device) -> None:
        if not torch.equal(before, _random_state(device)):
            raise self._unfit("draws random numbers, as dropout does")

    def _is_per_expert(self, slot: Slot) -> bool:
        is_stacked = slot.tensor.shape[:1] == (self.plan.count,)
        return _is_slice(slot) or (is_stacked and slot.name not in self.plan.shared)

    @torch.no_grad()
    def _prove(
        self,
        call: Function,
        slots: list[Slot],
        values: Sequence[Tensor],
        own: int,
        like: Tensor,
        before: Tensor,
    ) -> None:
        """With other weights than the model's: one that starts at zero would hide its part."""
        count = self.plan.count
        values = [
            value + proof.pattern(value, *value.shape[-1:]) / 8
            if isinstance(slot.tensor, Sharded) and value.is_floating_point()
            else value
            for slot, value in zip(slots, values, strict=True)
        ]
        copies = [
            value[:1].expand(count, *value.shape[1:]) if self._is_per_expert(slot) else value
            for slot, value in zip(slots, values, strict=True)
        ]
        try:
            fault = proof.disproof(
                partial(call, values, own), partial(call, copies, count), like, count
            )
        except ShardingError:
            raise
        except (RuntimeError, IndexError) as error:
            fault = f"fails with {own} of its experts and one choice a token ({error})"
            raise self._unfit(f"{fault}; `divide` names an attribute that counts them") from error
        self._require_no_draw(before, like.device)
        if fault is not None:
            raise self._unfit(fault)
        self._is_proven = True


def _is_slice(slot: Slot) -> bool:
    return isinstance(slot.tensor, Sharded) and slot.tensor.shard.layout.cut is not None


def _as_given(
    call: Call, ndim: int, dtype: torch.dtype, tokens: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """With as many dimensions as the model's own call had."""
    leading = (None,) * (ndim - 2)
    return call(tokens[leading], ids.to(dtype)[leading], weights[leading]).flatten(0, -2)


def _random_state(device: torch.device) -> Tensor:
    on_cuda = device.type == "cuda"
    return (
        torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator
    ).get_state()
