"""A hand-written loop's state, under keys of its own choosing, as the Trainer's dict and back."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from torch import nn

from shardtrain import trees
from shardtrain.checkpoint import format
from shardtrain.checkpoint.format import State
from shardtrain.errors import ShardingError
from shardtrain.tensor.shard import LocalShard, Owner
from shardtrain.tensor.sharded import Sharded

_NOTE, _OPTIMIZERS = "entries", "optimizer_states"


@dataclass(frozen=True, kw_only=True)
class Entries:
    """Which keys of a state are models, and which optimizers. A checkpoint's header notes it.

    One model's weights keep their names. Those of several start with their key, as if the models
    were the children of one module.
    """

    models: list[str]
    optimizers: list[str] = field(default_factory=list)
    versions: State = field(default_factory=dict)  # what torch attaches to each state dict

    @staticmethod
    def noted_in(header: State) -> "Entries | None":
        return Entries(**header[_NOTE]) if _NOTE in header else None

    def note(self) -> State:
        return {_NOTE: asdict(self)}

    def prefix(self, key: str) -> str:
        return f"{key}." if len(self.models) > 1 else ""

    def joined(self, state: Mapping[str, object]) -> nn.Module:
        """The models that `state` has, as one module with the checkpoint's names."""
        found = {key: one for key in self.models if isinstance(one := state.get(key), nn.Module)}
        if len(self.models) == 1 and found:
            return found[self.models[0]]
        parent = nn.Module()
        parent._modules.update(found)  # `add_module` refuses keys such as "train"
        return parent

    def pack(self, state: State) -> State:
        """`state` has state dicts in place of models and optimizers."""
        checkpoint = {k: v for k, v in state.items() if k not in (*self.models, *self.optimizers)}
        unusable = [key for key in (format.WEIGHTS, _OPTIMIZERS) if key in checkpoint]
        unusable += [key for key in self.models if "." in self.prefix(key)[:-1]]
        if unusable:
            raise ShardingError(
                f"The key {unusable[0]!r} would be confused with the weights' or optimizers' names."
                " Save that entry under another key, with no dot in it."
            )
        checkpoint[format.WEIGHTS] = {
            self.prefix(key) + name: value
            for key in self.models
            for name, value in state.get(key, {}).items()
        }
        checkpoint[_OPTIMIZERS] = [state.get(key, {}) for key in self.optimizers]
        prefixes = {
            tensor.shard.owner: self.prefix(key)
            for key in self.models
            for tensor in trees.leaves(state.get(key), Sharded)
        }
        return dict(trees.mapped(checkpoint, Sharded, partial(_renamed, prefixes, {})))

    def unpack(self, checkpoint: State) -> State:
        state = dict(checkpoint)
        weights, saved = state.pop(format.WEIGHTS), state.pop(_OPTIMIZERS, [])
        for key in self.models:
            state[key] = self.part(key, weights)
            if self.versions.get(key):
                vars(state[key])["_metadata"] = self.versions[key]
        return state | dict(zip(self.optimizers, saved, strict=False))  # export may leave them out

    def part(self, key: str, by_name: Mapping[str, Any]) -> State:
        """One model's share of something that is kept by the weights' names."""
        prefix = self.prefix(key)
        return OrderedDict(
            (n[len(prefix) :], v) for n, v in by_name.items() if n.startswith(prefix)
        )


def _renamed(
    prefixes: dict[Owner, str], aliases: dict[LocalShard, Sharded], tensor: Sharded
) -> Sharded:
    """A tensor is loaded in the layout of the parameter that it names, and models share names."""
    shard = tensor.shard
    if not prefixes.get(shard.owner):
        return tensor
    if shard not in aliases:  # tied weights stay one tensor
        alias = shard.like(shard.local)
        alias.parameter_name = prefixes[shard.owner] + shard.parameter_name
        aliases[shard] = Sharded(alias)
    return aliases[shard]
