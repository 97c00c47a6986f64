"""A user's `torch.compile` around a whole step never traces the code in which ranks wait.

That code shares state with threads, so a traced copy of it can wait for ever.
"""

from functools import partial
from pathlib import Path

import torch

from shardtrain import comm, full_state_dict
from tests.models import Stack, squared, vectors
from tests.ranks import on_gloo
from tests.strategy import fabric_loops as loops
from tests.training import Task, ddp_state, train

pytestmark = on_gloo
compiled = partial(torch.compile, backend="eager")


def uncompiled(function):
    return function


def assert_no_waiting_was_traced():
    traced = [code() for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    assert __file__ in {code.co_filename for code in traced}
    folder = Path(comm.__file__).parent
    assert not [code for code in traced if Path(code.co_filename).parent == folder]


def with_a_penalty(net, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x)
    return squared(net, x) * (1 + slope.square().mean())


class Manual(Task):
    def __init__(self, wrap):
        super().__init__(Stack(), with_a_penalty)
        self.automatic_optimization, self.whole_step = False, wrap(Manual.step)

    def training_step(self, batch, index):
        self.whole_step(self, batch)

    def step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = self.loss(self.net, batch)
        self.log("loss", loss, sync_dist=True)
        self.manual_backward(loss + 0.1 * self.all_gather(loss, sync_grads=True).square().sum())
        self.clip_gradients(optimizer, 1.0)
        optimizer.step()


def under_the_trainer():
    expected = ddp_state(partial(Manual, uncompiled), vectors)
    torch.compiler.reset()
    module = train(partial(Manual, compiled), vectors, None)
    torch.testing.assert_close(full_state_dict(module), expected)
    assert_no_waiting_was_traced()


def test_a_compiled_training_step_equals_ddp(ranks):
    ranks(2, under_the_trainer)


def loop(wrap, fabric, data):
    model, optimizer = loops.set_up(fabric)

    @wrap
    def step(x):
        with fabric.no_backward_sync(model):
            fabric.backward(loss := squared(model, x))
        fabric.barrier()
        scale = fabric.all_reduce(loss.detach()) + fabric.broadcast(fabric.global_rank + 1)
        fabric.backward(scale * squared(model, x + 1))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

    for index in range(loops.STEPS):
        step(data(index))
    return [model]


def under_fabric():
    expected = loops.weights_after(partial(loop, uncompiled), loops.ddp())
    torch.compiler.reset()
    found = loops.weights_after(partial(loop, compiled), {"defer_reduce": True})
    torch.testing.assert_close(found, expected)
    assert_no_waiting_was_traced()


def test_a_compiled_fabric_step_equals_ddp(ranks):
    ranks(2, under_fabric)
