"""Fully sharded data parallelism of one model, as the layer of sharded tensors sees it."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.parallel.data import gather
from shardtrain.parallel.data.autograd import collect_gradients_of
from shardtrain.parallel.data.group import GroupSlot
from shardtrain.parallel.data.reading import Read
from shardtrain.parallel.data.scheduler import UnshardScheduler
from shardtrain.tensor.shard import Args, Function, Kwargs, Slot
from shardtrain.tensor.sharded import Sharded


class DataParallel:
    """The `Owner` of a model's parameters, and of all that is copied or computed from them."""

    call_below_autograd = staticmethod(gather.call_below_autograd)

    def __init__(self, scheduler: UnshardScheduler) -> None:
        self.scheduler, self.world = scheduler, scheduler.world
        # A pipeline's, which may have backwards in flight.
        self.before_gradient_read: Callable[[], None] = lambda: None
        self.before_new_role: Callable[[str], None] = lambda name: None

    def call_gathered(
        self,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        *,
        sliced: bool = False,
        may_round: bool = False,
    ) -> Any:
        sums = self.scheduler.reducer.sums
        if sums is not None and (plain := sums.substituted(func, args, kwargs, sliced=sliced)):
            return sums.fused.get(func, func)(*plain[0], **plain[1])
        return gather.call_gathered(func, args, kwargs, sliced=sliced, may_round=may_round)

    def is_inside_unit(self, slot: Slot) -> bool:
        return self.scheduler.is_inside(cast(GroupSlot, slot).group)

    def whole_value(self, tensor: Tensor) -> Tensor:
        with torch.no_grad():
            return cast(Tensor, Read(cast(Sharded, tensor)).value)

    def collect_gradients_of(self, parameter: Tensor) -> None:
        collect_gradients_of(cast(Sharded, parameter))

    def add_gradient(self, parameter: Tensor, local: Tensor) -> None:
        self.scheduler.open_backward()
        self.scheduler.reducer.arrived(cast(Sharded, parameter), local)

    def complete_gradients(self) -> None:
        self.before_gradient_read()
        if self.scheduler.reducer.has_deferred and not _torch.in_backward():
            self.scheduler.reducer.flush()

    def when_gradients_complete(self, call: Callable[[], object]) -> None:
        self.scheduler.reducer.when_complete.append(call)
