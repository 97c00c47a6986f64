"""One micro-batch's way through one chunk: what it receives and sends, and their gradients."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import Pending, World
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline.forms import Form, Modes, modes
from shardtrain.parallel.pipeline.placeholder import Cell
from shardtrain.tensor.activation import plain
from shardtrain.tensor.stand_for import noting_gradient

FORWARD, BACKWARD = 1, -1


class Pass:
    """Owns what one forward through a chunk has sent and received, until its backward has run.

    Transfers are numbered alike on all stages. Gradients go back in that order, for those that
    the loss needs. A *queued* pass does its work after the step has returned, when its turn comes.
    """

    def __init__(self, world: World, *, is_queued: bool) -> None:
        self.is_queued = is_queued
        self.sent: dict[int, Tensor] = {}
        self._world = world
        self._queue: deque[tuple[Callable[[], object], Modes]] = deque()
        self._sends: list[Pending[Tensor]] = []
        self._received: dict[int, tuple[str, Form]] = {}
        self._gradients: dict[int, Tensor] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    def do(self, work: Callable[[], object]) -> None:
        if self.is_queued:
            self._queue.append((work, modes(self._world.device)))
        else:
            work()

    def run_queue(self) -> None:
        while self._queue:
            work, then = self._queue.popleft()
            with ExitStack() as stack:
                if then != (now := modes(self._world.device)):
                    _enter_modes(stack, then, now)
                work()

    def send(self, cell: Cell, form: Form, number: int) -> None:
        self.do(partial(self._send, cell, form, number))

    def _send(self, cell: Cell, form: Form, number: int) -> None:
        assert cell.tensor is not None
        with torch.set_grad_enabled(form.requires_grad):
            sent = packed(cell.tensor, self._world)
        self._sends.append(self._world.send_to_stage(sent.detach(), FORWARD))
        if form.requires_grad:
            self.sent[number] = sent

    def receive(self, form: Form, number: int, what: str) -> Cell:
        self.do(partial(self._receive, cell := Cell(), form, number, what))
        return cell

    def _receive(self, cell: Cell, form: Form, number: int, what: str) -> None:
        world = self._world
        cell.tensor = unpacked(world.receive_from_stage(room(form, world), FORWARD).wait(), form)
        if form.requires_grad:
            self._received[number] = what, form
            with torch.enable_grad():
                cell.tensor = noting_gradient(cell.tensor, world.device, self._gradients, number)

    def finish_sending(self) -> None:
        while self._sends:
            self._sends.pop(0).wait()

    def backward(
        self, needed: frozenset[int], from_loss: Callable[[], object] | None
    ) -> list[Pending[Tensor]]:
        """Returns the sends that it has started."""
        world = self._world
        roots = [tensor for number, tensor in self.sent.items() if number in needed]
        arriving = [world.receive_from_stage(torch.empty_like(root), BACKWARD) for root in roots]
        self.finish_sending()  # the next chunk's forward comes before this in any schedule
        if roots:
            torch.autograd.backward(roots, [gradient.wait() for gradient in arriving])
        elif from_loss is not None:
            from_loss()
        for number in self._gradients.keys() - needed:
            raise ShardingError(
                f"A gradient reaches {self._received[number][0]} on pipeline stage"
                f" {world.coords[0].pipeline} by a way that the stage before it cannot see, as"
                " through a module's attribute. Pass the tensor to its block as an argument."
            )
        return [
            world.send_to_stage(self._gradient(number, form), BACKWARD)
            for number, (_, form) in self._received.items()
            if number in needed
        ]

    def _gradient(self, number: int, form: Form) -> Tensor:
        gradient = self._gradients.pop(number, None)
        if gradient is None:  # a block has ignored this input
            return room(form, self._world).zero_()
        return gradient.detach().to_dense().to(self._world.device).contiguous()


def _enter_modes(stack: ExitStack, wanted: Modes, now: Modes) -> None:
    stack.enter_context(torch.set_grad_enabled(wanted.grad_enabled))
    stack.callback(torch.set_default_dtype, now.default_dtype)
    torch.set_default_dtype(wanted.default_dtype)
    for device, dtype in set(wanted.casts) - set(now.casts):
        stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))


def room(form: Form, world: World) -> Tensor:
    return torch.empty(form.shape, dtype=form.dtype, device=world.device)


def packed(tensor: Tensor, world: World) -> Tensor:
    """A plain copy that can travel. Indexing gathers a sharded one."""
    whole = tensor if _torch.is_plain(tensor) else plain(tensor)[...]
    return whole.to(world.device, copy=True, memory_format=torch.contiguous_format)


def unpacked(tensor: Tensor, form: Form) -> Tensor:
    return tensor if tensor.device.type == form.device else tensor.to(form.device)
