"""Rough memory and time of any layout, scaled from the trace of a data-parallel one.

They only decide which layouts are traced. No figure from here reaches a report.
"""

from collections import Counter
from collections.abc import Iterable
from math import prod
from statistics import mode

from shardtrain.dryrun.report import Stage
from shardtrain.dryrun.search.space import Candidate
from shardtrain.dryrun.timing.cost import step_seconds
from shardtrain.dryrun.timing.hardware import Hardware
from shardtrain.dryrun.timing.work import BATCHES, FIRST, HOST_LINK, ON_HOST, TOKENS
from shardtrain.plan.plan import EXPERT_STYLE, ParameterPlan, Plan

_Counts = Counter[tuple[str, ...]]
_WHOLE_UNDER_TENSOR = 0.36  # of a transformer block's activations: its norms and residuals
_CHUNK = 0.1  # of whole logits' memory
_FORWARD = 1 / 3  # of a batch's work
_EXPERTS_CHOSEN = 2
# How often a batch reads or writes each weight outside products, and a step each of a rank's own.
_PASSES_IN_A_BATCH, _PASSES_IN_A_STEP = 4, 20


def _numel(parameters: Iterable[ParameterPlan]) -> int:
    return sum(prod(parameter.layout.shape) for parameter in parameters)


class Estimate:
    """`traced` is the capacity stage of `plan`, with nothing split, recomputed or offloaded."""

    def __init__(self, plan: Plan, blocks: int, traced: Stage, hardware: Hardware) -> None:
        self._hardware, self._schedule = hardware, plan.schedule
        self._work, self._blocks = traced.work, max(blocks, 1)
        self._window = max(traced.work[BATCHES], 1)
        units, parameters = plan.units_of_blocks, plan.parameters
        outside = [p for unit in plan.units if unit.end or not unit.name for p in unit.parameters]
        self._itemsize = mode(p.dtype.itemsize for p in parameters if p.dtype.is_floating_point)
        self._rounded = min((p.gather_dtype or p.dtype).itemsize for p in parameters)
        self._rounded = max(self._rounded, 2)  # quantised weights make no such activations
        self._weights = _numel(parameters)
        self._trained = _numel(p for p in parameters if p.trainable) / self._weights
        self._experts = _numel(p for p in parameters if p.style == EXPERT_STYLE) / self._weights
        self._root = _numel(outside)
        self._unit = max((_numel(unit.parameters) for unit in units), default=0)
        shards = plan.mesh.size("shard")
        self._state = {part: n * shards for part, n in traced.facts["state_bytes"].items()}

        kinds = Counter(traced.facts["activations"]["by_kind"])
        self._saved, self._logits = kinds["in_blocks"] + kinds["attention"], kinds["logits"]
        self._other = kinds["other"] * (self._saved > 0)
        flops = sum(n for key, n in self._work.items() if key[:2] == (FIRST, "product"))
        rows = (traced.work[TOKENS] or flops / (6 * self._weights)) / self._window
        width = mode(n for p in parameters for n in p.layout.shape or (1,))
        self._hidden = rows * width  # elements that pass from block to block
        head = max((_numel([p]) for p in outside), default=0) * (self._logits > 0)
        self._head = min(6 * rows * self._window * head / max(flops, 1), 1)  # of the products

    def peak_bytes(self, one: Candidate) -> float:
        mesh, state = one.mesh, dict(self._state)
        if one.offload != "none":
            state = {} if one.offload == "all" else state | {"optimizer_state": 0}
        whole = (self._root + 2 * self._unit * self._local(one)) / mesh.tensor
        gathered = whole * (self._rounded + self._itemsize * self._trained)
        activations, held = self._activations(one), sum(state.values()) / mesh.size("model")
        stepping = self._state["gradients"] / mesh.size("model") * (one.offload == "none")
        return held + max(gathered + activations, stepping)

    def gathered_bytes(self, one: Candidate) -> float:
        """Of all the blocks that a rank runs."""
        blocks = (self._weights - self._root) * self._local(one) * self._rounded
        return blocks / (one.mesh.tensor * one.mesh.pipeline)

    def _activations(self, one: Candidate) -> float:
        mesh = one.mesh
        kept = saved = self._saved * self._share(one, _WHOLE_UNDER_TENSOR)
        working = saved / self._blocks * (0.3 + one.activation_checkpointing)
        if one.activation_checkpointing:
            between = self._blocks * self._hidden * self._share(one, 1)
            kept = between * self._itemsize * (one.offload != "all")
            if one.selective_checkpointing:
                heads = self._blocks * self._hidden * self._share(one, 0)
                results = heads * (1 + 2 * (mesh.context > 1)) + between * (mesh.tensor > 1)
                kept += results * self._rounded
        ahead = self._window if self._schedule.name == "gpipe" else mesh.pipeline
        kept *= min(ahead, self._window) / mesh.pipeline if mesh.pipeline > 1 else 1
        logits = self._logits * (_CHUNK * self._share(one, 0) if one.chunked_loss else 1)
        return kept + self._other + max(logits, working)

    def batches_per_second(self, one: Candidate) -> float:
        bubbles = one.mesh.pipeline - 1
        parts = step_seconds(
            self._operations(one) + self._collectives(one),
            one.mesh,
            self._hardware,
            units=self._blocks // one.mesh.pipeline,
            idle_share=bubbles / (bubbles + self._window),
            compiled=False,
        )
        return self._window * one.mesh.size("data") / sum(parts)

    def _operations(self, one: Candidate) -> _Counts:
        mesh, again = one.mesh, 1 + _FORWARD * one.activation_checkpointing
        repeats = mesh.tensor > 1 or mesh.pipeline > 1  # the chunked head's forward
        head = (1 + _FORWARD * repeats) / mesh.context if one.chunked_loss else 1
        factors = {
            "product": ((1 - self._head) * again / mesh.context + self._head * head) / mesh.tensor,
            "attention": self._share(one, 0) * (1 if one.selective_checkpointing else again),
        }
        found = {key: n * factors[key[1]] for key, n in self._work.items() if key[1] in factors}
        of_weights = _PASSES_IN_A_BATCH * self._window * self._weights * self._itemsize
        of_weights = min(of_weights, traffic := self._work[FIRST, "traffic", ""])
        found[FIRST, "traffic", ""] = of_weights * self._local(one) / mesh.tensor + (
            traffic - of_weights
        ) * again * self._share(one, _WHOLE_UNDER_TENSOR)
        counts = Counter({key: int(n / mesh.pipeline) for key, n in found.items()})
        own = self._state["gradients"] // mesh.size("model")
        stepping = (FIRST, "traffic", "") if one.offload == "none" else ON_HOST
        counts[stepping] += _PASSES_IN_A_STEP * own
        counts[HOST_LINK] = 3 * own * {"none": 0, "optimizer": 1, "all": self._window}[one.offload]
        return counts

    def _collectives(self, one: Candidate) -> _Counts:
        mesh, counts = one.mesh, _Counts()
        blocks = self._window * self._blocks / mesh.pipeline

        def add(kind: str, axis: str, ranks: int, calls: float, nbytes: float) -> None:
            if ranks > 1:
                counts["calls", kind, axis] += int(calls) or 1
                counts["bytes", kind, axis] += int(nbytes)

        weights = self._weights / (mesh.pipeline * mesh.tensor)
        for axis, ranks, share in (
            ("shard", mesh.size("shard"), 1 - self._experts * (mesh.expert > 1)),
            ("expert_shard", mesh.expert_shard, self._experts * (mesh.expert > 1) / mesh.expert),
        ):
            moved = self._window * weights * share
            add("all_gather", axis, ranks * (share > 0), 2 * blocks, 2 * moved * self._rounded)
            add("reduce_scatter", axis, ranks * (share > 0), blocks, 4 * moved * self._trained)
        own = 4 * weights * self._trained / mesh.size("shard")
        add("all_reduce", "replicate", mesh.replicate, blocks / self._window, own)

        passes = 2 + (one.activation_checkpointing and not one.selective_checkpointing)
        hidden = blocks * passes * self._hidden * self._rounded / mesh.context
        add("all_reduce", "tensor", mesh.tensor, 2 * passes * blocks, 2 * hidden)
        add("all_to_all", "context", mesh.context, 2 * passes * blocks, 3 * hidden / mesh.tensor)
        add("all_to_all", "expert", mesh.expert, 2 * passes * blocks, 2 * _EXPERTS_CHOSEN * hidden)
        return counts

    def _local(self, one: Candidate) -> float:
        """The share of a block's weights with which one rank along `expert` computes."""
        return 1 - self._experts + self._experts / one.mesh.expert

    @staticmethod
    def _share(one: Candidate, whole: float) -> float:
        """A rank's, of activations of which only sequence parallelism splits the part `whole`."""
        whole *= not one.sequence_parallel
        return (whole + (1 - whole) / one.mesh.tensor) / one.mesh.context
