"""Everything that real ranks say to each other beside their tensors' collectives."""

import pickle
from collections.abc import Collection
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar, cast

import torch.distributed as dist

from shardtrain.comm.diagnosis import Finding
from shardtrain.comm.links import Links
from shardtrain.comm.lockstep import Lockstep, Vote
from shardtrain.comm.tags import Event, Request
from shardtrain.comm.tree import Channel, LostRank, Terms, Tree
from shardtrain.comm.watchdog import PARTED, Watchdog, lost
from shardtrain.comm.world import World
from shardtrain.errors import OutOfStepError
from shardtrain.plan.mesh import Mesh

T = TypeVar("T")
_ALL_FAIL_WITHIN = 2.0  # seconds


def trees_of(mesh: Mesh, rank: int) -> dict[str, Tree]:
    """Data ranks may use different weights inside a unit, so peers have their own."""
    first_peer, peers = rank - mesh.index(mesh.coord(rank), "peers"), mesh.size("peers")
    members = {"world": range(mesh.size()), "peers": range(first_peer, first_peer + peers)}
    if mesh.pipeline > 1:
        width = mesh.size("stage")
        members["stage"] = range(rank - rank % width, rank - rank % width + width)
        members["pipeline"] = range(rank % width, mesh.size(), width)
    return {axis: Tree(ranks, rank) for axis, ranks in members.items() if len(ranks) > 1}


class Hosts:
    """Owns a rank's links, its locksteps and its watchdog.

    Each purpose has a channel of its own, so that one's exchange never pairs with another's.
    """

    def __init__(self, store: dist.Store, world: World, rank: int, timeout: timedelta) -> None:
        self._trees = trees = trees_of(world.mesh, rank)
        neighbours = {other for tree in trees.values() for other in tree.neighbours}
        self.links = links = Links(store, rank, neighbours, timeout)
        self.voters = {axis: _Voters(self, trees[axis], axis, world) for axis in trees}
        self.locksteps = {axis: Lockstep(self.voters[axis]) for axis in trees}
        self.watchdog = Watchdog(links, trees, self.locksteps, timeout)
        self.channels = {axis: Channel(links, trees[axis], axis) for axis in trees}
        self._failing = Channel(links, trees["world"], "failing")
        self.background = BackgroundChannel(Channel(links, trees["world"], "background"), timeout)
        links.start()

    def result(self, future: "futures.Future[Terms | None]") -> Any:
        self.watchdog.wait(lambda seconds: bool(futures.wait([future], seconds).done))
        if isinstance(error := future.exception(), LostRank):
            self.watchdog.fail_without(*error.args)
        return future.result()

    def abandon(self, error: BaseException, unpaired: Terms) -> None:
        """If all ranks stop at the same point, the groups stay good for whoever catches it.

        They do not if some send has no receive, which the next run would take for its own.
        `unpaired` has this rank's sends less its receives, by link.
        """
        self.watchdog.guarding = False  # the others may exit first
        if self.watchdog.verdict is None:
            own: Terms = {
                (axis, self._trees[axis].ranks[0], lockstep.count): 1
                for axis, lockstep in self.locksteps.items()
            }
            with suppress(TimeoutError, LostRank):
                found: Any = self._failing.start({**own, **unpaired}).result(_ALL_FAIL_WITHIN)
                wanted = {axis: len(tree.ranks) for axis, tree in self._trees.items()}
                if all(total == wanted.get(key[0], 0) for key, total in found.items()):
                    return
        self.watchdog.announce(
            f"Rank {self.links.rank} failed with {type(error).__name__}: {error}"
        )


class _Voters:
    """A lockstep's votes, over one tree. Owns the news that ranks have `parted`: that one has had
    to serve another. From then on all vote on everything, so that none runs ahead of the others."""

    def __init__(self, hosts: Hosts, tree: Tree, axis: str, world: World) -> None:
        self.parted = False
        self._hosts, self._links, self._axis, self._world = hosts, hosts.links, axis, world
        self._channel = Channel(self._links, tree, f"vote {axis}")
        self._wary = world.wary if axis in ("world", "stage") else set()
        self._links.handlers[f"parted {axis}"] = self._spread

    def goes_ahead(self, scripted: Event) -> bool:
        # A request can wait: the rank that it passes by serves it. Nothing else can be made up for.
        if self.parted or (self._wary and not isinstance(scripted, Request)):
            return False
        self._channel.skip()
        return True

    def vote(self, own: Vote) -> Collection[Vote] | None:
        votes = self._hosts.result(self._channel.start({own: 1}, optional=True))
        return cast("Collection[Vote] | None", votes)

    def serve(self, request: Request) -> bool:
        if not self.parted:
            self._links.call(self._spread)
        server = self._world.servers.get(request.model)
        return server is not None and server.serve(request)

    def _spread(self, *_: object) -> None:
        if not self.parted:
            self.parted = True
            for neighbour in self._channel.tree.neighbours:
                self._links.send(neighbour, f"parted {self._axis}", None)

    def fail(self) -> NoReturn:
        ranks = None if self._axis == "world" else self._channel.tree.ranks
        count = self._hosts.locksteps[self._axis].count
        self._hosts.watchdog.explain(Finding(PARTED, None, self._axis, count, ranks))


class BackgroundChannel:
    """For a thread beside training. It outlasts a failure, so that a save under way can finish."""

    def __init__(self, channel: Channel, timeout: timedelta) -> None:
        self._channel, self._timeout = channel, timeout.total_seconds()

    def gather_objects(self, value: Any, tag: str) -> list[Any]:
        return unpickled(self._exchange({self._channel.tree.index: pickle.dumps(value)}, tag))

    def broadcast_object(self, value: T, tag: str) -> T:
        own: Terms = {} if self._channel.tree.index else {0: pickle.dumps(value)}
        return cast(T, unpickled(self._exchange(own, tag))[0])

    def _exchange(self, terms: Terms, tag: str) -> Any:
        try:
            return self._channel.start(terms).result(self._timeout)
        except LostRank as error:
            raise OutOfStepError(f"While {tag}: {lost(*error.args)}") from None
        except TimeoutError:
            raise OutOfStepError(
                f"While {tag}, a rank waited {self._timeout:g} s for the others. If one is only"
                " slow, raise the strategy's timeout."
            ) from None


def unpickled(by_member: dict[int, bytes]) -> list[Any]:
    return [pickle.loads(by_member[member]) for member in sorted(by_member)]
