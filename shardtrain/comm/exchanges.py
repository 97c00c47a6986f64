"""Code of one rank whose shapes depend on its data, with all-to-alls that autograd follows.

Such a *program* is a generator. It yields each exchange, and gets what arrives. Simulated ranks run
theirs in turns on plain tensors, so only a program's arguments and results must have equal shapes.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardtrain import _torch
from shardtrain.comm.simulated import SimulatedWorld
from shardtrain.comm.world import World, concatenated
from shardtrain.plan.mesh import Axis


class Exchange(NamedTuple):
    """`sent[i]` rows go to member `i`, which sends `received[i]` here."""

    rows: Tensor
    axis: Axis
    tag: str
    sent: Sequence[int]
    received: Sequence[int]


Results = tuple[Tensor, ...]
Program = Generator[Exchange, Tensor, Results]


def run_program(world: World, program: Callable[..., Program], *tensors: Tensor) -> Results:
    """What `program(coord, *tensors)` returns on each rank."""
    if isinstance(world, SimulatedWorld):
        return cast(Results, _InTurns.apply(world, program, torch.is_grad_enabled(), *tensors))
    running, arrived = program(world.coords[0], *tensors), None
    while isinstance(exchange := _advance(running, arrived), Exchange):
        arrived = exchange.rows
        if world.mesh.size(exchange.axis) > 1:
            arrived = _AllToAll.apply(world, *exchange)
        del exchange
    return exchange


def _advance(running: Program, arrived: Tensor | None) -> Exchange | Results:
    try:
        return running.send(cast(Tensor, arrived))
    except StopIteration as end:
        return cast(Results, end.value)


class _AllToAll(torch.autograd.Function):
    """Forward: rows to their members. Backward: their gradients the other way."""

    @staticmethod
    def forward(ctx: Any, world: World, *arguments: Any) -> Tensor:
        rows, axis, tag, sent, received = arguments
        ctx.world, ctx.way_back = world, (axis, type(tag)(f"{tag}, in backward"), received, sent)
        return world.all_to_all(rows.contiguous(), axis, tag, sent, received).wait()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, _AllToAll.apply(ctx.world, gradient, *ctx.way_back), None, None, None, None


class _InTurns(torch.autograd.Function):
    """Forward: every simulated rank's program. Backward: through the one graph that spans them."""

    @staticmethod
    def forward(
        ctx: Any,
        world: SimulatedWorld,
        program: Callable[..., Program],
        records: bool,
        *tensors: Tensor,
    ) -> Results:
        by_tensor = [world.split(tensor) for tensor in tensors]
        # A checkpoint around it could not recompute this graph from inside its backward.
        saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with _torch.without_modes(), torch.set_grad_enabled(records), saving:
            inputs = [
                [own.detach().requires_grad_(records and needed) for own in by_rank]
                for by_rank, needed in zip(by_tensor, ctx.needs_input_grad[3:], strict=True)
            ]
            programs = [program(*own) for own in zip(world.coords, *inputs, strict=True)]
            steps = [_advance(running, None) for running in programs]
            while isinstance(steps[0], Exchange):
                arrived = _exchanged(world, cast(list[Exchange], steps))
                steps = list(map(_advance, programs, arrived))
            outputs = [list(by_rank) for by_rank in zip(*steps, strict=True)]
            results = tuple(map(world.join, outputs))
        ctx.graph = world, inputs, outputs
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        world, inputs, outputs = ctx.graph
        by_output = [world.split(gradient) for gradient in gradients]
        with _torch.without_modes():
            pairs = [
                (own, gradient)
                for by_rank in zip(outputs, by_output, strict=True)
                for own, gradient in zip(*by_rank, strict=True)
                if gradient is not None and own.requires_grad
            ]
            if pairs:
                roots, given = zip(*pairs, strict=True)
                torch.autograd.backward(roots, given, retain_graph=True)
            return None, None, None, *(_take_gradient(world, by_rank) for by_rank in inputs)


def _exchanged(world: SimulatedWorld, exchanges: list[Exchange]) -> list[Tensor]:
    arrived = {}
    for group in world.groups(exchanges[0].axis):
        parts = [
            exchanges[rank].rows.split_with_sizes(list(exchanges[rank].sent)) for rank in group
        ]
        for rank, own in zip(group, zip(*parts, strict=True), strict=True):
            assert list(map(len, own)) == list(exchanges[rank].received)
            arrived[rank] = concatenated(own)
    return [arrived[rank] for rank in range(len(exchanges))]


def _take_gradient(world: SimulatedWorld, leaves: list[Tensor]) -> Tensor | None:
    if all(leaf.grad is None for leaf in leaves):
        return None
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return cast(Tensor, world.join(gradients))
