"""`fabric.save`, `fabric.load` and `fabric.load_raw`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from shardtrain.checkpoint import format, frozen, optimizers, pickles
from shardtrain.checkpoint.entries import Entries
from shardtrain.checkpoint.format import State
from shardtrain.checkpoint.load import is_ordinary, load, load_file
from shardtrain.checkpoint.reader import Reader
from shardtrain.checkpoint.save import together
from shardtrain.errors import ShardingError
from shardtrain.strategy import internals
from shardtrain.strategy.ranks import MeshRanks
from shardtrain.strategy.saver import Saver, load_weights
from shardtrain.tensor.sharded import Sharded

Filters = dict[str, Callable[[str, Any], bool]]
_OF_A_TRAINER = Entries(models=[format.WEIGHTS])


class FabricCheckpointer:
    """Owns each model's first checksums, by which `save_trainable_only` knows what to leave out."""

    def __init__(self, ranks: MeshRanks, async_save: bool, trainable_only: bool) -> None:
        self._ranks, self._async_save, self._trainable_only = ranks, async_save, trainable_only
        self._initial: WeakKeyDictionary[nn.Module, frozen.Checksums] = WeakKeyDictionary()
        self.saver = Saver(ranks)

    def note_initial_weights(self, module: nn.Module) -> None:
        if self._trainable_only:
            self._initial[module] = frozen.checksums(module, self._ranks.world)

    def save(self, url: str, state: State, filters: Filters) -> None:
        world = self._ranks.world
        self.saver.finish()  # or copies of the weights would pile up
        entries = _entries_of(state)
        module = entries.joined(state)
        left_out = {
            entries.prefix(key) + name: checksum
            for key in entries.models
            if isinstance(model := state[key], nn.Module) and model in self._initial
            for name, checksum in frozen.unchanged(model, world, self._initial[model]).items()
        }
        saved: State = {}
        for key, value in state.items():
            if isinstance(value, Optimizer):
                value = optimizers.by_name(value, module)
            elif _is_stateful(value):
                value = value.state_dict()
            if key in entries.models:
                entries.versions[key] = getattr(value, "_metadata", None)
            internals.apply_filter(key, filters, value, saved)
        self.saver.save(
            entries.pack(saved),
            url,
            module,
            left_out=left_out,
            in_background=self._async_save,
            notes=entries.note(),
        )

    def load(self, url: str, state: State, strict: bool, weights_only: bool | None) -> State:
        """Fills `state`, and returns the checkpoint's other entries."""
        saved, entries, left_out = self._read(url, lambda entries: state, weights_only)
        if strict and (missing := [key for key in state if key not in saved]):
            raise KeyError(
                f"{url} has no entry {missing[0]!r}, only {', '.join(map(repr, saved))}. Use the"
                " keys that it was saved with, or pass strict=False."
            )
        module, world = entries.joined(state), self._ranks.world
        for key in [key for key in state if key in saved]:
            target, value = state[key], saved.pop(key)
            if isinstance(target, Optimizer):
                optimizers.restore(target, value, module, world)
            elif isinstance(target, nn.Module):
                absent = entries.part(key, left_out) if key in entries.models else {}
                load_weights(target, world, value, absent, strict=strict)
            elif _is_stateful(target):
                target.load_state_dict(value)
            else:
                state[key] = value
        unasked = saved.keys() & entries.optimizers
        return saved | {key: optimizers.by_position(saved[key]) for key in unasked}

    def load_raw(
        self, url: str, target: nn.Module | Optimizer, strict: bool, weights_only: bool | None
    ) -> None:
        """From a file that is one state dict, or from a folder that has only one of the kind."""

        def only_entry(entries: Entries) -> State:
            keys = entries.models if isinstance(target, nn.Module) else entries.optimizers
            if len(keys) != 1:
                raise ShardingError(
                    f"{url} has {len(keys)} entries that could be this {type(target).__name__}'s"
                    f" state: {keys}. Name one with fabric.load(path, {{key: object}})."
                )
            return {keys[0]: target}

        saved, entries, left_out = self._read(url, only_entry, weights_only)
        if entries.models or entries.optimizers:
            saved = saved[next(iter(only_entry(entries)))]
        if isinstance(target, Optimizer):
            optimizers.restore(target, saved, nn.Module(), self._ranks.world)
        else:
            load_weights(target, self._ranks.world, saved, left_out, strict=strict)
            if not entries.models:  # pretrained weights, which a resumed run loads again
                self.note_initial_weights(target)

    def _read(
        self, url: str, wanted: Callable[[Entries], State], weights_only: bool | None
    ) -> tuple[State, Entries, Mapping[str, int]]:
        """Each entry, their kinds, and what was left out. `wanted`'s models give the layouts."""
        world, trusted = self._ranks.world, pickles.trusts(weights_only)

        def read(url: str) -> tuple[State, Entries, Mapping[str, int]]:
            if is_ordinary(url):
                return load_file(url, trusted=trusted), Entries(models=[]), {}
            with Reader(url, trusted=trusted) as reader:
                noted = Entries.noted_in(reader.header)
            entries = noted or _OF_A_TRAINER
            saved = load(url, entries.joined(wanted(entries)), world, trusted=trusted).checkpoint
            return noted.unpack(saved) if noted else saved, entries, reader.header.get("frozen", {})

        self.saver.finish()
        url = world.broadcast_object(url, "choosing a checkpoint")
        return together(world, "loading a checkpoint", partial(read, url))


def _entries_of(state: State) -> Entries:
    models = [
        key
        for key, value in state.items()
        if isinstance(value, nn.Module) and any(True for _ in value.parameters())
    ]
    state_dicts = [
        key
        for key, value in state.items()
        if isinstance(value, dict) and any(isinstance(item, Sharded) for item in value.values())
    ]
    found = [key for key, value in state.items() if isinstance(value, Optimizer)]
    return Entries(models=models or state_dicts, optimizers=found)


def _is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
