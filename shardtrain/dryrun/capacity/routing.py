"""Where tokens go depends on the weights' values, so capacity assumes one routing at a time."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from torch import Tensor

from shardtrain.comm.exchanges import Exchange
from shardtrain.dryrun.capacity.placeholders import DataDependent
from shardtrain.dryrun.report import Stage, size
from shardtrain.parallel.expert import routing
from shardtrain.patching import patched
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.placement import even_spans
from shardtrain.plan.plan import ExpertsPlan, Plan


@contextmanager
def assumed_routing(*, worst: bool) -> Iterator[None]:
    """Balanced, or else every rank's tokens choose as many of this one's experts as they can."""

    def count_traffic(
        plan: ExpertsPlan, at: MeshCoord, ids: Tensor
    ) -> Generator[Exchange, Tensor, routing.Traffic]:
        (tokens, choices), (first, own) = ids.shape, plan.span_of(at)
        counts = [length for _, length in even_spans(tokens * choices, plan.count)]
        if worst:
            counts = [tokens * ((n - first) % plan.count < choices) for n in range(plan.count)]
        spans = routing.reachable(plan, at)
        yield from routing.exchange_counts(plan, at, ids.new_zeros(plan.count))
        sent = [sum(counts[start : start + length]) for start, length in spans]
        return routing.Traffic(sent, [counts[first : first + own]] * len(spans))

    def unknown(*_: object) -> NoReturn:
        raise DataDependent("what a list's experts get depends on the other ranks")

    with ExitStack() as stack:
        stack.enter_context(patched(routing, "count_traffic", count_traffic))
        stack.enter_context(patched(routing, "exchange_values", unknown))
        yield


def describe_routing(measure: Callable[[], int], plan: Plan, stage: Stage) -> None:
    """`measure` gives the peak. The verdict is on balanced routing, which training aims for."""
    balanced, usable = stage.facts["peak_bytes"], stage.facts["usable_bytes"]
    if all(len(experts.cut.spans) == 1 for experts in plan.experts):
        return
    with assumed_routing(worst=True):
        worst = max(measure(), balanced)
    stage.facts["peak_bytes_by_routing"] = {"balanced": balanced, "worst": worst}
    stage.notes.append(
        f"The peak is {size(balanced)} with balanced routing, and {size(worst)} in the worst case,"
        " where every token chooses this rank's experts in every layer."
    )
    if usable is not None and balanced <= usable < worst:
        stage.unchecked.append(
            "How evenly the router spreads tokens. The job fits at least"
            f" {(usable - balanced) / (worst - balanced):.0%} of the way from balanced routing to"
            " the worst case. No token is dropped, so beyond that a rank may run out of memory."
        )
