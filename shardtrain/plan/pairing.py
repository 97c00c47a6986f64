"""Checks on cut layers taken together: each column split ends in a row split, on whole heads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import gcd

from torch import nn

from shardtrain.errors import ConfigError
from shardtrain.plan.claims import Claim
from shardtrain.plan.layout import Shape
from shardtrain.plan.model import Model, parent
from shardtrain.plan.plan import ROOT
from shardtrain.plan.values import divisors, suggestion

Divided = tuple[tuple[str, str, int], ...]

_HEAD_SIZES = (
    *("head_dim", "head_size", "attention_head_size", "d_head", "dim_head", "dim_per_head"),
    "key_value_proj_dim",
)
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "num_attention_heads", "heads")
_ADAPTER_PARTS = ("base_layer", "lora_A", "lora_B")


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A module whose weight is cut along `dim`."""

    name: str
    claim: Claim
    shape: Shape
    dim: int

    @property
    def width(self) -> int:
        return self.shape[self.dim]

    @property
    def is_paired(self) -> bool:
        """Whether the model's own code sees a cut activation after or before this layer."""
        parallel = self.claim.parallel
        return not (parallel.kind == "vocab" or parallel.gather_output or parallel.split_input)

    @property
    def parts(self) -> list[int]:
        fused = (self.is_paired and self.claim.parallel.fused) or (1,)
        return [self.width * share // sum(fused) for share in fused]

    @property
    def site(self) -> str:
        """The module that the model calls: this one, or the adapter that wraps it."""
        around = (self.name, parent(self.name))
        return next((parent(n) for n in around if n.endswith(_ADAPTER_PARTS)), self.name)

    @property
    def parent(self) -> str:
        return parent(self.site)


@dataclass
class _Region:
    """Column splits and the row splits that take their outputs."""

    columns: list[Layer] = field(default_factory=list)
    rows: list[Layer] = field(default_factory=list)


def check_layers(model: Model, layers: list[Layer], tensor: int) -> None:
    for layer in layers:
        _check_parts(layer)
    paired = {layer.site: layer for layer in layers if layer.is_paired}
    for region in _regions(model, paired):
        _check_unfused(region)
        _check_heads(model, region, tensor)
    for layer in layers:
        _check_width(layer, tensor)


def divided_attributes(model: Model, layers: Iterable[Layer], tensor: int) -> Divided:
    divided = {}
    for layer in layers:
        if not layer.claim.parallel.divide:
            continue
        key, owner = f"{layer.claim.key}.divide", layer.parent or "the model"
        known = _integers(model.modules[layer.parent])
        for name in layer.claim.parallel.divide:
            if name not in known:
                fix = suggestion(name, known) if known else "Remove divide."
                raise ConfigError(f"{key}: {owner} has no integer attribute {name}. {fix}")
            if known[name] % tensor:
                raise ConfigError(
                    f"{key}: {name} of {owner} is {known[name]}, which {tensor} tensor ranks "
                    f"cannot share. Set sharding.mesh.tensor to {divisors(known[name])}."
                )
            divided[model.first_name(layer.parent), name] = known[name] // tensor
    return tuple((module, name, value) for (module, name), value in divided.items())


def _integers(module: nn.Module) -> dict[str, int]:
    """A module's integer attributes, as they were before any sharding divided them."""
    attributes = vars(module) | vars(module).get("_undivided", {})
    return {name: value for name, value in attributes.items() if type(value) is int}


def _regions(model: Model, layers: dict[str, Layer]) -> Iterator[_Region]:
    """Pair layers within the smallest module that holds both kinds.

    The order of calls is not known before a run, except in a Sequential.
    """
    waiting: dict[str, list[Layer]] = {}
    for name in reversed(model.modules):  # children before their parents
        inside = waiting.pop(name, [])[::-1] + ([layers[name]] if name in layers else [])
        if not inside:
            continue
        in_order = type(model.modules[name]).forward is nn.Sequential.forward
        regions = list(_pair_in_order(inside) if in_order else _pair_by_width(inside))
        yield from regions
        taken = {layer.name for region in regions for layer in (*region.columns, *region.rows)}
        left = [layer for layer in inside if layer.name not in taken]
        if left and (name == ROOT or _repeats_unpaired(model, name, left)):
            raise _unpaired(left[0])
        waiting.setdefault(parent(name), []).extend(reversed(left))


def _repeats_unpaired(model: Model, name: str, left: list[Layer]) -> bool:
    """Whether layers are left over inside a Sequential that goes on to an uncut linear layer."""
    if type(model.modules[name]).forward is not nn.Sequential.forward:
        return False
    children = list(model.children(name))
    for layer in left:
        if layer.site in children and _is_column(layer):
            later = children[children.index(layer.site) + 1 :]
            if any(isinstance(model.modules[child], nn.Linear) for child in later):
                return True
    return False


def _pair_in_order(layers: list[Layer]) -> Iterator[_Region]:
    columns: list[Layer] = []
    for layer in layers:
        if _is_column(layer):
            # Of two column splits in a row, the first has nothing to take its output.
            columns = [c for c in columns if c.parent == layer.parent != parent(layer.site)]
            columns.append(layer)
        elif columns:
            yield _Region(columns, [layer])
            columns = []


def _pair_by_width(layers: list[Layer]) -> Iterator[_Region]:
    siblings: dict[str, list[Layer]] = {}
    for layer in filter(_is_column, layers):
        siblings.setdefault(layer.parent, []).append(layer)
    rows = [layer for layer in layers if not _is_column(layer)]
    unmatched: list[Layer] = []
    for owner, columns in siblings.items():
        widths = {part for column in columns for part in column.parts}
        if fitting := [row for row in rows if row.width in widths or row.parent == owner]:
            yield _Region(columns, fitting)
        else:
            unmatched += columns
    widths = {part for layer in layers if _is_column(layer) for part in layer.parts}
    spare = [row for row in rows if row.width not in widths and row.parent not in siblings]
    if unmatched and spare:
        yield _Region(unmatched, spare)


def _is_column(layer: Layer) -> bool:
    return layer.claim.parallel.kind == "colwise"


def _unpaired(layer: Layer) -> ConfigError:
    if _is_column(layer):
        return ConfigError(
            f"{layer.claim.key}: {layer.site} is colwise, and no rowwise layer takes its output, "
            "so each tensor rank would go on with a part of it. Make the next linear layer "
            "rowwise, or give this one gather_output: true."
        )
    return ConfigError(
        f"{layer.claim.key}: {layer.site} is rowwise, and no colwise layer cuts its input. "
        "Make the linear layer before it colwise, or give this one split_input: true."
    )


def _check_parts(layer: Layer) -> None:
    if sum(layer.parts) != layer.width:
        raise ConfigError(
            f"{layer.claim.key}.fused: the {layer.width} outputs of {layer.site} cannot be cut in "
            f"the ratio {list(layer.claim.parallel.fused)}. Give the relative sizes of its parts."
        )


def _check_unfused(region: _Region) -> None:
    """Outputs that are wider than what the row split takes hold several parts."""
    taken = [row.width for row in region.rows]
    for column in region.columns:
        width, claim = column.width, column.claim
        if claim.from_model or claim.parallel.fused or width in taken:
            continue
        row = next((row for row in region.rows if row.width and width % row.width == 0), None)
        if row or width > max(taken):
            guess = [1] * (width // row.width) if row else "[the relative sizes of its parts]"
            row = row or region.rows[0]
            raise ConfigError(
                f"{claim.key}: {column.site} has {width} outputs where {row.site} takes "
                f"{row.width}, so it looks fused, and a plain cut would mix its parts up. Add "
                f"fused: {guess}, or fused: [1] if its outputs are stored head by head."
            )


def _check_heads(model: Model, region: _Region, tensor: int) -> None:
    # Anything wider than the narrowest row split is an MLP beside the attention, or fused by head.
    width = min(row.width for row in region.rows)
    if not (size := _head_size(model, region.columns[0], width)):
        return
    parts = [(column, part) for column in region.columns for part in column.parts if part <= width]
    parts.append((region.columns[0], width))
    heads = [(column, part // size) for column, part in parts if part % size == 0]
    for column, count in heads:
        if count % tensor:
            raise ConfigError(
                f"{column.claim.key}: {column.site} has {count} head{'s' * (count != 1)}, which "
                f"{tensor} tensor ranks cannot share. "
                f"Set sharding.mesh.tensor to {divisors(gcd(*(count for _, count in heads)))}."
            )


def _head_size(model: Model, column: Layer, width: int) -> int | None:
    module = model.modules[column.parent]
    label = f"{type(module).__name__} {column.parent.rpartition('.')[2]}".lower()
    is_attention = "attention" in label or "attn" in label
    if not is_attention and width != column.shape[1 - column.dim]:
        return None
    sources = [_integers(module).get]
    if is_attention and (config := vars(module).get("config")) is not None:
        sources.append(getattr(config, "__dict__", {}).get)
    for read in sources:
        sizes = [read(name) for name in _HEAD_SIZES]
        counts = [read(name) for name in _HEAD_COUNTS]
        sizes += [width // n for n in counts if type(n) is int and n > 0 and width % n == 0]
        if size := next((n for n in sizes if type(n) is int and n > 0 and width % n == 0), None):
            return size
    return None


def _check_width(layer: Layer, tensor: int) -> None:
    noun = {"colwise": "outputs", "rowwise": "inputs", "vocab": "rows"}[layer.claim.parallel.kind]
    if layer.is_paired and any(part % tensor for part in layer.parts):
        sizes = " + ".join(map(str, layer.parts))
        raise ConfigError(
            f"{layer.claim.key}: {layer.site} has {sizes} {noun}, which {tensor} tensor ranks "
            f"cannot share evenly. Set sharding.mesh.tensor to {divisors(gcd(*layer.parts))}."
        )
    if layer.width < tensor:
        raise ConfigError(
            f"{layer.claim.key}: {layer.site} has {layer.width} {noun}, fewer than the {tensor} "
            "tensor ranks. Give it parallel: none, or lower sharding.mesh.tensor."
        )
