"""Replacements for a module's `forward`, which leave its class and its names as they are."""

import copy
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardtrain import _torch
from shardtrain.errors import ShardingError
from shardtrain.parallel.data.buffers import buffer_slots
from shardtrain.parallel.data.gather import call_gathered
from shardtrain.tensor.sharded import Sharded

_GENERATORS = {torch.Generator, random.Random, np.random.RandomState, np.random.Generator}


class _Forward:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")
        module.forward = self  # type: ignore[assignment]

    @property
    def inner(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner)

    @property
    def __code__(self) -> Any:
        return self.inner.__code__


def restore_forward(module: nn.Module) -> None:
    while isinstance(forward := vars(module).get("forward"), _Forward):
        del module.forward
        if forward.replaced is not None:
            module.forward = forward.replaced


class Checkpointed(_Forward):
    """Recomputes in backward, from everything as the first run found it, and leaves no trace.

    Otherwise a key-value cache would grow twice, BatchNorm would count each batch twice, and a
    module that has been switched to `eval()` since would compute something else.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__(module)
        self._device = device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        seen: dict[int, Any] = {}
        arguments, ran = _snapshot((args, kwargs), seen), False
        scene = _Scene(self.module, seen.values())

        def run(*tensors: Tensor) -> Any:
            nonlocal ran, args, kwargs
            if not ran:
                ran, first, args, kwargs = True, (args, kwargs), (), {}
                return self.inner(*first[0], **first[1])
            again = _snapshot(arguments, {})
            with scene.restored():
                return self.inner(*again[0], **again[1])

        # Checkpointing replays the generator and autocast only of devices that it finds among its
        # tensors, and it would not find those inside a dataclass or on the module.
        leaves, _ = _torch.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not any(tensor.device == self._device for tensor in tensors):
            tensors.append(torch.empty(0, device=self._device))
        output = checkpoint(run, *tensors, use_reentrant=False)
        scene.after_first_run()
        return output


class _Scene:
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
        own = [value for value in (*held, *arguments) if type(value) in _GENERATORS]
        self._generators = [random, np.random, *own]
        self._random_states = list(map(_state_of, self._generators))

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
        random_states = list(map(_state_of, self._generators))
        try:
            self._set(self._values, self._random_states)
            with _swapped([(table, name, old.clone()) for table, name, _, _, old in self._buffers]):
                yield
        finally:
            self._set(now, random_states)

    def _set(self, tables: list[tuple[Any, dict[str, Any]]], random_states: list[Any]) -> None:
        for table, values in tables:
            for name in table.keys() - values.keys():
                del table[name]
            table.update(values)
        for generator, state in zip(self._generators, random_states, strict=True):
            _set_state(generator, state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _snapshot(value: Any, seen: dict[int, Any]) -> Any:
    """A copy of containers and plain objects that shares their tensors and modules."""
    if id(value) in seen:
        return seen[id(value)]
    if type(value) in _GENERATORS:
        return seen.setdefault(id(value), value)
    if type(value) in (list, tuple):
        return type(value)(_snapshot(item, seen) for item in value)
    if type(value) is dict:
        return {key: _snapshot(item, seen) for key, item in value.items()}
    if isinstance(value, Tensor) or callable(value) or not hasattr(value, "__dict__"):
        return value
    try:
        seen[id(value)] = duplicate = copy.copy(value)
    except TypeError:  # modules, locks, open files
        return value
    if duplicate is not value:
        vars(duplicate).update(_snapshot(dict(vars(value)), seen))
    return duplicate


@contextmanager
def _swapped(replacements: Sequence[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    originals = [(table, name, table[name]) for table, name, _ in replacements]
    try:
        for table, name, value in replacements:
            table[name] = value
        yield
    finally:
        for table, name, value in originals:
            table[name] = value


class Compiled(_Forward):
    """Hands the compiled code its gathered weights as plain tensors."""

    _compiled: Callable[..., Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "replaced": self.replaced}  # a copy compiles for itself

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiled = self._compiled = self._compiled or torch.compile(self.inner)
        slots = [
            (owner._parameters, name, parameter)
            for owner in self.module.modules()
            for name, parameter in owner._parameters.items()
            if isinstance(parameter, Sharded) and _computes_plainly(parameter)
        ]
        if not slots:
            return compiled(*args, **kwargs)

        def run(weights: list[Tensor]) -> Any:
            with _swapped(
                [
                    (table, name, weight)
                    for (table, name, _), weight in zip(slots, weights, strict=True)
                ]
            ):
                return compiled(*args, **kwargs)

        return call_gathered(run, ([parameter for _, _, parameter in slots],), {})


def _computes_plainly(parameter: Sharded) -> bool:
    plan = parameter.shard.plan
    return plan is None or (plan.style is None and not plan.lookup)
