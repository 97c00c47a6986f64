"""Checks that ranks wrote the same values.

Each rank keeps only its own part of what it writes. If ranks write different values, as each could
into a tensor of its own, the sharded tensor becomes a mixture that no rank meant.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.errors import OutOfStepError
from shardtrain.tensor import initialisers

_TOLERANCE = 1e-5  # of the values' size: GPU kernels need not agree to the bit
_PERIOD = 251  # of the weights; a prime, so that it fits no tensor's rows


# By world, not by model: one that is written to, such as a teacher, may never have a backward.
_unchecked: WeakKeyDictionary[World, dict[str, Tensor]] = WeakKeyDictionary()


def note(world: World, name: str, values: Tensor) -> None:
    """These whole values, which may differ between ranks, went into the named tensor."""
    if world.mesh.size() == 1 or not values.numel() or _torch.is_faking():
        return
    if not initialisers.running.count:  # whose random draws need not agree
        new = world.each(fingerprint, values.detach(), world.device)
        prints = _unchecked.setdefault(world, {})
        prints[name] = prints[name] + new if name in prints else new


def clear(world: World) -> None:
    _unchecked.pop(world, None)


def check(world: World) -> None:
    """Free unless something was written. If only some ranks wrote, they are out of step."""
    if not (prints := _unchecked.pop(world, None)):
        return
    names = sorted(prints)
    own = world.each(lambda at, prints: torch.stack(prints).tolist(), [prints[n] for n in names])
    tag = f"checking its writes to {', '.join(names[:3])} ({len(names)} in all)"
    first, *others = world.gather_objects(own, tag)
    for rank, theirs in enumerate(others, 1):
        for name, one, other in zip(names, first, theirs, strict=True):
            if not agree(one, other):
                raise OutOfStepError(
                    f"Ranks 0 and {rank} wrote different values into {name}, or into a tensor"
                    " made from it. It is sharded, so it now holds a mixture. Write the same"
                    " values on every rank, or keep each rank's own in a plain tensor, such as"
                    " p.detach()[...].clone() or torch.zeros(p.shape)."
                )


def agree(one: list[float], other: list[float]) -> bool:
    """Whether two fingerprints are of the same values."""
    return not any(abs(a - b) > _TOLERANCE * one[0] for a, b in zip(one, other, strict=True))


def fingerprint(at: object, values: Tensor, device: torch.device) -> Tensor:
    """The values' size, and their sum under weights that make their order matter."""
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    flat = flat if flat.is_floating_point() else flat.float()
    rest = len(flat) % _PERIOD
    sums = flat[rest:].view(-1, _PERIOD).sum(0, dtype=torch.float32)
    sums[:rest] += flat[:rest]
    weighted = (sums * torch.arange(1, _PERIOD + 1, device=flat.device).sin()).sum()
    return torch.stack([torch.linalg.vector_norm(flat).float(), weighted]).to(device)
