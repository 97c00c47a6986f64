"""One part of a packed weight as a sharded tensor of its own, for state dicts and checkpoints."""

from dataclasses import replace

from torch import Tensor

from shardtrain.formats.base import ROW, Field
from shardtrain.plan.layout import Box, Boxes, Flat, Layout, Placement, Replicated
from shardtrain.plan.mesh import MeshCoord
from shardtrain.tensor.shard import LocalShard
from shardtrain.tensor.sharded import Sharded


class _Window(LocalShard):
    """Shares the packed weight's memory, so a write to it is a write to that."""

    def __init__(self, packed: LocalShard, field: Field, name: str) -> None:
        placement = _placement(packed.layout.placement, field)
        layout = replace(packed.layout, shape=field.shape, placement=placement)
        local = packed.world.each(_own_elements, packed.layout, packed.local, field)
        vars(self).update(vars(packed.like(local)), layout=layout, name=name, parameter_name=name)
        self._packed = packed

    def before_write(self) -> None:
        self._packed.before_write()

    def changed(self) -> None:
        super().changed()
        self._packed.changed()


def window(packed: Sharded, field: Field, name: str) -> Sharded:
    return Sharded(_Window(packed.shard, field, name))


def own_bytes(at: MeshCoord, layout: Layout, field: Field) -> tuple[slice, slice]:
    """Those of a field that a rank holds: where among its own, and where in the field."""
    boxes = layout.boxes(at)  # one run, since the plan refuses any other cut
    first = boxes[0].offsets[0] * ROW + boxes[0].offsets[1] if boxes else 0
    start, stop = max(first, field.start), min(first + layout.local_numel(at), field.stop)
    if start >= stop:
        return slice(0, 0), slice(0, 0)
    return slice(start - first, stop - first), slice(start - field.start, stop - field.start)


def _own_elements(at: MeshCoord, layout: Layout, local: Tensor, field: Field) -> Tensor:
    own = local[own_bytes(at, layout, field)[0]]
    return own.view(field.dtype) if len(own) else own.new_empty(0, dtype=field.dtype)


def _placement(packed: Placement, field: Field) -> Placement:
    size = field.dtype.itemsize
    if isinstance(packed, Flat):
        start = (packed.start + field.start) // size
        return replace(packed, start=start, chunk=packed.chunk // size)
    if isinstance(packed, Replicated):
        return packed

    def boxes_of(rows: Box) -> tuple[Box, ...]:
        first, length = rows.offsets[0] * ROW - field.start, rows.numel
        run = Flat(buffer=0, start=-first // size, chunk=length // size)
        return Layout(shape=field.shape, placement=run).boxes(MeshCoord())

    return Boxes(tuple(tuple(own and boxes_of(own[0]) for own in held) for held in packed.held))
