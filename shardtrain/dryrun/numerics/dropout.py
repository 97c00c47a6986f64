"""Dropout between a column and a row split, where tensor peers draw from streams of their own.

No unsharded run draws those masks, so in both runs such dropout keeps every element.
"""

import threading

from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.dryrun import places
from shardtrain.dryrun.modules import ModuleTracker
from shardtrain.dryrun.operators import Args, Op, aten, traits_of
from shardtrain.engine.engine import engine_of
from shardtrain.trees import Tree


class SplitDropout:
    """Learns in the sharded run which modules draw inside a split, and tells every later run."""

    def __init__(self, modules: ModuleTracker, *, staged: bool) -> None:
        self._modules, self._staged = modules, staged
        self._own = threading.local()  # simulated stages are threads
        self.shapes: dict[str, str] = {}  # by module: those that draw in a split, and what first
        self.not_split: set[str] = set()  # where peers drop differently from a whole activation
        self.other_draws: set[str] = set()  # places in a split that draw something else
        self.kept_in_stages = False
        self._drew: set[str] = set()
        self._split = False
        self._compared: set[str] = set()

    @property
    def came_too_late(self) -> bool:
        """A module drew for real before it turned out to draw in a split too."""
        return bool(self._drew & self.shapes.keys())

    def follow(self, root: nn.Module, world: World, *, sharded: bool) -> None:
        self._root, self._own.world, self._drew = root, world, set()
        self._split = sharded and world.mesh.size("peers") > 1

    def keeps_everything(self, func: Op, tensor: Tensor) -> bool:
        if (world := getattr(self._own, "world", None)) is None:
            return False
        if self._staged:  # each stage draws from a stream of its own
            if func is aten.bernoulli_.float:
                self.kept_in_stages = True
            elif world.scope == "stage" and "attention" not in func.__name__:
                self.other_draws.add(places.place(places.caller()))
            return func is aten.bernoulli_.float
        if not self._split and not self.shapes:
            return False
        models = (self._root, *self._root.children()) if self._split else ()
        in_split = world.draws_apart or any(
            e.region and e.region.is_open for e in filter(None, map(engine_of, models))
        )
        if func is not aten.bernoulli_.float:
            if in_split and "attention" not in func.__name__:  # it is tagged as random regardless
                self.other_draws.add(places.place(places.caller()))
            return False
        name, shape = self._modules.innermost, str(list(world.split(tensor)[0].shape))
        if in_split and name not in self.shapes:
            self.shapes[name] = shape
            if name in self._drew:
                self._compared.add(name)
        if name not in self.shapes:
            self._drew.add(name)
            return False
        if not self._split and name not in self._compared:
            self._compared.add(name)
            if shape == self.shapes[name]:
                self.not_split.add(name)
        return True


class SplitDropoutMode(_torch.TorchDispatchMode):
    """For real ranks. The simulator's own mode asks `keeps_everything` itself."""

    def __init__(self, dropout: SplitDropout) -> None:
        super().__init__()
        self._dropout = dropout

    def __torch_dispatch__(
        self, func: Op, types: Args, args: Args = (), kwargs: Tree = None
    ) -> Tree:
        if traits_of(func).random and self._dropout.keeps_everything(func, args[0]):
            return args[0].fill_(1)
        return func(*args, **(kwargs or {}))
