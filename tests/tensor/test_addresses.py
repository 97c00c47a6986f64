"""No address that is handed out is unsafe to follow, or loses a write."""

import ctypes
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import optim

from shardtrain import ShardingError, full_state_dict, gathered
from tests.models import Block, Stack, squared, vectors
from tests.ranks import on_cpu_ranks
from tests.simulation import shard
from tests.strategy.test_layouts import MLP
from tests.tensor.support import LAYOUTS, Silence, assert_same, parameter, plain
from tests.training import Task, assert_equals_ddp, noting, train, world_of

pytestmark = on_cpu_ranks  # where the host can follow an address


def floats_at(address, count):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (count,))


WAYS_IN = {
    "data_ptr": lambda p: floats_at(p.data_ptr(), 35),
    "as an int": lambda p: floats_at(int(p.data_ptr()), 35),
    "of .data": lambda p: floats_at(p.data.data_ptr() + 4, 34),
    "of a view that is dropped": lambda p: floats_at(p.detach()[1:].data_ptr(), 28),
    "of the storage": lambda p: floats_at(p.untyped_storage().data_ptr(), 35),
    "dlpack": lambda p: np.from_dlpack(p.detach()),
}


def writes_arrive(layout):
    for name, way_in in WAYS_IN.items():
        p, expected = parameter(layout), plain()
        for tensor in (p, expected):
            memory = way_in(tensor).reshape(-1)
            torch.empty(64).fill_(-1)  # would take the place of memory that had been freed
            memory *= 2
            tensor.detach().add_(1)
        with noting(name):
            assert_same(p, expected)
        for tensor in (p, expected):
            kept = tensor.detach()[1:]
            way_in(tensor).reshape(-1)[:] += 3
            kept.mul_(2)
        with noting(f"{name}, and then a view from before"):
            assert_same(p, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_native_code_reads_is_whole_and_what_it_writes_arrives(ranks, layout):
    ranks(3, writes_arrive, layout)


def compares_without_gathering():
    net = Stack()
    shard(net, None, world_of())
    weight, bias = net.head.parameters()
    with Silence():
        assert len({p.data_ptr() for p in (weight, weight.data, bias)}) == 2
        assert weight.untyped_storage().data_ptr() != bias.untyped_storage().data_ptr()
        assert weight.untyped_storage().nbytes() == 3 * 6 * 4
        with pytest.raises(TypeError):
            ctypes.c_void_p(weight.data_ptr())
        with pytest.raises(ShardingError, match=r"head\.weight is sharded.*local_shards"):
            weight.untyped_storage().fill_(0)
        with torch._C.DisableTorchFunctionSubclass(), pytest.raises(RuntimeError, match="pointer"):
            weight.data_ptr()  # as a C++ extension asks
    safetensors.torch.save_file(net.state_dict(), file := f"{dist.get_rank()}.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(file), dict(full_state_dict(net)))
    with gathered(net):
        floats_at(bias.data_ptr(), 3)[:] = 5
    assert_same(bias, torch.full((3,), 5.0))


def test_addresses_compare_for_free_and_safetensors_writes_the_whole_weights(ranks):
    ranks(2, compares_without_gathering)


class WritesInItsForward(Block):
    def forward(self, x):
        floats_at(self.up.weight.data_ptr(), 60)[::7] *= 0.9
        floats_at(self.norm.bias.data_ptr(), 6)[:] += 0.01
        return super().forward(x)


class Stepping(optim.Optimizer):
    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})
        self.weights, self.steps = self.param_groups[0]["params"], 0
        self.prepare()

    def prepare(self):
        pass

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.steps += 1
        for p in self.param_groups[0]["params"]:
            self.update(p)
        return loss


class ThroughPointers(Stepping):
    def update(self, p):
        state = self.state[p].setdefault("momentum", torch.zeros_like(p))
        weight, gradient, momentum = (
            floats_at(ctypes.c_void_p(t.data_ptr()), p.numel()) for t in (p, p.grad, state)
        )
        momentum[:] = 0.5 * momentum + gradient
        weight -= 0.1 * momentum


class KeyedByAddress(Stepping):
    def prepare(self):
        self.counts = {p.data_ptr(): 0 for p in self.weights}

    def update(self, p):
        self.counts[p.data_ptr()] += 1
        p.sub_(p.grad, alpha=0.1 * self.counts[p.data_ptr()])


class UncountedWrites(Stepping):
    def update(self, p):
        flat = p.view(-1)
        with torch.autograd._unsafe_preserve_version_counter(flat), torch._C.DisableTorchFunction():
            flat.sub_(self.gradients[p], alpha=0.1)  # as a C++ extension does

    def step(self, closure):
        loss = closure()
        self.gradients = {p: p.grad[...].flatten().clone() for p in self.weights}
        super().step()
        return loss


