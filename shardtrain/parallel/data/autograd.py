"""Ties gathered copies into autograd.

To autograd a gather is the identity: a whole gradient flows to a parameter of the same shape. So
`torch.autograd.grad`, hooks, second-order gradients and users' own Functions all mean what they
mean unsharded. An ordinary backward takes a short cut, and hands gradients straight to the
reduction, so that none stays whole for longer than its unit's backward.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, cast

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.parallel.data.group import ParamGroup
from shardtrain.parallel.data.scheduler import UnshardScheduler
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.slices import join_slices, take_slice


class Visit:
    """One gathered copy of a group, as tensors that autograd follows."""

    def __init__(self, group: ParamGroup, slices: list[Tensor]) -> None:
        with _torch.without_subclass_handlers():
            numbers = [n for n, tensor in enumerate(group.tensors) if tensor.requires_grad]
        self.slices = slices
        world = group.tensors[0].shard.world
        tensors = group.tensors
        rounded = [n for n in numbers if slices[n].dtype != tensors[n].shard.local.dtype]
        with _torch.outside_transforms():
            outputs = [slices[number].detach() for number in numbers]
            outputs += [
                slices[n].new_empty((), dtype=torch.float32).expand(slices[n].shape)
                for n in rounded
            ]
            token = _Reduce.apply(world.attached(_anchor), group, world.attached(UnshardScheduler))
            parameters = [tensors[number] for number in numbers]
            self._token, *values = _Gather.apply(
                token, group, numbers + rounded, outputs, *parameters
            )
        self.recorded: dict[int, Tensor] = dict(zip(numbers, values, strict=False))
        self._exact_sums: dict[int, Tensor] = dict(
            zip(rounded, values[len(numbers) :], strict=True)
        )
        self._used: set[int] = set()

    def use(self, number: int) -> Tensor:
        """A rounded weight's later uses add their gradients in float32, as they do unsharded."""
        if number in self._exact_sums:
            if number in self._used:
                return stand_for(self.slices[number], self._exact_sums[number])
            self._used.add(number)
        return self.recorded[number]

    def join(self, output: Any) -> Any:
        """Make sure that the output's backward reaches the group, as it may on other ranks."""
        first = _first_recorded(output)
        if first is None or _torch.is_transformed(first) or _leads_to(first, self._token.grad_fn):
            return output

        def tied(tensor: Tensor) -> Any:
            return _Tie.apply(tensor, self._token) if tensor.requires_grad else tensor

        return apply_to_collection(output, Tensor, tied, allow_frozen=True)


def _first_recorded(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.requires_grad else None
    if is_dataclass(value) and not isinstance(value, Mapping | type):
        value = [getattr(value, field.name, None) for field in fields(value)]
    items = value.values() if isinstance(value, Mapping) else value
    found = map(_first_recorded, items) if isinstance(value, Mapping | list | tuple) else ()
    return next((tensor for tensor in found if tensor is not None), None)


def _leads_to(tensor: Tensor, goal: Any) -> bool:
    """Breadth first, as a unit's last layer is usually close, and only among later nodes."""
    earliest, nodes, seen = _torch.order_of(goal), deque([tensor.grad_fn]), set()
    while nodes:
        node = nodes.popleft()
        if node is goal:
            return True
        if node is not None and node not in seen and _torch.order_of(node) > earliest:
            seen.add(node)
            nodes.extend(earlier for earlier, _ in node.next_functions)
    return False


def visit_of(group: ParamGroup, slices: list[Tensor]) -> Visit:
    if group.visit is None or group.visit.slices is not slices:
        group.visit = Visit(group, slices)
    return group.visit


def stand_for(value: Tensor, target: Tensor) -> Tensor:
    """These values, with their gradient going to `target`."""
    return cast(Tensor, _StandFor.apply(target, [value]))


@torch.inference_mode(False)
def _anchor(world: World) -> Tensor:
    return torch.empty(0, device=world.device, requires_grad=True)


class _Reduce(torch.autograd.Function):
    """Runs after `_Gather`'s backward and after whatever that let reach the parameters."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, group: ParamGroup, schedule: UnshardScheduler) -> Tensor:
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
        group: ParamGroup,
        numbers: list[int],
        outputs: list[Tensor],
        *parameters: Sharded,
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.numbers, ctx.reduce = group, numbers, token.grad_fn
        ctx.set_materialize_grads(False)
        return torch.empty_like(token), *outputs

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> Any:
        group = ctx.group
        world = group.tensors[0].shard.world
        reduction, accumulating = (
            world.attached(UnshardScheduler).reduction,
            _torch.will_run(ctx.reduce),
        )
        passed_on: dict[int, Tensor | None] = dict.fromkeys(ctx.numbers)
        for number, gradient in zip(ctx.numbers, gradients, strict=True):
            if gradient is None:
                continue
            parameter = group.tensors[number]
            with _torch.without_subclass_handlers():
                hooked = parameter.has_hooks and (
                    parameter.node_is_watched or parameter._backward_hooks
                )
                trainable = parameter.requires_grad
            if hooked or not accumulating:
                shard = parameter.shard
                if (cut := shard.layout.cut) is not None:
                    gradient = join_slices(
                        gradient, world, cut, cut.dim, f"the gradient of {shard.name}"
                    )
                earlier = passed_on[number]
                passed_on[number] = gradient if earlier is None else earlier + gradient
            elif trainable:
                reduction.receive(group, number, gradient)
        # A real tensor keeps `_Reduce` on this device's autograd thread, in order with the rest.
        nothing = torch.empty(0, dtype=world.attached(_anchor).dtype, device=world.device)
        return nothing, None, None, None, *passed_on.values()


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
    def forward(ctx: Any, target: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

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
    shard = parameter.shard
    if (cut := shard.layout.cut) is not None:
        gradient = take_slice(gradient.to_dense(), shard.world, cut, cut.dim, shard.name)
    group, number = shard.slot or (ParamGroup(shard.name, [parameter], lone=True), 0)
    schedule = shard.world.attached(UnshardScheduler)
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
