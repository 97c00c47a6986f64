"""Snapshots of random generators."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

Generator: TypeAlias = Any  # one of TYPES, or the module `random` or `numpy.random`
State: TypeAlias = Any
TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# Simulated ranks share these two. Each has its own of torch's, which `World.random_state` gives.
BESIDE_TORCH = (random, np.random)
GLOBAL = (torch.default_generator, *BESIDE_TORCH)


def states_of(generators: Iterable[Generator]) -> list[State]:
    return list(map(_state_of, generators))


def set_states(generators: Iterable[Generator], states: Iterable[State]) -> None:
    for generator, state in zip(generators, states, strict=False):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.set_state(state)


@contextmanager
def restored(generators: Iterable[Generator]) -> Iterator[None]:
    """Whatever is drawn or seeded in here leaves no trace."""
    generators = list(generators)
    states = states_of(generators)
    try:
        yield
    finally:
        set_states(generators, states)


def plain(state: State) -> State:
    """Without NumPy's array, which a checkpoint that is not trusted cannot hold."""
    return tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in state)


def _state_of(generator: Generator) -> State:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
