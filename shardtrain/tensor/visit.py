"""Ties gathered copies into autograd.

To autograd a gather is the identity: a whole gradient flows to a parameter of the same shape. So
`torch.autograd.grad`, hooks, second-order gradients and users' own Functions all mean what they
mean unsharded. An ordinary backward takes a short cut, and hands gradients straight to the
reduction, so that none stays whole for longer than its unit's backward.
"""

from typing import Any, cast

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.tensor.group import Group
from shardtrain.tensor.schedule import Schedule
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.slices import join_slices, take_slice


class Visit:
    """One gathered copy of a group, as tensors that autograd follows."""

    def __init__(self, group: Group, slices: list[Tensor]) -> None:
        with _torch.without_subclass_handlers():
            numbers = [n for n, tensor in enumerate(group.tensors) if tensor.requires_grad]
        self.slices = slices
        self.recorded: dict[int, Tensor] = {}
        self.used = not numbers
        if numbers:
            world = group.tensors[0].store.world
            token = _Reduce.apply(world.attached(_anchor), group, world.attached(Schedule))
            parameters = [group.tensors[number] for number in numbers]
            self._token, *values = _Gather.apply(token, group, numbers, slices, *parameters)
            self.recorded = dict(zip(numbers, values, strict=True))

    def join(self, output: Any) -> Any:
        """Make sure that the output's backward reaches the group, as it may on other ranks."""
        if self.used:
            return output
        leaves, structure = _torch.tree_flatten(output)
        tied = [
            n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad
        ]
        for number in tied:
            leaves[number] = _Tie.apply(leaves[number], self._token)
        return _torch.tree_unflatten(leaves, structure) if tied else output


def visit_of(group: Group, slices: list[Tensor]) -> Visit:
    if group.visit is None or group.visit.slices is not slices:
        group.visit = Visit(group, slices)
    return group.visit


def stand_for(value: Tensor, leaf: Sharded) -> Tensor:
    """A whole value whose gradient goes to `leaf`, for a leaf that is not a parameter."""
    return cast(Tensor, _StandFor.apply(leaf, [value]))


@torch.inference_mode(False)
def _anchor(world: World) -> Tensor:
    return torch.empty(0, device=world.device, requires_grad=True)


class _Reduce(torch.autograd.Function):
    """Runs after `_Gather`'s backward and after whatever that let reach the parameters."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, group: Group, schedule: Schedule) -> Tensor:
        ctx.group, ctx.schedule = group, schedule
        return torch.empty_like(anchor)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        ctx.schedule.leave_backward(ctx.group)
        return None, None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        group: Group,
        numbers: list[int],
        slices: list[Tensor],
        *parameters: Sharded,
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.numbers, ctx.reduce = group, numbers, token.grad_fn
        ctx.set_materialize_grads(False)
        return torch.empty_like(token), *(slices[number].detach() for number in numbers)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> Any:
        group = ctx.group
        world = group.tensors[0].store.world
        reduction, accumulating = world.attached(Schedule).reduction, _torch.will_run(ctx.reduce)
        passed_on: list[Tensor | None] = [None] * len(gradients)
        for place, (number, gradient) in enumerate(zip(ctx.numbers, gradients, strict=True)):
            if gradient is None:
                continue
            parameter = group.tensors[number]
            with _torch.without_subclass_handlers():
                hooked = parameter.has_hooks and parameter._backward_hooks
                trainable = parameter.requires_grad
            if hooked or not accumulating:
                store = parameter.store
                if (cut := store.layout.cut) is not None:
                    gradient = join_slices(
                        gradient, world, cut, cut.dim, f"the gradient of {store.name}"
                    )
                passed_on[place] = gradient
            elif trainable:
                reduction.receive(group, number, gradient)
        # A real tensor keeps `_Reduce` on this device's autograd thread, in order with the rest.
        return (
            torch.empty(0, dtype=world.attached(_anchor).dtype, device=world.device),
            None,
            None,
            None,
            *passed_on,
        )


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor) -> Tensor:
        ctx.nothing = torch.empty_like(token)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, ctx.nothing


class _StandFor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Sharded, value: list[Tensor]) -> Tensor:
        return value[0].view_as(value[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


def _collect(parameter: Sharded) -> None:
    """Take the whole gradient that autograd has just accumulated on a parameter."""
    with _torch.without_subclass_handlers():
        gradient, parameter.grad = parameter.grad, None
    if gradient is None:
        return
    if isinstance(gradient, Sharded):
        gradient = gradient[...]
    store = parameter.store
    if (cut := store.layout.cut) is not None:
        gradient = take_slice(gradient.to_dense(), store.world, cut, cut.dim, store.name)
    group, number = store.slot or (Group(store.name, [parameter], lone=True), 0)
    schedule = store.world.attached(Schedule)
    schedule.open_backward()
    schedule.reduction.receive(group, number, gradient)


def _collect_gradients_of(parameter: Sharded) -> None:
    with _torch.without_subclass_handlers():
        if parameter.is_floating_point() or parameter.is_complex():
            # Torch takes hooks only from trainable tensors, and this one may be unfrozen later.
            trainable, parameter.requires_grad = parameter.requires_grad, True
            Tensor.register_post_accumulate_grad_hook(parameter, _collect)
            parameter.requires_grad = trainable


Sharded.on_becoming_parameter = _collect_gradients_of
