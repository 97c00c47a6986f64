"""Experts as one operator of a graph, since the shapes inside it depend on the tokens.

It runs them uncompiled, with an autograd graph of their own, which a second operator goes through.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shardtrain import _torch, trees
from shardtrain.comm.world import World
from shardtrain.engine.graphs.collectives import NotOneGraph, ordered_operator
from shardtrain.errors import ShardingError
from shardtrain.parallel.data.saving import geometry_of, view_like
from shardtrain.parallel.expert.calls import Convention, mix
from shardtrain.parallel.expert.experts import Slot, slots_of
from shardtrain.parallel.expert.stacked import StackedExperts
from shardtrain.patching import patched
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.stand_for import noting_gradient


class Member(NamedTuple):
    """One module of experts in a block, as it is before its weights get stand-ins."""

    experts: StackedExperts
    forward: Function
    slots: list[Slot]

    @property
    def weights(self) -> list[Slot]:
        return [slot for slot in self.slots if isinstance(slot.tensor, Sharded)]


class Site(NamedTuple):
    """One call of a member in a graph. Compiled code runs without autocast."""

    member: int
    convention: Convention
    cast: torch.dtype | None


class _Running(threading.local):
    members: Sequence[Member] = ()
    sites: dict[int, Site]


_running = _Running()


def members_of(block: nn.Module) -> list[Member]:
    """Those that a graph can hold."""
    # Other hooks than a checkpoint's may keep a copy of what is saved, or its values alone.
    hooks = _torch.saved_tensor_hooks_in_force()
    if hooks and getattr(hooks[0], "__module__", None) != torch.utils.checkpoint.__name__:
        return []
    forwards: list[Any] = [vars(module).get("forward") for module in block.modules()]
    members = [
        Member(experts, cast(Any, forward).inner, slots_of(experts.module))
        for forward in forwards
        if isinstance(experts := getattr(forward, "experts", None), StackedExperts)
        and experts.entrance is forward
    ]
    return [member for member in members if member.experts.prepare_for_graph(member.slots)]


@contextmanager
def marked(members: Sequence[Member]) -> Iterator[None]:
    """In here dynamo sees `call_of_experts` in place of their forwards."""
    with ExitStack() as stack:
        stack.enter_context(patched(_running, "members", members))
        for number, member in enumerate(members):
            places = [(slot.table, slot.key) for slot in member.weights]
            forward = _marking(number, places)
            stack.enter_context(patched(member.experts.module, "forward", forward))
        yield


def _marking(number: int, places: list[tuple[Kwargs, str]]) -> Function:
    """Dynamo knows a closure by its code, but a `partial` by its identity."""

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        return call_of_experts(number, [table[key] for table, key in places], args, kwargs)

    return forward


@torch.compiler.allow_in_graph
def call_of_experts(member: int, weights: list[Tensor], args: Args, kwargs: Kwargs) -> Tensor:
    """Only for its shape. The lowering calls `lowered` in its place."""
    tokens, *_, routing = (t for t in trees.leaves((args, kwargs), Tensor) if t.is_floating_point())
    return (tokens * routing[..., :1] * weights[0].sum()).to(tokens.dtype).contiguous()


def lowered(
    world: World,
    sites: dict[int, Site],
    number: int,
    member: int,
    weights: list[Tensor],
    args: Args,
    kwargs: Kwargs,
) -> Tensor:
    """Notes the site of this `number` in the graph. `weights` are this rank's slices."""

    def fetch(convention: Convention, tokens: Tensor, ids: Tensor) -> Tensor:
        if not all(isinstance(v, bool | int | str | None) for v in convention.constants.values()):
            raise NotOneGraph("its experts get other arguments than tokens, ids and weights")
        device = tokens.device.type
        rounds_to = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        sites[number] = Site(member, convention, rounds_to)
        if torch.is_grad_enabled() and any(t.requires_grad for t in (tokens, *weights)):
            return cast(Tensor, _Experts.apply(number, ids, tokens, *weights))
        return cast(Tensor, _forward(number, ids, [tokens, *weights], [])[0])

    experts, forward, _ = _running.members[member]
    return mix(experts.plan, world, fetch, forward, args, kwargs)


def running(sites: dict[int, Site]) -> AbstractContextManager[None]:
    return patched(_running, "sites", sites)


