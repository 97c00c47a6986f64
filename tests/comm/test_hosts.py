"""The hosts' tree on real sockets, and how it grows with the ranks."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import lightning.pytorch as pl
import psutil
import pytest
import torch.distributed as dist

from shardtrain import ShardedStrategy
from shardtrain.comm.hosts import trees_of
from shardtrain.comm.links import Links
from shardtrain.comm.tree import Channel, LostRank, Tree
from shardtrain.plan.mesh import Mesh
from tests.models import Stack, squared, vectors
from tests.ranks import on_stand_in
from tests.training import Task, batches, quiet_trainer


class CountingRounds(Links):
    """Each message carries the length of the longest chain of messages that led to it."""

    rounds = 0

    def send(self, neighbour, channel, message):
        super().send(neighbour, "timed", (self.rounds + 1, channel, message))

    def hear(self, sender, timed):
        rounds, channel, message = timed
        self.rounds = max(self.rounds, rounds)
        self.handlers[channel](sender, message)


@contextmanager
def connected(size):
    store = dist.HashStore()

    def connect(rank):
        tree = Tree(range(size), rank)
        links = CountingRounds(store, rank, tree.neighbours, timedelta(seconds=60))
        links.handlers["timed"] = links.hear
        channel = Channel(links, tree, "test")
        links.start()
        return links, channel

    with ThreadPoolExecutor(size) as threads:
        links, channels = zip(*threads.map(connect, range(size)), strict=True)
    yield links, channels
    for own in links:
        own.close()


@pytest.mark.parametrize("size", [2, 3, 4, 8, 16])
def test_a_sum_takes_twice_the_logarithm_in_rounds(size):
    with connected(size) as (links, channels):
        sums = [one.start({"all": rank, rank: b"own"}) for rank, one in enumerate(channels)]
        expected = {"all": sum(range(size)), **dict.fromkeys(range(size), b"own")}
        assert [total.result(60) for total in sums] == [expected] * size
        assert max(own.rounds for own in links) == 2 * int(math.log2(size))


def test_16384_ranks_have_three_connections_and_six_with_tensor_peers():
    for mesh, most in [(Mesh(shard=16384), 3), (Mesh(shard=2048, tensor=8), 6)]:
        trees = [trees_of(mesh, rank) for rank in range(mesh.size())]
        neighbours = [{n for tree in own.values() for n in tree.neighbours} for own in trees]
        assert max(map(len, neighbours)) <= most
        assert all(rank in neighbours[n] for rank, own in enumerate(neighbours) for n in own)
        rank, depth = mesh.size() - 1, 0
        while (rank := trees[rank]["world"].parent) is not None:
            depth += 1
        assert depth == 14


def test_an_optional_exchange_ends_whoever_skips_it():
    with connected(5) as (_, channels):
        for asking in itertools.product([True, False], repeat=5):
            answers = [
                one.start({"n": 1}, optional=True) if asks else one.skip()
                for one, asks in zip(channels, asking, strict=True)
            ]
            expected = {"n": 5} if all(asking) else None
            assert all(answer.result(60) == expected for answer in filter(None, answers))


def test_an_exchange_that_needs_a_lost_rank_names_it():
    with connected(3) as (links, channels):
        links[2].close()
        with pytest.raises(LostRank, match="2"):
            channels[0].start({}).result(60)


def test_a_fault_on_the_links_thread_is_reported_and_the_thread_goes_on():
    with connected(2) as (links, channels):
        links[0].on_fault = (faults := []).append
        links[0].call(lambda: 1 / 0)
        assert [total.result(60) for total in [one.start({}) for one in channels]] == [{}, {}]
        assert "ZeroDivisionError" in faults[0]


class Preparing(pl.LightningDataModule):
    def prepare_data(self):
        self.connections = len(psutil.Process().net_connections())

    def train_dataloader(self):
        return batches(vectors, 2)


def connections_of_a_job():
    from tests.stand_in import nccl

    before, data = len(psutil.Process().net_connections()), Preparing()
    trainer = quiet_trainer(ShardedStrategy(async_save=True), enable_checkpointing=True)
    trainer.fit(Task(Stack(), squared), datamodule=data)
    assert not nccl.calls["split"]
    return max(len(psutil.Process().net_connections()), getattr(data, "connections", 0)) - before


@on_stand_in
@pytest.mark.parametrize(("size", "most"), [(2, 1), (4, 2), (8, 3), (16, 3)])
def test_a_whole_job_on_nccl_opens_at_most_three_connections_a_rank(ranks, size, most):
    assert max(ranks.alone(size, connections_of_a_job, timeout=240)) == most
