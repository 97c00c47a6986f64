"""Checks the claim on which a pipeline rests: what all stages compute for themselves is equal.

It is not, if the step reads something that a block has left behind on its own stage.
"""

import warnings
import zlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.comm.world import World, concatenated
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline.meeting import Topic
from shardtrain.tensor import write_check
from shardtrain.tensor.activation import Activation

_CAUSE = (
    "A block may have left something in an attribute, or with a pre-hook or a backward hook, which"
    " only its own stage sees. Return that from the block, or keep it in a buffer."
)
_MOST_WAITING = 2**15  # elements


@lru_cache(maxsize=4096)
def _digest(constants: Hashable) -> int:
    """Python's own hash of a string or a type differs between processes."""
    return zlib.crc32(repr(constants).encode())


@dataclass(slots=True)
class _Waiting:
    """Copies of small tensors of one type. A fingerprint of all costs no more than one of each."""

    tensors: list[Tensor] = field(default_factory=list)
    elements: int = 0


class Agreement:
    """Owns digests of the common inputs of each kind of call, until the stages compare them."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._constants: dict[str, int] = {}
        self._prints: dict[str, Tensor] = {}
        self._waiting: dict[tuple[str, torch.dtype, torch.device], _Waiting] = {}
        self._only_logged: set[str] = set()

    def note(self, what: str, constants: Hashable, tensors: Iterable[Tensor]) -> None:
        self._constants[what] = hash((self._constants.get(what, 0), _digest(constants)))
        for tensor in tensors:
            with _torch.without_function_handlers():
                is_dense = tensor.layout == torch.strided and not isinstance(tensor, Activation)
                if is_dense and tensor.numel():
                    self._note_tensor(what, tensor.detach())

    def _note_tensor(self, what: str, tensor: Tensor) -> None:
        if tensor.numel() >= _MOST_WAITING:
            self._add_print(what, [tensor])
            return
        key = what, tensor.dtype, tensor.device
        waiting = self._waiting.get(key) or self._waiting.setdefault(key, _Waiting())
        waiting.tensors.append(tensor.clone())
        waiting.elements += tensor.numel()
        if waiting.elements >= _MOST_WAITING:
            self._add_print(what, self._waiting.pop(key).tensors)

    def _add_print(self, what: str, tensors: list[Tensor]) -> None:
        total = self._prints.get(what, 0)
        self._prints[what] = self._world.each(_add, total, tensors, self._world.device)

    def note_logged(self, name: str, value: Tensor) -> None:
        """It may well differ, as a time does, so that is no error."""
        self._only_logged.add(what := f"the logged {name}")
        self.note(what, None, [value])

    def check(self) -> Topic:
        with _torch.without_function_handlers():
            for (what, *_), waiting in self._waiting.items():
                self._add_print(what, waiting.tensors)
        world, prints = self._world, list(self._prints.values())
        numbers = world.each(lambda at, own: torch.stack(own).tolist() if own else [], prints)
        first, *others = yield self._constants, list(self._prints), numbers, self._only_logged
        for stage, (constants, names, theirs, only_logged) in enumerate(others, 1):
            differing = [
                w for w in {**first[0], **constants} if first[0].get(w) != constants.get(w)
            ]
            for one, other in zip(world.split(first[2]), world.split(theirs), strict=True):
                differing += _differing(
                    dict(zip(first[1], one, strict=True)), dict(zip(names, other, strict=True))
                )
            for what in (what for what in {**first[0], **constants} if what in differing):
                words = f"Pipeline stages 0 and {stage} have different values for {what}. {_CAUSE}"
                if what not in first[3] | only_logged:
                    raise ShardingError(words)
                warnings.warn(words, stacklevel=2)
        self.forget()

    def forget(self) -> None:
        self._constants, self._prints, self._waiting, self._only_logged = {}, {}, {}, set()


def _add(at: object, total: Tensor | int, tensors: list[Tensor], device: torch.device) -> Tensor:
    tensor = concatenated([one.reshape(-1) for one in tensors]) if tensors[1:] else tensors[0]
    if tensor.is_floating_point():  # a mask's minus infinity would drown all else
        tensor = (tensor.float() if tensor.dtype == torch.float16 else tensor).clamp(-1e9, 1e9)
    return total + write_check.fingerprint(at, tensor, device)


def _differing(one: dict[str, list[float]], other: dict[str, list[float]]) -> list[str]:
    nothing = [0.0, 0.0]
    pairs = ((what, one.get(what, nothing), other.get(what, nothing)) for what in one | other)
    return [what for what, mine, theirs in pairs if not write_check.agree(mine, theirs)]