class _Experts(torch.autograd.Function):
    """Forward: their results. Backward: the gradients that their own graph gives."""

    @staticmethod
    def forward(ctx: Any, number: int, ids: Tensor, *inputs: Tensor) -> Tensor:
        ctx.needed = [n for n, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        results, receipt = _forward(number, ids, list(inputs), ctx.needed)
        ctx.save_for_backward(receipt, *inputs[1:])
        return cast(Tensor, results)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        receipt, *weights = ctx.saved_tensors
        found = dict(
            zip(ctx.needed, _backward(gradient, receipt, weights, ctx.needed), strict=True)
        )
        return None, None, *map(found.get, range(1 + len(weights)))


class _Tape:
    """Owns the experts' own autograd graph of one call, which holds no gathered weight.

    It hangs on the storage of a *receipt*, which the outer graph saves. So it is freed with that,
    also by a checkpoint, whose recompute makes another.
    """

    def __init__(self, at: Any) -> None:
        self.root: Any = None
        self.gradients: dict[int, Tensor] = {}  # by input
        self.weights: list[Tensor] = []  # only while a pass runs
        self._at = at

    def saving(self) -> Any:
        weights, at = self.weights, self._at  # and not `self`, which would make a cycle

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            for number, weight in enumerate(weights):
                if tensor is weight or tensor._base is weight:
                    geometry = geometry_of(at, tensor, weight)
                    return lambda: view_like(at, weights[number], geometry)
            return partial(Tensor.detach, tensor.detach())

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def _run_forward(
    number: int, ids: Tensor, inputs: list[Tensor], needed: list[int]
) -> tuple[Tensor, Tensor]:
    member, convention, rounds_to = _running.sites[number]
    experts, forward, slots = _running.members[member]
    tape, receipt = _Tape(experts.world.coords[0]), torch.zeros(1, device="cpu")
    with (
        _torch.with_autograd() if needed else nullcontext(),
        torch.set_grad_enabled(bool(needed)),
        torch.autocast(ids.device.type, rounds_to, enabled=rounds_to is not None),
        tape.saving(),
    ):
        tokens, *tape.weights[:] = (
            noting_gradient(value, ids.device, tape.gradients, n) if n in needed else value
            for n, value in enumerate(map(Tensor.detach, inputs))
        )
        found = iter(tape.weights)
        values = [next(found) if isinstance(t, Sharded) else t for *_, t in slots]
        results = experts.results(forward, convention, slots, tokens, ids.clone(), *values)
        results = results.to(tokens.dtype)
        tape.root = results.requires_grad and torch.autograd.graph.get_gradient_edge(results)
    tape.weights.clear()
    if results.shape[-1] != tokens.shape[-1]:
        raise ShardingError(
            f"sharding.compile: {experts.plan.name} returns {results.shape[-1]} features for"
            f" {tokens.shape[-1]}, which its block's graph does not expect. Leave that block out."
        )
    vars(receipt.untyped_storage())["tape"] = tape
    return results.detach().contiguous(), receipt


def _run_backward(
    gradient: Tensor, receipt: Tensor, weights: list[Tensor], needed: list[int]
) -> list[Tensor]:
    tape: _Tape = vars(receipt.untyped_storage())["tape"]
    tape.weights[:] = (weight.detach() for weight in weights)
    try:
        with _torch.with_autograd():
            torch.autograd.backward(tape.root, gradient, retain_graph=_torch.retains_graph())
    finally:
        tape.weights.clear()
    like = [gradient[:, 0], *weights]
    found = (
        tape.gradients.pop(n) if n in tape.gradients else torch.zeros_like(like[n]) for n in needed
    )
    return [one.contiguous() for one in found]


def _outline_forward(
    number: int, ids: Tensor, inputs: list[Tensor], needed: list[int]
) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(*ids.shape, inputs[0].shape[1]), torch.empty(1, device="cpu")


def _outline_backward(
    gradient: Tensor, receipt: Tensor, weights: list[Tensor], needed: list[int]
) -> list[Tensor]:
    like = [gradient[:, 0], *weights]
    return [like[n].new_empty(like[n].shape) for n in needed]


_forward = ordered_operator(
    "experts(int number, Tensor ids, Tensor[] inputs, int[] needed) -> (Tensor, Tensor)",
    _run_forward,
    _outline_forward,
)
_backward = ordered_operator(
    "experts_backward(Tensor gradient, Tensor receipt, Tensor[] weights, int[] needed) -> Tensor[]",
    _run_backward,
    _outline_backward,
)
