"""One micro-batch's tensors on their way to the next stage, and their gradients' way back."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from shardtrain.comm.world import Pending, World
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline.forms import Form

FORWARD, BACKWARD = 1, -1


class MicroBatch:
    """Owns what one forward has sent and received, until its backward has run on this stage.

    Transfers are numbered alike on all stages. Gradients go back in that order, for those that
    the loss needs.
    """

    def __init__(self, world: World) -> None:
        self.needed: frozenset[int] = frozenset()
        self.sent: dict[int, Tensor] = {}
        self.sends: list[Pending[Tensor]] = []
        self.versions: list[int] = []  # of the weights, after the forward
        self.from_loss: Callable[[], object] | None = None  # the last stage's backward
        self._world, self._stage = world, world.coords[0].pipeline
        self._received: dict[int, tuple[str, Form]] = {}
        self._gradients: dict[int, Tensor] = {}
        self._count = 0

    def transfer(
        self, local: Tensor | None, form: Form, source: int, what: str
    ) -> tuple[Tensor | None, int]:
        """From `source` to the stage after it. Returns what this stage then has, and the number."""
        world, number = self._world, self._count
        self._count += 1
        world.agree(f"sending {what} to stage {source + 1}", "pipeline")
        with torch.set_grad_enabled(form.requires_grad):
            if self._stage == source:
                assert local is not None
                sent = packed(local, world)
                self.sends.append(world.send_to_stage(sent.detach(), FORWARD))
                if form.requires_grad:
                    self.sent[number] = sent
            elif self._stage == source + 1:
                local = unpacked(world.receive_from_stage(room(form, world), FORWARD).wait(), form)
                if form.requires_grad:
                    self._received[number] = what, form
                    anchor = torch.empty(0, device=world.device, requires_grad=True)
                    local = _Received.apply(anchor, [local], self._gradients, number)
        return local, number

    def backward(self) -> list[Pending[Tensor]]:
        """Returns the sends that it has started."""
        world = self._world
        roots = [tensor for number, tensor in self.sent.items() if number in self.needed]
        arriving = [world.receive_from_stage(torch.empty_like(root), BACKWARD) for root in roots]
        if roots:
            torch.autograd.backward(roots, [gradient.wait() for gradient in arriving])
        elif self.from_loss is not None:
            self.from_loss()
        for number in self._gradients.keys() - self.needed:
            raise ShardingError(
                f"A gradient reaches {self._received[number][0]} on pipeline stage {self._stage} by"
                " a way that the stage before it cannot see, as through a module's attribute. Pass"
                " the tensor to its block as an argument."
            )
        return [
            world.send_to_stage(self._gradient(number, form), BACKWARD)
            for number, (_, form) in self._received.items()
            if number in self.needed
        ]

    def _gradient(self, number: int, form: Form) -> Tensor:
        gradient = self._gradients.pop(number, None)
        if gradient is None:  # a block has ignored this input
            return room(form, self._world).zero_()
        return gradient.detach().to_dense().to(self._world.device).contiguous()


def room(form: Form, world: World) -> Tensor:
    return torch.empty(form.shape, dtype=form.dtype, device=world.device)


def packed(tensor: Tensor, world: World) -> Tensor:
    """A plain copy that can travel. Indexing gathers a sharded one."""
    whole = tensor if type(tensor) is Tensor else tensor[...]
    return whole.to(world.device, copy=True, memory_format=torch.contiguous_format)


def unpacked(tensor: Tensor, form: Form) -> Tensor:
    return tensor if tensor.device.type == form.device else tensor.to(form.device)


class _Received(torch.autograd.Function):
    """Forward: what has arrived. Backward: keeps its gradient for the stage that sent it."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, arrived: list[Tensor], gradients: dict[int, Tensor], number: int
    ) -> Tensor:
        ctx.gradients, ctx.number = gradients, number
        return arrived.pop()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        earlier = cast("Tensor | None", ctx.gradients.get(ctx.number))
        ctx.gradients[ctx.number] = gradient if earlier is None else earlier + gradient
        return None, None, None, None
