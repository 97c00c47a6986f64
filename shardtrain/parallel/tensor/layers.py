"""`linear`, `addmm`, `bmm` and `embedding` on weights that are cut along the tensor axis."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.comm.world import World
from shardtrain.parallel.tensor.audit import Audit
from shardtrain.parallel.tensor.region import TPRegion
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.placement import even_cut
from shardtrain.plan.plan import EXPERT_STYLE, ParameterPlan
from shardtrain.tensor.activation import plain
from shardtrain.tensor.registry import Args, Function, Kwargs, Route, register
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.slices import copy_to_tp, join_slices, reduce_from_tp, take_slice

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class TPStyle(NamedTuple):
    """A weight that has a `parallel` rule."""

    region: TPRegion
    plan: ParameterPlan

    def on_read(self, whole: Tensor) -> Tensor:
        """Each peer applies a `partial` weight, or its share of a `sliced` one, to its heads."""
        style = self.plan.style
        if style is None or style.kind not in ("partial", "sliced") or not self.region.is_open:
            return whole
        if style.kind == "sliced":
            ranks = self.region.world.mesh.tensor
            cut = even_cut([whole.shape[style.slice_dim]], ranks, style.slice_dim)
            own = take_slice(whole, self.region.world, cut, cut.dim, self.plan.name)
        else:
            own = copy_to_tp(whole, self.region.world, self.plan.name)
        if self.region.audit:
            self.region.audit.opened(own.grad_fn, self.plan.name)
        return own


def parallelize(parameters: Iterable[Sharded], world: World, audit: Audit | None) -> TPRegion:
    """Compute with these parameters as their rules say."""
    region = TPRegion(world, audit)
    for parameter in parameters:
        if (plan := parameter.shard.plan) is not None and plan.style is not None:
            parameter.shard.style = TPStyle(region, plan)
    return region


def _is_cut(weight: object) -> bool:
    return (
        isinstance(weight, Sharded)
        and weight.shard.layout.cut is not None
        and weight.shard.plan is not None
        and weight.shard.plan.style != EXPERT_STYLE
    )


def _linear(func: Function, args: Args, kwargs: Kwargs) -> object:
    given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
    if not _is_cut(given["weight"]) or given["weight"].shard.plan.is_head:
        return NotImplemented
    return _multiply(F.linear, given["input"], given["weight"], given.get("bias"), output_dim=0)


def _addmm(func: Function, args: Args, kwargs: Kwargs) -> object:
    if len(args) != 3 or kwargs or not _is_cut(args[2]):
        return NotImplemented

    def product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return input @ weight if bias is None else torch.addmm(bias, input, weight)

    return _multiply(product, args[1], args[2], args[0], output_dim=1)


def _bmm(func: Function, args: Args, kwargs: Kwargs) -> object:
    if len(args) != 2 or kwargs or not _is_cut(args[1]):
        return NotImplemented
    return _multiply(lambda x, stack, _: torch.bmm(x, stack), *args, None, output_dim=2)


def _multiply(
    product: Product, input: Tensor, weight: Sharded, bias: Tensor | None, output_dim: int
) -> Tensor:
    shard = weight.shard
    world, cut, name = shard.world, shard.layout.cut, shard.name
    assert cut is not None and shard.plan is not None and shard.plan.style is not None
    style, region = shard.plan.style, cast(TPStyle, shard.style).region
    call_gathered = shard.owner.call_gathered
    if isinstance(input, Sharded):
        input = input[...]
    if input.ndim > 2 and weight.ndim == 2 and cut.length(0) != cut.length(-1):
        # On simulated ranks, torch 2.11 would give every rank's product the first one's shape.
        rows = _multiply(product, input.flatten(0, -2), weight, bias, output_dim)
        return rows.unflatten(0, input.shape[:-1])
    if cut.dim == output_dim:
        if bias is not None and not _is_cut(bias):
            bias = take_slice(bias[...], world, cut, -1, name)
        stays_split = style.kind == "colwise" and not style.gather_output
        if stays_split:
            region.open()
        input, saving, _ = (region.shared_input if stays_split else region.whole_input)(input, name)
        with saving():
            output = call_gathered(product, (input, weight, bias), {}, sliced=True, may_round=True)
        if stays_split and region.audit:
            base = output if output._base is None else output._base  # a write drops a view's node
            region.audit.opened(base.grad_fn, name)
            region.audit.await_row(name)
        return cast(Tensor, output) if stays_split else join_slices(output, world, cut, -1, name)

    if style.kind == "rowwise" and not style.split_input:
        positions, regathers = region.positions_of(input := plain(input)), region.regathers()
        region.close()
        input = region.audit.closing(input, name) if region.audit else input
    else:
        positions, input = None, take_slice(plain(input), world, cut, -1, name)
    if positions is not None:
        partial_sums = call_gathered(
            product, (input, weight, None), {}, sliced=True, may_round=True
        )
        for regather in regathers:
            regather.overlap_with(partial_sums)
        own = positions.run("scatter", positions.stacked(partial_sums))
        output = SequenceShard.of(own, positions)
        return output if bias is None else output + bias.to(output.dtype)

    def summed(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = reduce_from_tp(product(input, weight, None), world, name)
        return output if bias is None else output + bias.to(output.dtype)

    return cast(
        Tensor, call_gathered(summed, (input, weight, bias), {}, sliced=True, may_round=True)
    )


def _embedding(func: Function, args: Args, kwargs: Kwargs) -> object:
    ids, weight = args
    if (
        not _is_cut(weight)
        or kwargs.get("max_norm") is not None
        or kwargs.get("scale_grad_by_freq")
    ):
        return NotImplemented
    world, cut, name = weight.shard.world, weight.shard.layout.cut, weight.shard.name
    call_gathered = weight.shard.owner.call_gathered
    if cut.dim == 1:
        return join_slices(call_gathered(func, args, kwargs, sliced=True), world, cut, -1, name)
    if any(len(spans) > 1 for spans in cut.spans):
        return NotImplemented

    def own_rows(at: MeshCoord, ids: Tensor) -> tuple[Tensor, Tensor]:
        ((start, length),) = cut.spans[at.tensor]
        # An id beyond the table counts as every rank's own, so that torch refuses it on all.
        elsewhere = ((ids >= 0) & (ids < start)) | ((ids >= start + length) & (ids < len(weight)))
        return (ids - start).masked_fill(elsewhere, 0), elsewhere.unsqueeze(-1)

    rows, elsewhere = world.each(own_rows, ids)
    output = call_gathered(func, (rows, weight), {}, sliced=True).masked_fill(elsewhere, 0)
    if (padding := kwargs.get("padding_idx")) is not None:
        output = torch.where((ids == padding % len(weight)).unsqueeze(-1), output.detach(), output)
    return reduce_from_tp(output, world, name)


ROUTES: dict[Function, Route] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    torch.bmm: _bmm,
    F.embedding: _embedding,
}
for _func, _route in ROUTES.items():
    register(_func)(_route)
