"""What stages must tell each other when a window ends: gradients, and their blocks' buffers."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.plan.plan import Plan
from shardtrain.tensor.sharded import Sharded


def begin_window(parameters: Sequence[Sharded], world: World) -> None:
    """A tied weight's gradient that nobody has cleared must count once in the next sum."""
    for parameter in parameters:
        gradient = parameter.sharded_grad
        if gradient is not None and world.coords[0].pipeline in parameter.shard.layout.stages[1:]:
            gradient.shard.local.zero_()
            gradient.shard.changed()


def used_anywhere(parameters: Sequence[Sharded], world: World) -> set[int]:
    own = [n for n, parameter in enumerate(parameters) if parameter.sharded_grad is not None]
    return set().union(*world.gather_objects(own, "listing gradients", "pipeline"))


@torch.no_grad()
def complete_gradients(parameters: Sequence[Sharded], world: World) -> None:
    """Sum those of tied weights. Other stages' parameters get a `.grad` without elements, so that
    clipping and optimizers see the same list on every rank."""
    at = world.coords[0]
    for parameter in (parameters[number] for number in sorted(used_anywhere(parameters, world))):
        shard, layout = parameter.shard, parameter.shard.layout
        if parameter.sharded_grad is None:
            parameter.sharded_grad = Sharded(shard.like(torch.zeros_like(shard.local)))
        if len(layout.stages) > 1:
            gradient = parameter.sharded_grad.shard
            numel = layout.local_numel(at._replace(pipeline=layout.stages[0]))
            total = gradient.local.new_zeros(numel, device=world.device)
            total[: len(gradient.local)] = gradient.local
            total = world.all_reduce(total, "pipeline", None).wait() if numel else total
            gradient.local.copy_(total[: len(gradient.local)])
            gradient.changed()


@torch.no_grad()
def adopt_first_stages(module: nn.Module, world: World) -> None:
    for name, buffer in module.named_buffers():
        if type(buffer) is Tensor and buffer.layout == torch.strided and buffer.numel():
            first = buffer.to(world.device, copy=True, memory_format=torch.contiguous_format)
            tag = f"sharing {name}, of shape {list(buffer.shape)}"
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(world.broadcast(first, "pipeline", tag).wait())


class BlockBuffers:
    """Owns the record of which buffers of this stage's blocks the other stages have up to date."""

    def __init__(self, module: nn.Module, plan: Plan, world: World) -> None:
        self._world, self._stage = world, world.coords[0].pipeline
        self._owners: dict[nn.Module, tuple[str, int]] = {}
        for block, stage in plan.blocks:
            for name, inner in module.get_submodule(block).named_modules(prefix=block):
                self._owners.setdefault(inner, (name, stage))
        self._by_name = {name: inner for inner, (name, _) in self._owners.items()}
        self._shared: dict[str, list[tuple[int, int]]] = {}

    def by_id(self) -> dict[int, tuple[str, int]]:
        return {
            id(buffer): (f"{name}.{key}", stage)
            for owner, (name, stage) in self._owners.items()
            for key, buffer in _buffers_of(owner)
        }

    def share(self) -> None:
        """All of a module's if one has changed, as BatchNorm's statistics count no versions."""
        if not any(owner._buffers for owner in self._owners):
            return
        changed = {}
        for owner, (name, stage) in self._owners.items():
            buffers = dict(_buffers_of(owner)) if stage == self._stage else {}
            versions = [(id(buffer), _torch.version_of(buffer)) for buffer in buffers.values()]
            if buffers and versions != self._shared.get(name):
                self._shared[name] = versions
                changed[name] = {key: buffer.detach().cpu() for key, buffer in buffers.items()}
        everyones = self._world.gather_objects(changed, "sharing blocks' buffers", "pipeline")
        for theirs in (*everyones[: self._stage], *everyones[self._stage + 1 :]):
            for name, buffers in theirs.items():
                for key, buffer in buffers.items():
                    with torch.inference_mode(False):
                        self._by_name[name]._buffers[key] = buffer.to(self._world.device, copy=True)


def _buffers_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((key, buffer) for key, buffer in module._buffers.items() if type(buffer) is Tensor)
