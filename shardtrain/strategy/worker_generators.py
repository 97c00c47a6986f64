"""Adds each loader worker's random generators to what a StatefulDataLoader keeps of it."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchdata.stateful_dataloader import worker  # type: ignore[import-untyped]

from shardtrain.checkpoint.format import WORKER_DATASET, WORKER_GENERATORS

_DATASET = "dataset_state"


class KeepsGenerators:
    """A `worker_init_fn`. What it replaces, it replaces only in the worker's own process."""

    def __init__(self, inner: Callable[[int], None] | None) -> None:
        self._inner = inner
        self._due: Any = None

    def __call__(self, worker_id: int) -> None:
        if self._inner is not None:
            self._inner(worker_id)
        self._describe, self._restore = worker._make_state_dict, worker.try_to_deserialize
        worker._make_state_dict, worker.try_to_deserialize = self._with_ours, self._without_ours

    def _with_ours(self, *args: Any) -> dict[str, Any]:
        if self._due is not None:  # only now, since opening the data set may draw
            _set_generators(self._due)
            self._due = None
        state: dict[str, Any] = self._describe(*args)
        fetcher = state["fetcher_state"]
        # A stream that keeps no state is read again from its start, which draws what it drew.
        if fetcher is None or (state[_DATASET], fetcher["dataset_iter_state"]) != (None, None):
            state[_DATASET] = {WORKER_DATASET: state[_DATASET], WORKER_GENERATORS: _generators()}
        return state

    def _without_ours(self, target: Any, state: Any) -> Any:
        if isinstance(state, dict) and WORKER_GENERATORS in state:
            self._due, state = state[WORKER_GENERATORS], state[WORKER_DATASET]
        return target if state is None else self._restore(target, state)


def _generators() -> Any:
    """Without tensors, which would each cross to the main process in shared memory."""
    kind, keys, *rest = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), (kind, keys.tolist(), *rest)  # type: ignore[attr-defined]


def _set_generators(states: Any) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))
    random.setstate(states[1])
    np.random.set_state(states[2])
