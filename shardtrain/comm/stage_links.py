"""The process groups over which a real rank talks to the pipeline stages beside it."""

from collections import Counter
from collections.abc import Hashable
from datetime import timedelta
from itertools import chain, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardtrain.comm import diagnosis
from shardtrain.plan.mesh import Mesh


class _Link(NamedTuple):
    group: dist.ProcessGroup
    peer: int  # within the group
    sender: int  # in the world


class StageLinks:
    """Owns a group for each direction and neighbour.

    NCCL runs a group's sends and receives in order, and a send ends only when it is received. So
    no group carries both directions.
    """

    def __init__(
        self, mesh: Mesh, device: torch.device, timeout: timedelta, *, on_gloo: bool
    ) -> None:
        self.unpaired: Counter[Hashable] = Counter()  # sends less receives, by link
        self._mesh, self._device, self._timeout, self._on_gloo = mesh, device, timeout, on_gloo
        self._links: dict[tuple[int, bool], _Link] = {}  # by direction, and whether this rank sends
        self._is_ring = False
        for parity in range(min(2, mesh.pipeline - 1)):
            pipes = (list(pairwise(pipe))[parity::2] for pipe in mesh.groups("pipeline"))
            self._connect(dict(chain.from_iterable(pipes)))

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        return [link.group for link in self._links.values()]

    def close_ring(self) -> None:
        if not self._is_ring:
            self._is_ring = True
            self._connect({pipe[-1]: pipe[0] for pipe in self._mesh.groups("pipeline")})

    def _connect(self, following: dict[int, int]) -> None:
        """No rank is in two of these pairs."""
        rank = dist.get_rank()
        for direction in (1, -1):
            group, _ = dist.new_subgroups_by_enumeration(
                list(map(sorted, following.items())), timeout=self._timeout
            )
            if group is None:
                continue
            sends, peer = (rank in following) == (direction == 1), 1 - group.rank()
            sender = rank if sends else dist.get_global_rank(group, peer)
            self._links[direction, sends] = _Link(group, peer, sender)
            diagnosis.pairwise_groups.add(group.group_name)
            if not self._on_gloo:  # making a communicator stops the host until both are there
                dist.broadcast(torch.zeros(1, device=self._device), group=group, group_src=0)

    def start(self, data: Tensor, direction: int, *, sends: bool) -> list[dist.Work]:
        group, peer, sender = self._links[direction, sends]
        self.unpaired["link", direction, sender] += 1 if sends else -1
        if self._on_gloo:
            return [(group.send if sends else group.recv)([data], peer, 0)]
        # Outside a batch, NCCL would make another communicator for the pair.
        call = dist.isend if sends else dist.irecv
        return dist.batch_isend_irecv([dist.P2POp(call, data, group=group, group_peer=peer)])

    def close(self) -> None:
        self._links = {}
