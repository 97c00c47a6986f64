"""Sharded tensors of one kind, which travel in one all-gather and one reduce-scatter."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from shardtrain.comm.tags import LoneRead
from shardtrain.comm.world import Pending
from shardtrain.errors import ShardingError
from shardtrain.parallel.data.packing import (
    BoxPacking,
    FlatPacking,
    Gradients,
    InARow,
    Packing,
    ReplicatedPacking,
)
from shardtrain.plan.layout import Flat, Replicated
from shardtrain.plan.mesh import Axis, MeshCoord
from shardtrain.tensor.refusals import refuse
from shardtrain.tensor.shard import LocalShard
from shardtrain.tensor.sharded import Sharded

if TYPE_CHECKING:
    from shardtrain.tensor.host import Host


def gather_dtype(shard: LocalShard) -> torch.dtype | None:
    return shard.plan.gather_dtype if shard.plan is not None else None


def kind_of(tensor: Sharded) -> tuple[object, ...]:
    shard = tensor.shard
    placement = shard.layout.placement
    if isinstance(placement, Flat):
        return placement.buffer, placement.chunk  # the plan has sorted these by kind
    cut_along = shard.layout.cut and shard.layout.cut.axis
    return type(placement), cut_along, tensor.dtype, gather_dtype(shard), tensor.requires_grad


class Bucket:
    """Owns the flat buffer in which its tensors' shards lie, and the one for their gradients."""

    def __init__(self, tensors: Sequence[Sharded], label: str, *, lone: bool) -> None:
        """A `lone` bucket borrows one tensor. Any other moves its tensors into one buffer."""
        first = tensors[0].shard
        self.tensors = list(tensors)
        self.label = label
        self.world = first.world
        self.gather_dtype = None if lone else gather_dtype(first)
        self._lone = lone
        self._joined: Tensor | None = None  # of gradients, while a backward fills it
        self._placed: dict[int, Tensor] = {}
        self._replicated = isinstance(first.layout.placement, Replicated)
        packing: type[Packing] = BoxPacking
        if self._replicated:
            packing = ReplicatedPacking
        elif isinstance(first.layout.placement, Flat) and not lone:
            packing = FlatPacking
        self._axis = first.layout.shard_axis
        self._packing = packing(
            [tensor.shard.layout for tensor in tensors], self.world.mesh.size(self._axis)
        )
        self._lengths = self.world.each(self._packing.lengths)
        self._flat: Tensor | None = None
        if not lone:
            self._own_flat()

    def unpack(self) -> None:
        """A member has a new shard: build the buffer again before it is next used."""
        self._flat = None

    @property
    def _host(self) -> "Host | None":
        """If the buffer rests there."""
        shard = self.tensors[0].shard
        return shard.host if shard.on_host else None

    def _own_flat(self) -> Tensor:
        if self._lone:
            return self.tensors[0].shard.local
        if self._flat is None:
            shards = [tensor.shard for tensor in self.tensors]
            for shard in shards:
                if (shard.local.dtype, shard.device) != (shards[0].local.dtype, shards[0].device):
                    raise ShardingError(
                        f"{shard.name} and {shards[0].name} are gathered together, but one changed"
                        " its dtype or device after sharding. Convert it before the Trainer starts."
                    )
            self._flat = self.world.each(self._packing.flatten, [shard.local for shard in shards])
            if (host := self._host) is not None:
                self._flat = host.pinned_like(self._flat).copy_(self._flat)
            views = self.world.each(self._packing.local_views, self._flat)
            for shard, view in zip(shards, views, strict=True):
                if type(view) is Tensor and view.is_inference() == shard.local.is_inference():
                    shard.local.data = view  # an optimizer may know the object
                else:
                    shard.local = view
        return self._flat

    def gather(self, rounded: bool) -> Pending[list[Tensor]]:
        """Each tensor's slice, in a new buffer, so whoever still holds an old one is unharmed."""
        if torch.jit.is_tracing():
            refuse("trace", self.label)
        if self._lone and self.world.mesh.pipeline > 1:
            if self.world.spans_stages:
                return self._gather_for_all_stages()
            if self.world.coords[0].pipeline not in self.tensors[0].shard.layout.stages:
                raise ShardingError(
                    f"{self.label} is read during a block or a backward of a stage that does not"
                    " hold it. Pass it to the block as an argument, or choose another"
                    " sharding.pipeline.split."
                )
        with _ordinary_tensors():
            flat, host = self._own_flat(), self._host
            device, dtype = self.tensors[0].shard.device, flat.dtype
            if rounded and self.gather_dtype is not None:
                dtype = self.gather_dtype
            if host is None or self._lone:  # which is wanted at once
                joined = self._join(flat if host is None else host.to_card(flat), dtype)
            else:
                joined = host.upload(flat, lambda on_card: self._join(on_card, dtype))

        def slices(joined: Tensor) -> list[Tensor]:
            with _ordinary_tensors():
                return list(self.world.each(self._packing.unpack, joined.to(device)))

        return joined.then(slices)

    def _join(self, flat: Tensor, dtype: torch.dtype) -> Pending[Tensor]:
        if self._replicated:
            return Pending.done(flat.to(dtype, copy=flat.is_inference()))
        tag = LoneRead(f"gathering {self.label} as {dtype}") if self._lone else None
        return self.world.gather_shards(flat, dtype, self._axis, tag, self._lengths)

    def _gather_for_all_stages(self) -> Pending[list[Tensor]]:
        world, shard = self.world, self.tensors[0].shard
        at, source = world.coords[0], shard.layout.stages[0]
        world.agree(LoneRead(f"gathering {self.label} from stage {source}"))
        with _ordinary_tensors():
            if at.pipeline == source:
                with world.within_stage():
                    (value,) = self.gather(rounded=False).wait()
            else:
                value = shard.local.new_empty(shard.layout.slice_shape(at))
            shared = world.broadcast(value.to(world.device), "pipeline", None, source).wait()
            return Pending.done([shared.to(shard.device)])

    def place_for_gradient(self, index: int, dtype: torch.dtype) -> Tensor | None:
        """Where the next `reduce` in this dtype wants a slice's gradient, if that is one place."""
        world, packing = self.world, self._packing
        if not isinstance(packing, InARow) or index in self._placed:
            return None
        if self._joined is None:
            self._joined = world.each(packing.empty, dtype, world.pool)
        place = self._placed[index] = world.each(packing.view, self._joined, index)
        return cast(Tensor, place)

    def has_placed(self, index: int, gradient: Tensor) -> bool:
        return self._placed.get(index) is gradient

    def drop_gradients(self) -> None:
        self._joined, self._placed = None, {}

    def _packed(self, gradients: Gradients, dtype: torch.dtype) -> Tensor:
        world, joined, placed = self.world, self._joined, self._placed
        self.drop_gradients()
        if joined is None or joined.dtype != dtype:
            return cast(Tensor, world.each(self._packing.pack, gradients, dtype, world.pool))
        in_place = {index for index, place in placed.items() if gradients[index] is place}
        fill = cast(InARow, self._packing).fill
        return cast(Tensor, world.each(fill, joined, gradients, in_place))

    def reduce(
        self, gradients: Gradients, dtype: torch.dtype
    ) -> Generator[None, None, list[Tensor]]:
        """Average slice gradients, once the ranks have agreed to. Yields where it would wait."""
        world, local = self.world, self.tensors[0].shard.local
        if dtype == torch.float32 or local.is_complex():
            dtype = torch.promote_types(dtype, local.dtype)  # the default never loses precision
        flat = self._packed(gradients, dtype)
        del gradients
        copies: Axis = "replicate"
        if not self._replicated:
            pending = world.reduce_scatter(flat, self._axis, None, self._lengths)
            del flat
            yield
            flat = pending.wait()
        else:  # an expert's gradient is summed over the expert axis already
            copies = "gradient" if self._axis == "shard" else "expert_gradient"
        if self._replicated or world.mesh.replicate > 1:
            pending = world.all_reduce(flat, copies, None)
            yield
            flat = pending.wait()
        if self.tensors[0].shard.layout.tensor_ranks == 1 and world.mesh.tensor > 1:
            # Tensor peers computed the same gradient, but GPU kernels need not agree to the bit.
            pending = world.broadcast(flat, "tensor", None)
            yield
            flat = pending.wait()
        ranks = world.mesh.size("gradient")

        host = self._host

        def averaged(at: MeshCoord, flat: Tensor) -> Tensor:
            if ranks > 1:
                flat.div_(ranks)
            return flat.to(flat.device if host else local.device, local.dtype)

        flat = world.each(averaged, flat)
        if host is not None:
            transfer = host.download([flat], [flat := host.pinned_like(flat)])
            try:
                yield
            finally:  # also if the backward has failed, since the card's memory is freed next
                transfer.wait_on_card()
            transfer.wait_on_host()
        return list(world.each(self._packing.local_views, flat))


@contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """Tensors made in inference mode do not count their writes, and those must be seen."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
