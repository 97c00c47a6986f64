"""Replacements for a module's `forward`, which leave its class and its names as they are."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    checkpoint,
)

from shardtrain import _torch, generators, trees
from shardtrain.engine.compiling import Compiler
from shardtrain.errors import ShardingError
from shardtrain.parallel.data.buffers import buffer_slots
from shardtrain.patching import swapped
from shardtrain.tensor.kept import Kept
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.tensor.sharded import Sharded

if TYPE_CHECKING:
    from shardtrain.engine.saved_inputs import SavedInputs


class Forward:
    """Stands in `module.forward`, and looks to `inspect` like what it has replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Function | None = vars(module).get("forward")
        module.forward = self  # type: ignore[assignment]

    @property
    def inner(self) -> Function:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner)

    @property
    def __code__(self) -> Any:
        return self.inner.__code__


def restore_forward(module: nn.Module) -> None:
    while isinstance(forward := vars(module).get("forward"), Forward):
        del module.forward
        if forward.replaced is not None:
            module.forward = forward.replaced


class Checkpointed(Forward):
    """Recomputes in backward, from everything as the first run found it, and leaves no trace.

    Otherwise a key-value cache would grow twice, BatchNorm would count each batch twice, and a
    module that has been switched to `eval()` since would compute something else.
    """

    recomputes = True

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        *,
        selective: bool,
        inputs: "SavedInputs | None" = None,
    ) -> None:
        """A `selective` one keeps the results of attention and of collectives. With `inputs`,
        its own wait on the host."""
        super().__init__(module)
        self._device, self._selective, self._inputs = device, selective, inputs
        # Until a recompute has shown how many: to keep all would make the first step the peak.
        self._results_needed = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        if self._inputs is None:
            return self._checkpointed(args, kwargs, {})
        with self._inputs.saving((args, kwargs), self._device) as fetches:
            return self._checkpointed(args, kwargs, fetches)

    def _checkpointed(self, args: Args, kwargs: Kwargs, fetches: dict[int, Function]) -> Any:
        """`fetches` stand for some of the tensors, by their ids."""
        seen: dict[int, Any] = dict(fetches)
        arguments, ran = trees.snapshot((args, kwargs), _is_plain_object, seen), False
        state = _ModuleState(self.module, seen.values())

        kept = Kept(self._results_needed)

        def keeping(*, again: bool) -> AbstractContextManager[None]:
            return kept.running(again=again) if self._selective else nullcontext()

        def run(*tensors: Tensor) -> Any:
            nonlocal ran, args, kwargs
            if not ran:
                ran, first, args, kwargs = True, (args, kwargs), (), {}
                with keeping(again=False):
                    return self.inner(*first[0], **first[1])
            fetched = {id(fetch): fetch() for fetch in fetches.values()}
            again = trees.snapshot(arguments, _is_plain_object, fetched)
            try:
                with state.restored(), keeping(again=True):
                    return self.inner(*again[0], **again[1])
            finally:
                self._results_needed = kept.asked_for

        # Checkpointing replays the generator and autocast only of devices that it finds among its
        # tensors, and it would not find those inside a dataclass or on the module.
        tensors = [t for t in trees.leaves((args, kwargs), Tensor) if id(t) not in fetches]
        if not any(tensor.device == self._device for tensor in tensors):
            tensors.append(torch.empty(0, device=self._device))
        output = checkpoint(run, *tensors, use_reentrant=False)
        state.after_first_run()
        return output


class _ModuleState:
    """A module's attributes, parameters and buffers, and the generators that torch leaves out."""

    def __init__(self, module: nn.Module, arguments: Iterable[Any]) -> None:
        tables = (table for inner in module.modules() for table in (vars(inner), inner._parameters))
        self._values = [(table, dict(table)) for table in tables]
        self._buffers = [
            (owner._buffers, name, buffer, _torch.version_of(buffer), buffer.clone())
            for owner, name, buffer in buffer_slots(module)
        ]
        self._weights = [
            (p, p.shard, p.shard.version) for p in module.parameters() if isinstance(p, Sharded)
        ]
        held = (value for table, _ in self._values for value in table.values())
        own = [value for value in (*held, *arguments) if type(value) in generators.TYPES]
        self._generators = [*generators.BESIDE_TORCH, *own]
        self._random_states = generators.states_of(self._generators)

    def after_first_run(self) -> None:
        for parameter, shard, version in self._weights:
            if parameter.shard is not shard or shard.version != version:
                raise ShardingError(
                    f"sharding.activation_checkpointing: {shard.name} is written during a forward,"
                    " which cannot then be repeated. Write it in a hook such as"
                    " on_train_batch_start, or leave its module out of activation_checkpointing."
                )
        self._buffers = [  # copies are worth keeping only of those that changed
            (table, name, buffer, version, buffer if _torch.version_of(buffer) == version else old)
            for table, name, buffer, version, old in self._buffers
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = [(table, dict(table)) for table, _ in self._values]
        buffers = [(table, name, old.clone()) for table, name, _, _, old in self._buffers]
        try:
            _refill(self._values)
            with generators.restored(self._generators), swapped(buffers):
                generators.set_states(self._generators, self._random_states)
                yield
        finally:
            _refill(now)


def _refill(tables: list[tuple[Any, dict[str, Any]]]) -> None:
    for table, values in tables:
        for name in table.keys() - values.keys():
            del table[name]
        table.update(values)


def _is_plain_object(value: object) -> bool:
    """Such as a key-value cache. Tensors, modules and generators are shared with the recompute."""
    shared = isinstance(value, Tensor) or callable(value) or type(value) in generators.TYPES
    return not shared and hasattr(value, "__dict__")


class Compiled(Forward):
    _compiler: Compiler | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "replaced": self.replaced}  # a copy compiles for itself

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._compiler = self._compiler or Compiler(self.module)
        return self._compiler(self.inner, args, kwargs)
