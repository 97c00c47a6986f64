"""Lets ranks run different units of one model.

To enter, gather or reduce a unit is a request, which a rank that skips the unit serves: it sends
its shard, and adds no gradient. Of several requests the earliest in the model goes first, so that
ranks meet again at the next unit that they share.
"""

from collections.abc import Collection, Mapping

import torch

from shardtrain import _torch
from shardtrain.comm.tags import Entering, Request
from shardtrain.comm.world import Server, World
from shardtrain.errors import OutOfStepError
from shardtrain.parallel.data.group import ParamGroup

FORWARD, LEAVE, BACKWARD = "entering", "leaving", "entering the backward of"
GATHER, GATHER_ROUNDED = "gathering", "gathering in low precision"
REDUCE = "reducing the gradients of"


class Turns:
    """Owns the order of one model's units, and whether this rank is wary.

    A rank that has left out a unit is wary: another may still need it. So it asks the others before
    whatever they could not serve, such as the backward's end. One that runs every unit never asks.
    """

    def __init__(self, world: World, groups: Mapping[str, ParamGroup], server: Server) -> None:
        self.model = world.add_server(server)
        self._world, self._groups = world, groups
        self._kind_of_forward = ("", False)
        self._kinds_with_gaps: set[tuple[str, bool]] = set()
        self._in_forward = False
        self._ran: set[str] = set()  # on this rank, since the outermost forward began
        self._ran_anywhere: dict[str, None] = {}  # each at its last place
        self._ran_backward: set[str] = set()

    @property
    def is_wary(self) -> bool:
        return self.model in self._world.wary

    def enter(self, group: ParamGroup) -> None:
        self._request(FORWARD, group, (1, group.order, 0))

    def leave(self, group: ParamGroup, inner: Collection[ParamGroup]) -> None:
        """Serve the units inside a module first: a collective of the user's own may come next."""
        last, ran = max(unit.order for unit in inner), self._ran
        left_out = any(unit.name not in ran for unit in inner)
        self._world.request(Request(LEAVE, group.name, self.model), (1, last, 1), left_out)

    def enter_backward(self, group: ParamGroup) -> None:
        self._request(BACKWARD, group, (2, -group.order, 0))

    def _request(self, action: str, group: ParamGroup, priority: tuple[int, ...]) -> None:
        if (
            self._world.mesh.size("peers") > 1
        ):  # peers compute together, so they cannot serve each other
            self._world.agree(Entering(f"{action} {group.name}"), "peers")
        self._world.request(self._reading(action, group), priority)

    def _reading(self, action: str, group: ParamGroup) -> Request:
        writes = group.writes_since(self._world.meetings)
        return Request(action, group.name, self.model, writes=writes)

    def require_same_values(self, request: Request, group: ParamGroup) -> None:
        if request != self._reading(request.action, group):
            raise OutOfStepError(
                f"Some ranks run {group.name} before a write to its weights, and others have made"
                " that write already. They share those weights, so make every write on all ranks,"
                " either before or after all calls of the unit, as in on_train_batch_start."
            )

    def gather(self, group: ParamGroup, rounded: bool) -> None:
        if self._world.mesh.size("shard") > 1 and group.tensors:
            action = GATHER_ROUNDED if rounded else GATHER
            self._world.request(self._reading(action, group), (0, group.order))

    def reduce(self, group: ParamGroup, buckets: tuple[int, ...]) -> None:
        request = Request(REDUCE, group.name, self.model, buckets)
        self._world.request(request, (2, -group.order, 1))

    def note_forward(self, group: ParamGroup, *, here: bool) -> None:
        self._ran_anywhere.pop(group.name, None)
        self._ran_anywhere[group.name] = None
        if here:
            self._ran.add(group.name)

    def note_backward(self, group: ParamGroup) -> None:
        self._ran_backward.add(group.name)

    def begin_forward(self, outermost: ParamGroup) -> None:
        # A model need not run its units in the order in which it lists them.
        ran = [group for name in self._ran_anywhere if (group := self._groups.get(name))]
        for group, order in zip(ran, sorted(group.order for group in ran), strict=True):
            group.order = order
        self._ran, self._ran_anywhere, self._in_forward = set(), {}, True
        self._kind_of_forward = outermost.name, torch.is_grad_enabled()
        self._expect_gaps()

    def end_forward(self) -> None:
        self._look_for_gaps()
        self._in_forward = False

    def end_backward(self) -> None:
        self._look_for_gaps()
        ran, self._ran_backward = self._ran_backward, set()
        with _torch.without_subclass_handlers():
            if any(p.requires_grad for group in self._left_out(ran) for p in group.tensors):
                self._world.wary.add(self.model)

    def meet(self, tag: str) -> None:
        """Serve the others until they have run all that they will."""
        self._world.agree(f"{tag} (model {self.model})")
        self._world.wary.discard(self.model)

    def _expect_gaps(self) -> None:
        if self._kind_of_forward in self._kinds_with_gaps:
            self._world.wary.add(self.model)

    def _look_for_gaps(self) -> None:
        if self._in_forward:
            if self._left_out(self._ran):
                self._kinds_with_gaps.add(self._kind_of_forward)
            self._expect_gaps()

    def _left_out(self, ran: set[str]) -> list[ParamGroup]:
        return [group for name, group in self._groups.items() if name not in ran and group.planned]
