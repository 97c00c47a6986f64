"""Dropout between a column and a row split, where tensor peers draw from streams of their own.

No unsharded run draws those masks, so in both runs such dropout keeps every element.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.dryrun import places
from shardtrain.engine.engine import engine_of


class SplitDropout:
    def __init__(self) -> None:
        self.shapes: dict[str, str] = {}  # by module: those that draw in a split, and what first
        self.not_split: set[str] = set()  # where peers drop differently from a whole activation
        self.other_draws: set[str] = set()  # places in a split that draw something else
        self._drew: set[str] = set()
        self._split = False
        self._compared: set[str] = set()

    @property
    def came_too_late(self) -> bool:
        """A module drew for real before it turned out to draw in a split too."""
        return bool(self._drew & self.shapes.keys())

    def follow(self, root: nn.Module, world: World, *, sharded: bool) -> None:
        self._root, self._world, self._drew = root, world, set()
        self._split = sharded and world.mesh.tensor > 1
        self._names: dict[nn.Module, str] = {}

    def watching(self) -> Any:
        """For real ranks. The simulator's own mode asks `keeps_everything` itself."""
        return _Watch(self)

    def keeps_everything(self, func: Any, tensor: Tensor) -> bool:
        sharded = self._split
        if not sharded and not self.shapes:
            return False
        in_split = sharded and _is_in_region(self._root)
        if func is not torch.ops.aten.bernoulli_.float:
            if (
                in_split and "attention" not in func.__name__
            ):  # tagged as random, even without dropout
                self.other_draws.add(places.place(places.caller()))
            return False
        name, shape = self._drawing_module(), str(list(self._world.split(tensor)[0].shape))
        if in_split and name not in self.shapes:
            self.shapes[name] = shape
            if name in self._drew:
                self._compared.add(name)
        if name not in self.shapes:
            self._drew.add(name)
            return False
        if not sharded and name not in self._compared:
            self._compared.add(name)
            if shape == self.shapes[name]:
                self.not_split.add(name)
        return True

    def _drawing_module(self) -> str:
        module = next(
            filter(lambda m: m is not None, map(places.module_of, places.callers())), None
        )
        if module not in self._names:
            self._names = {inner: name for name, inner in self._root.named_modules()}
        return self._names.get(module, "")  # type: ignore[arg-type]


def _is_in_region(module: nn.Module) -> bool:
    engine = engine_of(module)
    return engine is not None and engine.region is not None and engine.region.is_open


class _Watch(_torch.TorchDispatchMode):
    def __init__(self, dropout: SplitDropout) -> None:
        super().__init__()
        self._dropout = dropout

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if draws and self._dropout.keeps_everything(func, args[0]):
            return args[0].fill_(1)
        return func(*args, **(kwargs or {}))