class Rebinds(Stepping):
    def update(self, p):
        p.data = p.data - 0.1 * p.grad


class SkipsItsFirstSteps(Stepping):
    def update(self, p):
        if self.steps > 2:
            p.sub_(p.grad, alpha=0.1)


class Accumulates(Stepping):
    def update(self, p):
        self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad)
        if self.steps == 36:
            p.sub_(self.state[p]["sum"], alpha=0.01)


class WritesAViewAndThenTheWeight(Stepping):
    def update(self, p):
        p.view(-1).sub_(p.grad.view(-1), alpha=0.1)
        p.mul_(0.9)


class StepsByItself(Task):
    """So the step runs inside the root unit."""

    def __init__(self, optimizer, wrap=lambda step: step):
        super().__init__(Stack(), squared, optimizer)
        self.automatic_optimization, self.wrap = False, wrap

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss := squared(self.net, batch))
        self.wrap(lambda: optimizer.optimizer.step())()
        return loss.detach()


def steps_by_itself():
    for kind in (WritesAViewAndThenTheWeight, ThroughPointers):
        assert_equals_ddp(partial(StepsByItself, kind), vectors, None)
    compiled = partial(torch.compile, backend="eager")
    assert_equals_ddp(partial(StepsByItself, optim.Adafactor, compiled), vectors, None)


def test_manual_optimization_equals_ddp_however_the_optimizer_writes(ranks):
    ranks(2, steps_by_itself)


def accumulates():
    found, expected = (
        full_state_dict(train(lambda: Task(Stack(), squared, Accumulates), vectors, way, steps=36))
        for way in (None, "ddp")
    )
    torch.testing.assert_close(found, expected)


def test_an_optimizer_may_accumulate_by_itself_for_long(ranks):
    ranks(2, accumulates)


def equals_ddp(block, optimizer, *shardings):
    assert_equals_ddp(lambda: Task(Stack(block), squared, optimizer), vectors, *shardings)


@pytest.mark.parametrize("sharding", [None, {"mesh": {"tensor": 2}, "rules": MLP}])
def test_a_kernel_that_writes_weights_in_a_forward_equals_ddp(ranks, sharding):
    ranks(2, equals_ddp, WritesInItsForward, None, sharding)


@pytest.mark.parametrize(
    "kind", [ThroughPointers, KeyedByAddress, UncountedWrites, SkipsItsFirstSteps]
)
def test_an_optimizer_equals_ddp_however_it_writes(ranks, kind):
    ranks(2, equals_ddp, Block, kind)


def test_an_optimizer_on_shards_may_assign_to_data(ranks):
    ranks(2, equals_ddp, Block, Rebinds, None, {"elementwise_optimizers": [f"{__name__}.Rebinds"]})


class OwnFlatBuffer(Stepping):
    def prepare(self):
        self.flat = {p: p.detach().flatten().clone() for p in self.weights}
        for p, flat in self.flat.items():
            p.data = flat.view_as(p)

    def update(self, p):
        self.flat[p].sub_(p.grad.flatten(), alpha=0.1)


class AlsoDecays(OwnFlatBuffer):
    def update(self, p):
        p.mul_(0.99)
        super().update(p)


class WritesACopy(Stepping):
    def update(self, p):
        p.view(-1).clone().sub_(p.grad.view(-1))


class KeepsOldArrays(Stepping):
    def prepare(self):
        self.arrays = {p: p.detach().numpy().copy() for p in self.weights}

    def update(self, p):
        self.arrays[p] -= p.grad.numpy()


def steps_until_refused(kind, steps):
    module = Task(Stack(), squared, kind)
    with pytest.raises(ShardingError, match=rf"{kind.__name__} .* net\.first\.weight.*copy_"):
        train(lambda: module, vectors, None, steps=steps)
    return module.trainer.optimizers[0].steps


@pytest.mark.parametrize(
    ("kind", "steps", "refused_in"),
    [
        (OwnFlatBuffer, 3, 1),
        (AlsoDecays, 3, 1),
        (WritesACopy, 3, 1),
        (KeepsOldArrays, 3, 3),
        (KeepsOldArrays, 40, 32),
    ],
)
def test_an_optimizer_whose_writes_cannot_arrive_is_an_error(ranks, kind, steps, refused_in):
    assert ranks(2, steps_until_refused, kind, steps) == [refused_in] * 2


def has_nothing_to_write():
    train(lambda: Task(Stack(), squared, lambda ps: WritesACopy(ps, lr=0)), vectors, None)
    module = train(
        lambda: Task(Stack(), lambda net, x: net(x).sum() * 0, WritesACopy), vectors, None
    )
    return module.trainer.global_step


def test_a_step_without_rate_or_gradient_is_no_error(ranks):
    assert ranks(2, has_nothing_to_write) == [3, 3]
