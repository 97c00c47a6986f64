"""Which weights turn hidden states into logits."""

from collections.abc import Collection, Mapping

from torch import nn

from shardtrain.errors import ConfigError
from shardtrain.plan.model import Model, Weight, ancestors, parent
from shardtrain.plan.styles import Split


def find_heads(
    model: Model, blocks: Collection[str], splits: Mapping[Weight, Split]
) -> set[Weight]:
    """Of each model in the module, the last Linear outside its blocks that is as wide as a table.

    Without one, it is the last Linear of all, or a table that `F.linear` is given.
    """
    tables, layers = [], []
    for name, weight in model.named.items():
        owner, split = model.modules[parent(name)], splits.get(weight)
        is_cut_by_words = (
            split is None
            or split.cut is None
            or (split.cut.dim == 0 and split.style.gather_output and len(split.cut.spans[0]) == 1)
        )
        if name.endswith("weight") and len(weight.shape) == 2 and is_cut_by_words:
            if isinstance(owner, nn.Embedding):
                tables.append(weight)
            elif isinstance(owner, nn.Linear) and (
                parent(name) in blocks or set(ancestors(name)).isdisjoint(blocks)
            ):
                layers.append((name, weight))
    words = {table.shape[0] for table in tables}
    by_model = {name.partition(".")[0]: w for name, w in layers if w.shape[0] in words}
    if heads := set(by_model.values()) or {*tables, *(weight for _, weight in layers[-1:])}:
        return heads
    raise ConfigError(
        "sharding.chunked_loss: the model has no head: no Linear or Embedding outside its blocks,"
        " whole or cut by its outputs. Set it to false."
    )
