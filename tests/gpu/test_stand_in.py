"""The stand-in catches what CUDA and NCCL would not forgive: each fault is planted once."""

import pytest
import torch
import torch.distributed as dist

from shardtrain._torch import all_gather_single
from shardtrain.comm.algorithms import Native
from shardtrain.comm.real import RealWorld
from shardtrain.comm.world import Pending
from shardtrain.patching import patched
from tests.models import Stack, squared, vectors
from tests.ranks import on_stand_in
from tests.training import Task, own_device, train

pytestmark = on_stand_in


def leaves_a_tensor_on_the_host():
    train(lambda: Task(Stack(), lambda net, x: squared(net, x + torch.ones(6))), vectors, None)


def reads_a_gather_before_its_wait():
    with patched(RealWorld, "_pending", lambda self, works, result: Pending(result)):
        train(lambda: Task(Stack(), squared), vectors, None)


def reuses_a_reductions_buffer_before_its_wait():
    reduce_scatter = Native.reduce_scatter

    def and_clear(self, group, whole, sizes):
        started = reduce_scatter(self, group, whole, sizes)
        whole.zero_()
        return started

    with patched(Native, "reduce_scatter", and_clear):
        train(lambda: Task(Stack(), squared), vectors, None)


def touches_another_ranks_card():
    def loss(net, x):
        return squared(net, x) + x.to(f"cuda:{1 - dist.get_rank()}").sum().item()

    train(lambda: Task(Stack(), loss), vectors, None)


def error_of(fault):
    with pytest.raises(RuntimeError) as caught:
        fault()
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (leaves_a_tensor_on_the_host, "found cuda and cpu in aten::add"),
        (reads_a_gather_before_its_wait, "was read before its wait"),
        (reuses_a_reductions_buffer_before_its_wait, "was written before its wait, by aten::zero_"),
        (touches_another_ranks_card, "touched another rank's card"),
    ],
)
def test_a_planted_fault_is_caught(ranks, fault, words):
    assert all(words in error for error in ranks.alone(2, error_of, fault))


def races_with_copies():
    card, side, main = (
        torch.ones(4, device="cuda"),
        torch.cuda.Stream(),
        torch.cuda.current_stream(),
    )
    pinned = torch.zeros(4, pin_memory=True)
    assert pinned.is_pinned() and not torch.zeros(4).is_pinned()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="not waited for the kernels"):
        pinned.copy_(card, non_blocking=True)

    def copied(target, source):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        return side.record_event()

    arrived = copied(pinned, card)
    card.sum().item()  # a wait for another stream does not help
    assert pinned.isnan().all()
    with pytest.raises(RuntimeError, match="was written before its stream had waited"):
        card.zero_()
    arrived.synchronize()
    assert pinned.tolist() == [1] * 4

    sent = copied(card, pinned)
    with pytest.raises(RuntimeError, match="was read before its stream had waited"):
        card.sum()
    pinned.zero_()
    with pytest.raises(RuntimeError, match="Pinned memory was written before"):
        sent.synchronize()

    copied(pinned, card + 1)
    with pytest.raises(RuntimeError, match="freed before its stream had waited"):
        card.sum()
    torch.cuda.synchronize()


def test_a_race_with_a_copy_is_an_error_or_gives_nan(ranks):
    ranks(2, races_with_copies)


def breaks_nccls_rules():
    ones, rank = torch.ones(4, 4, device=own_device()), dist.get_rank()
    for call, words in [
        (lambda: dist.all_reduce(ones.cpu()), "device type cpu"),
        (lambda: dist.all_reduce(ones.T), "contiguous"),
        (lambda: dist.broadcast(ones.short(), 0), "not supported"),
        (lambda: all_gather_single(ones.repeat(2, 1).half(), ones), "same type"),
        (lambda: dist.all_reduce(ones[rank:]), "would pair"),
        (lambda: dist.all_reduce(ones) if rank else dist.broadcast(ones, 0), "would pair"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
            call()


def test_calls_that_nccl_refuses_or_garbles_are_errors(ranks):
    ranks.alone(2, breaks_nccls_rules)


def passes_round_a_ring():
    from tests.stand_in import cuda, nccl

    rank = dist.get_rank()
    own, received = torch.full((2,), rank, device=own_device()), torch.empty(2).to(own_device())
    own, following, before = own.float(), (rank + 1) % 3, (rank - 1) % 3
    batch = [dist.P2POp(dist.isend, own, following), dist.P2POp(dist.irecv, received, before)]
    [work] = dist.batch_isend_irecv(batch)
    with pytest.raises(RuntimeError, match="read before its wait"):
        received.sum()
    work.wait()
    assert received.tolist() == [before] * 2

    if rank == 0:  # tags mean nothing: only the order counts
        dist.send(own + 5, 1, tag=1), dist.send(own + 6, 1, tag=2)
    elif rank == 1:
        dist.recv(received, 0, tag=2), dist.recv(own, 0, tag=1)
        assert (received[0].item(), own[0].item()) == (5, 6)
    dist.barrier()

    nccl.patience = 0.5  # all send first, and so nobody receives
    for work in (dist.isend(own, following), dist.irecv(received, before)):
        work.wait()
    return cuda.stuck.is_set()


def test_sends_and_receives_pair_in_order_and_cross_only_in_a_batch(ranks):
    assert ranks.alone(3, passes_round_a_ring) == [True] * 3
