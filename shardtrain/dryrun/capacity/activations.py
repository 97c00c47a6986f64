"""What the activations at the peak are, where they were made, and which key would shrink them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.dryrun import places
from shardtrain.dryrun.modules import ModuleTracker
from shardtrain.dryrun.report import size
from shardtrain.engine.engine import Engine
from shardtrain.plan.model import unnumbered
from shardtrain.plan.plan import Plan

LOGITS, SAVED_INPUTS, IN_BLOCKS, ATTENTION = "logits", "saved_inputs", "in_blocks", "attention"
RECOMPUTED, BACKWARD, IN_FLIGHT, OTHER = "recomputed", "backward", "other_micro_batches", "other"


class Origin(NamedTuple):
    """Of one allocation."""

    kind: str
    module: str = ""


class Origins:
    """Says of each new tensor what it is, from what the model is doing just then."""

    def __init__(self, modules: ModuleTracker) -> None:
        self._modules = modules
        self._engines: list[Engine] = []
        self._vocabularies: set[int] = set()

    def watch_model(self, root: nn.Module, engine: Engine) -> None:
        self._engines.append(engine)
        tables = [module for module in root.modules() if isinstance(module, nn.Embedding)]
        widths = {table.embedding_dim for table in tables}
        self._vocabularies |= {table.num_embeddings for table in tables} - widths

    def __call__(self, tensor: Tensor) -> Origin:
        return Origin(self._kind_of(tensor), self._modules.innermost)

    def _kind_of(self, tensor: Tensor) -> str:
        inside = [engine for engine in self._engines if len(engine.scheduler.running) > 1]
        in_backward = _torch.in_backward()
        is_recomputing = in_backward and torch.is_grad_enabled()
        if inside or is_recomputing:
            if not is_recomputing and inside[0].plan.checkpointed:
                return SAVED_INPUTS  # nothing else of such a forward lasts
            if tensor.ndim > 3 and tensor.shape[-2] > 1 and tensor.shape[-1] >= tensor.shape[-2]:
                return ATTENTION
            return RECOMPUTED if is_recomputing else IN_BLOCKS
        if tensor.ndim > 1 and tensor.shape[-1] in self._vocabularies:
            return LOGITS
        return BACKWARD if in_backward else OTHER


def present_place() -> str:
    """The user's line, or in backward the operation."""
    if _torch.in_backward() and not torch.is_grad_enabled():
        if (node := _torch.running_node()) is None:
            return "the end of the backward"
        return f"the backward of {node.name().partition('Backward')[0].lstrip('_')}"
    line = next((frame for frame in places.callers() if places.owner(frame) == "user"), None)
    return "the loop" if line is None else places.place(line)


def by_kind_and_module(found: Iterable[tuple[Origin, int]]) -> dict[str, dict[str, int]]:
    """The largest first, with repeated blocks folded."""
    kinds: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    for origin, nbytes in found:
        kinds[origin.kind] += nbytes
        modules[unnumbered(origin.module)] += nbytes * bool(origin.module)
    return {"by_kind": dict(kinds.most_common()), "by_module": dict((+modules).most_common())}


def remedies(kinds: dict[str, int], plan: Plan, *, on_cuda: bool, samples: int | None) -> list[str]:
    """The key that would save most comes first. Another moment may then be the peak."""
    found = sorted(_savings(Counter(kinds), plan, on_cuda), reverse=True)
    worth_it = [
        f"{text} (saves up to {size(saved)})"
        for saved, text in found
        if 20 * saved > sum(kinds.values())
    ]
    if samples is None or samples > 1:
        worth_it.append("make the batch smaller and raise trainer.accumulate_grad_batches")
    return worth_it or ["make the samples smaller"]


def _savings(kinds: Counter[str], plan: Plan, on_cuda: bool) -> Iterator[tuple[int, str]]:
    options, mesh = plan.options, plan.mesh
    saved = kinds[IN_BLOCKS] + kinds[ATTENTION] + kinds[IN_FLIGHT]
    if not options.chunked_loss:
        yield kinds[LOGITS], "set sharding.chunked_loss=true"
    if not plan.checkpointed:
        yield saved, "set sharding.activation_checkpointing=true"
    elif on_cuda and options.offload != "all":
        yield kinds[SAVED_INPUTS], "set sharding.offload=all"
    if mesh.tensor > 1 and not options.sequence_parallel:
        yield (
            kinds[SAVED_INPUTS] * (mesh.tensor - 1) // mesh.tensor,
            "set sharding.sequence_parallel=true",
        )
    if mesh.shard % 2 == 0:
        in_blocks = saved + kinds[SAVED_INPUTS] + kinds[RECOMPUTED]
        yield in_blocks // 2, f"set sharding.mesh.context={2 * mesh.context} for a transformer"
