"""Lightning's weight-averaging callbacks, with a copy of the model that is sharded as it is."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from shardtrain.comm.world import World
from shardtrain.parallel.data.buffers import Buffers
from shardtrain.patching import patched
from shardtrain.strategy import internals, packages


def share_buffers(callbacks: Iterable[Callback], world: World) -> None:
    """The callback swaps its own in after the module's have been shared, and DDP's before."""
    for callback in packages.instances(callbacks, WeightAveraging):
        if (average := internals.average_model.get(callback)) is not None:
            Buffers(average, world, shared=True).share()


class PostponedSetups:
    """They copy the model in `setup`, when it is still whole, or has no weights yet."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callback, partial[None]]] = []

    def collect(self, run: ExitStack, callbacks: Iterable[Callback]) -> None:
        run.callback(self._calls.clear)
        for callback in callbacks:
            if isinstance(callback, packages.either(WeightAveraging, StochasticWeightAveraging)):
                postpone = partial(self._add, callback, callback.setup)
                run.enter_context(patched(callback, "setup", postpone))

    def _add(
        self, callback: Callback, setup: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        self._calls.append((callback, partial(setup, *args, **kwargs)))

    def run(self) -> None:
        while self._calls:
            callback, setup = self._calls.pop(0)
            # `configure_model` has run, and a second call might build whole layers again.
            with internals.averaging_sees_override.patched(callback, lambda *args: False):
                setup()
