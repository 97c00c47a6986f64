"""Where each random operation starts, so that it can be replayed without the ones before it.

Torch's generator cannot skip ahead. While a model is small we draw its numbers once and drop them,
which makes it equal an ordinary build. Beyond that, each operation gets a seed of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardtrain import _torch, generators

Draw = bytes | int  # the generator's whole state, or a seed

EXACT_NUMBERS = 2**26  # under a second of drawing
_LEAST_COST = 2**13  # a saved state takes 5 kB, so this caps them at 40 MB


class Draws:
    """The random operations of one `deferred_init()` block."""

    def __init__(self) -> None:
        self._left = EXACT_NUMBERS

    def next(self, numel: int, generator: torch.Generator) -> Draw:
        """Given a state, the caller must run the operation to move the generator on."""
        self._left -= max(numel, _LEAST_COST)
        if self._left >= 0 and generator.device.type == "cpu":
            return generator.get_state().numpy().tobytes()
        return int(torch.randint(2**42, (), generator=generator, device=generator.device))


@contextmanager
def as_first_rank() -> Iterator[None]:
    """Simulated ranks have a generator each, but record once: use rank 0's, and move it on."""
    mode = _torch.local_tensor_mode()
    states = {} if mode is None else _torch.random_states_by_rank(mode)
    if not states:
        yield
        return
    before = states[0][0]
    torch.default_generator.set_state(before)
    yield
    for rank, (state, on_devices) in states.items():
        if torch.equal(state, before):
            states[rank] = (torch.default_generator.get_state(), on_devices)


@contextmanager
def drawing_from(draw: Draw) -> Iterator[None]:
    """Borrow the global generator: not every random operation accepts another."""
    generator = torch.default_generator
    with generators.restored([generator]):
        if isinstance(draw, bytes):
            generator.set_state(torch.frombuffer(bytearray(draw), dtype=torch.uint8))
        else:
            # The generator reads 32 bits of a seed, which two of a large mixture's experts might
            # share. The other bits say how many numbers to skip.
            generator.manual_seed(draw)
            torch.rand(draw >> 32, device="cpu", dtype=torch.float32)
        yield
