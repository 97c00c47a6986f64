"""Adds each loader worker's random generators to what a StatefulDataLoader keeps of it."""

from collections.abc import Callable
from typing import Any

import torch
from torchdata.stateful_dataloader import worker  # type: ignore[import-untyped]

from shardtrain import generators
from shardtrain.checkpoint.format import WORKER_DATASET, WORKER_GENERATORS

_DATASET = "dataset_state"


class KeepsGenerators:
    """A `worker_init_fn`. What it replaces, it replaces only in the worker's own process."""

    def __init__(self, inner: Callable[[int], None] | None) -> None:
        self._inner = inner
        self._due: generators.State = None

    def __call__(self, worker_id: int) -> None:
        if self._inner is not None:
            self._inner(worker_id)
        self._describe, self._restore = worker._make_state_dict, worker.try_to_deserialize
        worker._make_state_dict, worker.try_to_deserialize = self._with_ours, self._without_ours

    def _with_ours(self, *args: object) -> dict[str, Any]:
        if self._due is not None:  # only now, since opening the data set may draw
            _set_generators(self._due)
            self._due = None
        state: dict[str, Any] = self._describe(*args)
        fetcher = state["fetcher_state"]
        # A stream that keeps no state is read again from its start, which draws what it drew.
        if fetcher is None or (state[_DATASET], fetcher["dataset_iter_state"]) != (None, None):
            state[_DATASET] = {WORKER_DATASET: state[_DATASET], WORKER_GENERATORS: _generators()}
        return state

    def _without_ours(self, target: object, state: object) -> object:
        if isinstance(state, dict) and WORKER_GENERATORS in state:
            self._due, state = state[WORKER_GENERATORS], state[WORKER_DATASET]
        return target if state is None else self._restore(target, state)


def _generators() -> generators.State:
    """Without tensors, which would each cross to the main process in shared memory."""
    of_torch, *others = generators.states_of(generators.GLOBAL)
    return of_torch.numpy().tobytes(), *map(generators.plain, others)


def _set_generators(states: generators.State) -> None:
    of_torch = torch.frombuffer(bytearray(states[0]), dtype=torch.uint8)
    generators.set_states(generators.GLOBAL, [of_torch, *states[1:]])
