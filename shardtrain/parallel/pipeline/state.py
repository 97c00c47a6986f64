"""What stages must tell each other when a window ends: gradients, and their blocks' buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline.arguments import OF_ANY_MODULE
from shardtrain.parallel.pipeline.meeting import Topic
from shardtrain.plan.layout import Layout
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.plan import Plan
from shardtrain.tensor import write_check
from shardtrain.tensor.sharded import Sharded

_SMALL = 2**16  # elements
_NUMBERS = (int, float)


def before_more_gradients(parameters: Sequence[Sharded], world: World) -> None:
    """A tied weight's gradient that nobody has cleared must count once in the next sum."""
    for parameter in parameters:
        if len(parameter.shard.layout.stages) > 1 and (
            parameter.has_hooks or parameter.hooks_after_reduce
        ):
            raise ShardingError(
                f"{parameter.shard.name} is tied across pipeline stages, so its gradient hooks"
                " would see only a part of the gradient. Use on_before_optimizer_step instead."
            )
        gradient = parameter.sharded_grad
        if gradient is not None and world.coords[0].pipeline in parameter.shard.layout.stages[1:]:
            gradient.shard.local.zero_()
            gradient.shard.changed()


def used(parameters: Sequence[Sharded]) -> set[int]:
    return {n for n, parameter in enumerate(parameters) if parameter.sharded_grad is not None}


@torch.no_grad()
def complete_gradients(parameters: Sequence[Sharded], world: World) -> Topic:
    """Sum those of tied weights. Other stages' parameters get a `.grad` without elements, so that
    clipping and optimizers see the same list on every rank."""
    everyones = yield used(parameters)
    for parameter in (parameters[number] for number in sorted(set().union(*everyones))):
        shard, layout = parameter.shard, parameter.shard.layout
        if parameter.sharded_grad is None:
            parameter.sharded_grad = Sharded(shard.like(torch.zeros_like(shard.local)))
        if len(layout.stages) > 1:
            gradient = parameter.sharded_grad.shard
            total = world.each(_padded, layout, gradient.local, world.device)
            total = world.all_reduce(total, "pipeline", None).wait()
            world.each(lambda at, own, total: own.copy_(total[: len(own)]), gradient.local, total)
            gradient.changed()


def _padded(at: MeshCoord, layout: Layout, own: Tensor, device: torch.device) -> Tensor:
    """Zeros on a stage that does not hold it."""
    numel = layout.local_numel(at._replace(pipeline=layout.stages[0]))
    total = own.new_zeros(max(numel, 1), device=device)
    total[: len(own)] = own
    return total


@torch.no_grad()
def adopt_first_stages(module: nn.Module, world: World) -> None:
    for name, buffer in module.named_buffers():
        if _torch.is_plain(buffer) and buffer.layout == torch.strided and buffer.numel():
            first = buffer.to(world.device, copy=True, memory_format=torch.contiguous_format)
            tag = f"sharing {name}, of shape {list(buffer.shape)}"
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(world.broadcast(first, "pipeline", tag).wait())


class BlockState:
    """Owns the record of what the other stages know of this stage's blocks: their buffers, and the
    numbers and small tensors among their attributes."""

    def __init__(self, module: nn.Module, plan: Plan, world: World) -> None:
        self._world, self._stage = world, world.coords[0].pipeline
        self._owners: dict[nn.Module, tuple[str, int]] = {}
        for block, chunk in plan.blocks:
            for name, inner in module.get_submodule(block).named_modules(prefix=block):
                self._owners.setdefault(inner, (name, chunk))
        self._by_name = {name: inner for inner, (name, _) in self._owners.items()}
        self._own = {
            name: inner
            for inner, (name, chunk) in self._owners.items()
            if plan.schedule.stage_of(chunk) == self._stage
        }
        self._known: dict[tuple[str, str], object] = {
            (name, key): value
            for name, inner in self._own.items()
            for key, value in vars(inner).items()
            if type(value) in _NUMBERS
        }

    def buffers_by_id(self) -> dict[int, tuple[str, int]]:
        return {
            id(buffer): (f"{name}.{key}", chunk)
            for owner, (name, chunk) in self._owners.items()
            if owner._buffers
            for key, buffer in owner._buffers.items()
            if _torch.is_plain(buffer)
        }

    @torch.no_grad()
    def share(self) -> Topic:
        everyones = yield self._changes()
        for theirs in (*everyones[: self._stage], *everyones[self._stage + 1 :]):
            for (name, key), value in theirs.items():
                with torch.inference_mode(False):
                    is_tensor = isinstance(value, Tensor)
                    value = value.to(self._world.device, copy=True) if is_tensor else value
                setattr(self._by_name[name], key, value)

    def _changes(self) -> dict[tuple[str, str], object]:
        """Neither BatchNorm nor a write through `.data` counts a version, so look at the values."""
        changes: dict[tuple[str, str], object] = {}
        for name, module in self._own.items():
            attributes = vars(module)
            own = [(key, attributes[key]) for key in sorted(attributes.keys() - OF_ANY_MODULE)]
            for key, number in own:
                if type(number) in _NUMBERS and self._known.get((name, key)) != number:
                    changes[name, key] = self._known[name, key] = number
            for key, tensor in (*module._buffers.items(), *own):
                if not _torch.is_plain(tensor) or tensor.layout != torch.strided:
                    continue
                if tensor.numel() <= _SMALL:
                    changes[name, key] = tensor.detach().to("cpu", copy=True)
                elif key in module._buffers:
                    found = self._world.each(_fingerprint, tensor)
                    if self._known.get((name, key)) != found:
                        self._known[name, key], changes[name, key] = (
                            found,
                            tensor.detach().to("cpu", copy=True),
                        )
        return changes


def _fingerprint(at: object, tensor: Tensor) -> list[float]:
    return write_check.fingerprint(at, tensor, tensor.device).tolist()
