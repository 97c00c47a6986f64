"""An optimizer's step under `sharding.offload`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardtrain import trees
from shardtrain.patching import patched
from shardtrain.tensor import subclasses
from shardtrain.tensor.host import Host, Transfer
from shardtrain.tensor.shard import LocalShard
from shardtrain.tensor.sharded import Sharded

PART_BYTES = 2**27  # of weights; long enough for a copy to run at full speed
_FROM_LOSS_SCALER = ("grad_scale", "found_inf")


class _Visit(NamedTuple):
    """Some parameters, and the host's copies of those of their shards that rest on the card."""

    parameters: Sequence[Sharded]
    copies: dict[LocalShard, Tensor]
    arrival: Transfer


class HostStep:
    """Steps one elementwise optimizer on the host. No copy of a weight is trusted across steps.

    Weights and gradients that rest on the card visit the host. Torch's own optimizers treat each
    parameter by itself, so they step one part while the next arrives and the last returns. Any
    other may count its calls or remember its tensors, so it gets one call, on the same tensors.
    """

    def __init__(self, host: Host, *, is_torchs: bool) -> None:
        self._host, self._is_torchs = host, is_torchs
        self._lasting: WeakKeyDictionary[LocalShard, Tensor] = WeakKeyDictionary()

    def run(
        self, optimizer: Optimizer, parameters: list[Sharded], update: Callable[[], None]
    ) -> None:
        """`update` steps the local tensors of the parameters that the optimizer lists just then."""
        for parameter in parameters:
            parameter.shard.before_write()
            own = optimizer.state.get(parameter, {})
            own.update({key: _numbers_on_host(value) for key, value in own.items()})
        parts = self._parts(parameters)
        is_scaled = getattr(optimizer, "grad_scale", None) is not None  # and unscaled in place
        with _settings_on_host(optimizer), ExitStack() as returning:
            coming = self._start(parts[0])
            for following in [*parts[1:], []]:
                visit, coming = coming, self._start(following)
                visit.arrival.wait_on_host()
                with _only(optimizer, visit.parameters), ExitStack() as visiting:
                    for shard, copy in visit.copies.items():
                        visiting.enter_context(shard.visiting_host(copy))
                    update()
                weights = {parameter.shard for parameter in visit.parameters}
                written = weights if self._is_torchs and not is_scaled else visit.copies
                back = [shard for shard in visit.copies if shard in written]
                transfer = self._host.upload_into(
                    [visit.copies[shard] for shard in back], [shard.local for shard in back]
                )
                returning.callback(transfer.wait_on_card)
                del visit

    def _parts(self, parameters: list[Sharded]) -> list[list[Sharded]]:
        if not self._is_torchs:
            return [parameters]
        parts: list[list[Sharded]] = [[]]
        size = 0
        for parameter in dict.fromkeys(parameters):
            if parameter.sharded_grad is not None:
                if size >= PART_BYTES:
                    parts, size = [*parts, []], 0
                parts[-1].append(parameter)
                size += parameter.shard.world.split(parameter.shard.local)[0].nbytes
        return parts

    def _start(self, parameters: list[Sharded]) -> _Visit:
        copies: dict[LocalShard, Tensor] = {}
        for parameter in parameters:
            for tensor in (parameter, parameter.sharded_grad):
                if tensor is not None and not (shard := tensor.shard).on_host:
                    known = self._lasting.get(shard)
                    copies[shard] = self._host.pinned_like(shard.local) if known is None else known
                    if tensor is parameter and not self._is_torchs:
                        self._lasting[shard] = copies[shard]
        sources = [shard.local for shard in copies]
        return _Visit(parameters, copies, self._host.download(sources, list(copies.values())))


def rest_state_on_host(optimizer: Optimizer) -> None:
    """For state that a constructor or an earlier run has made."""
    for own in optimizer.state.values():
        for value in trees.leaves(own, Tensor):
            subclasses.with_inner(value, _rest_on_host)


def _rest_on_host(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Sharded) and tensor.shard.plan is None:  # and so no alias of a weight
        tensor.shard.move(to_host=True)
    return tensor


def _numbers_on_host(value: trees.Tree) -> trees.Tree:
    """Such as counts of steps, which `load_state_dict` puts on the parameter's device."""
    return trees.mapped(value, Tensor, lambda t: t if isinstance(t, Sharded) else t.cpu())


@contextmanager
def _only(optimizer: Optimizer, parameters: Sequence[Sharded]) -> Iterator[None]:
    wanted, lists = set(map(id, parameters)), [group["params"] for group in optimizer.param_groups]
    for group, members in zip(optimizer.param_groups, lists, strict=True):
        group["params"] = [parameter for parameter in members if id(parameter) in wanted]
    try:
        yield
    finally:
        for group, members in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = members


@contextmanager
def _settings_on_host(optimizer: Optimizer) -> Iterator[None]:
    """Torch would copy some of them without waiting, which is safe only towards a card."""
    with ExitStack() as stack:
        for name in _FROM_LOSS_SCALER:
            if isinstance(value := getattr(optimizer, name, None), Tensor):
                stack.enter_context(patched(optimizer, name, value.cpu()))
        for group in optimizer.param_groups:
            for key, old in group.items():
                new = False if key == "capturable" else old
                if key != "params" and (new := _numbers_on_host(new)) is not old:
                    group[key] = new
                    stack.callback(partial(_restore, group, key, old, new))
        yield


@torch.no_grad()
def _restore(group: dict[str, Any], key: str, old: trees.Tree, new: trees.Tree) -> None:
    if group.get(key) is new:
        for own, copy in zip(trees.leaves(old, Tensor), trees.leaves(new, Tensor), strict=True):
            own.copy_(copy)
        group[key] = old
