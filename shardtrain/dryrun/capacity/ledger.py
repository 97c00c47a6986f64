"""Counts the bytes of every storage from its first use to its end."""

import weakref
from collections import Counter
from dataclasses import dataclass
from math import inf

from torch import Tensor

PARTS = ("weights", "gradients", "optimizer_state", "gathered_units", "activations")


@dataclass(slots=True)
class Block:
    size: int
    born: int
    known: bool  # whether it holds real values
    part: str | None = None
    died: float = inf


class Ledger:
    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._live: dict[int, tuple[Block, object]] = {}
        self._total = self.peak = self._peak_time = 0

    @property
    def now(self) -> int:
        return len(self._blocks)

    def block(self, tensor: Tensor) -> Block | None:
        entry = self._live.get(id(tensor.untyped_storage()))
        return None if entry is None else entry[0]

    def enter(self, tensor: Tensor, *, known: bool = True) -> Block:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            block = Block(storage.nbytes(), self.now, known)
            self._blocks.append(block)
            self._live[key] = block, weakref.ref(storage, lambda _: self._leave(key))
            self._total += block.size
            if self._total > self.peak:
                self.peak, self._peak_time = self._total, block.born
        return self._live[key][0]

    def _leave(self, key: int) -> None:
        block, _ = self._live.pop(key)
        block.died = self.now
        self._total -= block.size

    def forget_peak(self) -> None:
        self.peak, self._peak_time = self._total, self.now - 1

    def call_lasting(self, born_before: int, part: str) -> None:
        for block, _ in list(self._live.values()):
            if block.part is None and block.born < born_before:
                block.part = part

    def peak_parts(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for block in self._blocks[: self._peak_time + 1]:
            if block.died > self._peak_time:
                sizes[block.part or "activations"] += block.size
        return {part: sizes[part] for part in PARTS}
