"""Experts whose weights are stacked in one module, called with tokens, ids and routing weights.

Each rank calls the module's own forward on the tokens that reach it, as if the module had only that
rank's experts and each token had chosen one. The sender weighs and adds what comes back.
"""

from collections.abc import Generator, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.exchanges import Exchange, Program, run_program
from shardtrain.comm.tags import Routing
from shardtrain.errors import ShardingError
from shardtrain.parallel.expert import proof, routing
from shardtrain.parallel.expert.calls import Convention, mix, unfit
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
from shardtrain.tensor.node_hooks import is_hooked
from shardtrain.tensor.sequence.collectives import collective
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.tensor.sharded import Sharded


class StackedExperts(Experts):
    """No token is dropped, so every result is the one that the whole module would give."""

    entrance: object = None  # the module's `forward`, unless the user has wrapped that since
    _is_proven = False
    _constants: Sequence[float] = ()  # among the arguments of the call that is under way

    def __call__(self, forward: Function, args: Args, kwargs: Kwargs) -> Tensor:
        if self.world.mesh.expert == 1 and self._needs_all_tokens():
            mark_renumbered(slots_of(self.module), False)
            return cast(Tensor, forward(*args, **kwargs))  # on whole weights
        self._refuse_hooks(self.module)
        self._constants = [v for v in (*args, *kwargs.values()) if isinstance(v, int | float)]
        return mix(self.plan, self.world, partial(self._fetch, forward), forward, args, kwargs)

    def prepare_for_graph(self, slots: Sequence[Slot]) -> bool:
        """Whether `results` is all that a call needs. Only of experts that the model's own plan
        names is it known beforehand that those have the tokens' width."""
        is_watched = any(
            is_hooked(t) if isinstance(t, Sharded) else t.requires_grad for *_, t in slots
        )
        if self.plan.rule is not None or is_watched or self._needs_all_tokens():
            return False
        mark_renumbered(slots, True)
        return True

    def _needs_all_tokens(self) -> bool:
        """What peers that share a batch can do together instead."""
        drops = any(isinstance(m, nn.Dropout) and m.p and m.training for m in self.module.modules())
        return drops or hooked_inside(self.module) is not None

    def _fetch(
        self, forward: Function, convention: Convention, tokens: Tensor, ids: Tensor
    ) -> Tensor:
        slots = slots_of(self.module)
        run = partial(self.results, forward, convention, slots, tokens, ids)
        return self._with_values(slots, run)

    def results(
        self,
        forward: Function,
        convention: Convention,
        slots: list[Slot],
        tokens: Tensor,
        ids: Tensor,
        *values: Tensor,
    ) -> Tensor:
        """For each token and choice. `values` are the slots' tensors, or this rank's slices."""
        world, call = self.world, partial(convention.call, self.plan, forward)
        if self.plan.cut.tensor_ranks > 1:
            values = tuple(
                value if _is_slice(slot) else collective("share", value, world, "tensor")
                for slot, value in zip(slots, values, strict=True)
            )
        return run_program(world, partial(self._travel, call, slots), tokens, ids, *values)[0]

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
            raise unfit(self.plan, "draws random numbers, as dropout does")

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
            raise unfit(
                self.plan, f"{fault}; `divide` names an attribute that counts them"
            ) from error
        self._require_no_draw(before, like.device)
        if fault is not None:
            raise unfit(self.plan, fault)
        self._is_proven = True


def _is_slice(slot: Slot) -> bool:
    return isinstance(slot.tensor, Sharded) and slot.tensor.shard.layout.cut is not None


def _random_state(device: torch.device) -> Tensor:
    on_cuda = device.type == "cuda"
    return (
        torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator
    ).get_state()
