"""Says so when ranks that are meant to share a model hold copies of much of it."""

from collections import Counter
from collections.abc import Callable
from math import prod

from shardtrain.plan.layout import Replicated
from shardtrain.plan.model import unnumbered
from shardtrain.plan.plan import ParameterPlan, Plan

_LARGE_SHARE = 1 / 3


def copies_of_note(plan: Plan, least_bytes: int = 0) -> list[str]:
    """A sentence for each axis along which a large share of the weights is not divided."""
    mesh, whole = plan.mesh, sum(map(_bytes, plan.parameters))
    ways: list[tuple[int, str, Callable[[ParameterPlan], bool], str]] = [
        (
            mesh.tensor,
            f"all {mesh.tensor} tensor ranks",
            lambda p: p.layout.tensor_ranks == 1,
            "Give them a parallel style, or move ranks from sharding.mesh.tensor to shard."
            + " Experts are split only if tensor times expert is no more than their number."
            * any(experts.cut.tensor_ranks == 1 for experts in plan.experts),
        ),
        (
            mesh.size("shard"),
            "the shard ranks",
            lambda p: (
                isinstance(p.layout.placement, Replicated) and mesh.size(p.layout.shard_axis) > 1
            ),
            "Narrow the rules with spec: replicate to shard them.",
        ),
        (
            mesh.pipeline,
            "several pipeline stages",
            lambda p: len(p.layout.stages) > 1,
            "Name the modules that hold them in sharding.units, unless they are tied.",
        ),
    ]
    notes = []
    for ranks, onto, is_copied, fix in ways:
        copied: Counter[str] = Counter()
        for parameter in filter(is_copied, plan.parameters if ranks > 1 else ()):
            copied[unnumbered(parameter.name)] += _bytes(parameter)
        if copied.total() > max(_LARGE_SHARE * whole, least_bytes):
            notes.append(
                f"{copied.total() / whole:.0%} of the weights are copied onto {onto}, above all"
                f" {copied.most_common(1)[0][0]}. {fix}"
            )
    return notes


def _bytes(parameter: ParameterPlan) -> int:
    return prod(parameter.layout.shape) * parameter.dtype.itemsize
