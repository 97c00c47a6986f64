"""The ranks of one pipeline stage under LocalTensorMode, with the other stages in other threads."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar, cast

from torch import Tensor
from typing_extensions import override

from shardtrain import _torch, trees
from shardtrain.comm.algorithms import COMBINE
from shardtrain.comm.mailboxes import Mailboxes
from shardtrain.comm.simulated import SimulatedWorld
from shardtrain.comm.world import Counts, Op, Pending, Sizes, concatenated
from shardtrain.errors import OutOfStepError
from shardtrain.plan.mesh import AMONG_PEERS, SPANS, Axis, Mesh

T = TypeVar("T")


class SimulatedStage(SimulatedWorld):
    """A collective that spans stages is one within each, and an exchange of their results.

    Pipeline peers have the same place in their stages, so a value passes between them as it is.
    """

    def __init__(self, mesh: Mesh, mode: Any, mailboxes: Mailboxes, stage: int) -> None:
        super().__init__(mesh, mode, stage)
        self._mailboxes, self._stage = mailboxes, stage
        self._latest = "starting"

    def _spans_stages(self, axis: Axis) -> bool:
        return "pipeline" in SPANS[self._scoped(axis)]

    @override
    def agree(self, tag: str, axis: Axis = "world") -> None:
        if axis == "pipeline" or (axis not in AMONG_PEERS and self.spans_stages):
            self._latest = tag
            self._mailboxes.agree(tag=tag, series="pipeline" if axis == "pipeline" else "world")

    @override
    def abandon(self, error: BaseException) -> None:
        self._mailboxes.note_failure()

    def _exchange(self, value: T) -> Pending[list[T]]:
        """Every stage's. Nothing in it may be written afterwards."""
        boxes, stages, purpose = self._mailboxes, range(self.mesh.pipeline), self._latest
        key = boxes.next_key("exchange")
        for other in stages:
            boxes.post((key, self._stage, other), value)
        return Pending(lambda: [boxes.take((key, other, self._stage), purpose) for other in stages])

    def collect(self, value: object) -> list[Any]:
        """For the first stage, every rank's value. The others get nothing, and do not wait."""
        boxes = self._mailboxes
        key, own = boxes.next_key("collect"), self.split(value)
        if self._stage:
            with _torch.without_modes():  # copies, since this stage runs on
                boxes.post(
                    (key, self._stage), trees.mapped(own, Tensor, lambda t: t.detach().clone())
                )
            return []
        later = (boxes.take((key, n), "being recorded") for n in range(1, self.mesh.pipeline))
        return [one for theirs in (own, *later) for one in theirs]

    @override
    def add_up(self, counts: Counts, tag: str) -> Pending[Counts]:
        own = super().add_up(counts, tag)
        if not self.spans_stages:
            return own
        self.agree(tag)
        return self._exchange(own.wait()).then(
            lambda found: {key: sum(c.get(key, 0) for c in found) for one in found for key in one}
        )

    @override
    def gather_objects(self, value: object, tag: str, axis: Axis = "world") -> list[Any]:
        own = super().gather_objects(value, tag, axis)
        if not self._spans_stages(axis):
            return own
        self.agree(tag, axis)
        return [one for theirs in self._exchange(own).wait() for one in theirs]

    @override
    def broadcast_object(self, value: T, tag: str, source: int = 0, axis: Axis = "world") -> T:
        stage, source = divmod(source, self._within.size(axis))
        own = super().broadcast_object(value, tag, source, axis)
        if not self._spans_stages(axis):
            return own
        self.agree(tag, axis)
        return self._exchange(own).wait()[stage]

    def _across(
        self, own: Pending[Tensor], axis: Axis, result: Callable[[list[Tensor]], Tensor]
    ) -> Pending[Tensor]:
        """Overwrites this stage's result with that of all."""
        if not self._spans_stages(axis):
            return own
        tensor = own.wait()

        def finish(found: list[Tensor]) -> Tensor:
            self.each(lambda at, into, parts: into.detach().copy_(result(parts)), tensor, found)
            return tensor

        return self._exchange(self._copy(tensor)).then(finish)

    def _copy(self, tensor: Tensor) -> Tensor:
        return cast(Tensor, self.each(lambda at, own: own.detach().clone(), tensor))

    @override
    def _all_reduce(self, tensor: Tensor, axis: Axis, op: Op) -> Pending[Tensor]:
        own = super()._all_reduce(tensor, axis, op)
        return self._across(own, axis, lambda parts: reduce(COMBINE[op], parts))

    @override
    def _broadcast(self, tensor: Tensor, axis: Axis, source: int) -> Pending[Tensor]:
        stage, source = divmod(source, self._within.size(axis))
        return self._across(super()._broadcast(tensor, axis, source), axis, lambda own: own[stage])

    @override
    def _all_gather(self, local: Tensor, axis: Axis, sizes: Sizes) -> Pending[Tensor]:
        own = super()._all_gather(local, axis, sizes)
        if not self._spans_stages(axis):
            return own
        found = self._exchange(own.wait())
        return found.then(lambda parts: self.each(lambda at, own: concatenated(own), parts))

    @override
    def send_to_stage(self, tensor: Tensor, direction: int) -> Pending[Tensor]:
        """As on NCCL, it ends only when its receive has begun."""
        boxes, to = self._mailboxes, (self._stage + direction) % self.mesh.pipeline
        key = boxes.next_key("transfer", self._stage, direction)
        boxes.post((key, "sent"), self._copy(tensor))
        purpose = f"sending {_CARGO[direction]} to stage {to}"
        return Pending(lambda: boxes.take((key, "expected"), purpose)).then(lambda _: tensor)

    @override
    def receive_from_stage(self, into: Tensor, direction: int) -> Pending[Tensor]:
        boxes, source = self._mailboxes, (self._stage - direction) % self.mesh.pipeline
        key = boxes.next_key("transfer", source, direction)
        boxes.post((key, "expected"), None)

        def finish() -> Tensor:
            sent = boxes.take((key, "sent"), f"receiving {_CARGO[direction]} from stage {source}")
            with _torch.without_modes():
                pairs = zip(self.split(sent), self.split(into), strict=True)
                for one, other in pairs:
                    if (one.shape, one.dtype) != (other.shape, other.dtype):
                        raise OutOfStepError(
                            f"Stage {source} sends {one.dtype} {list(one.shape)}, and stage"
                            f" {self._stage} expects {other.dtype} {list(other.shape)}."
                        )
            return cast(Tensor, sent)

        return Pending(finish)


_CARGO = {1: "activations", -1: "gradients"}
