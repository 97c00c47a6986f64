"""Lightning's weight-averaging callbacks, with a copy of the model that is sharded as it is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import (
    StochasticWeightAveraging,
    WeightAveraging,
    weight_averaging,
)

from shardtrain.comm.world import World
from shardtrain.parallel.data.buffers import Buffers
from shardtrain.patching import patched


def share_buffers(callbacks: list[Any], world: World) -> None:
    """The callback swaps its own in after the module's have been shared, and DDP's before."""
    for callback in callbacks:
        if isinstance(callback, WeightAveraging) and callback._average_model is not None:
            Buffers(callback._average_model, world, shared=True).share()


class PostponedSetups:
    """They copy the model in `setup`, when it is still whole, or has no weights yet."""

    def __init__(self) -> None:
        self._calls: list[partial[None]] = []

    @contextmanager
    def collecting(self, callbacks: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._calls.clear)
            for callback in callbacks:
                if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                    stack.enter_context(
                        patched(callback, "setup", partial(self._add, callback.setup))
                    )
            yield

    def _add(self, setup: Any, *args: Any, **kwargs: Any) -> None:
        self._calls.append(partial(setup, *args, **kwargs))

    def run(self) -> None:
        # `configure_model` has run, and a second call might build whole layers again.
        with patched(weight_averaging, "is_overridden", lambda *args: False):
            while self._calls:
                self._calls.pop(0)()
