"""Logits that are not computed until something needs more of them than a loss does."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, ClassVar, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.parallel.loss.head import Head
from shardtrain.parallel.loss.statistics import Transform, apart, chunk_length
from shardtrain.tensor import shapes
from shardtrain.tensor.activation import (
    Activation,
    Values,
    plain,
    recording_if,
    refuse_write,
    warn_at_users_line,
)
from shardtrain.tensor.shard import Args, Function, Kwargs

# Returns the result, or NotImplemented for whole logits.
Rule = Callable[["LazyLogits", Function, Args, Kwargs], Any]
_FEW = 2**16  # logits, of which nobody need be told


@dataclass(eq=False)
class Family:
    """One call's logits and all that is derived from them. Either all are whole, or none is."""

    head: Head
    members: "WeakValueDictionary[int, Recipe]" = field(default_factory=WeakValueDictionary)
    count: int = 0
    is_whole: bool = False
    versions: list[tuple[Tensor, int]] = field(default_factory=list)  # of the whole ones, when new

    def require_unwritten(self) -> None:
        """For a gradient that goes through a member's own node, which knows only its recipe."""
        if any(_torch.version_of(whole) != version for whole, version in self.versions):
            refuse_write("a gradient hook or a custom autograd.Function on the logits")


@dataclass(eq=False)
class Recipe:
    """Which of the head's rows these are, and what has been done to their elements."""

    family: Family
    rows: Tensor  # their numbers, in the tensor's shape less the vocabulary
    vocabulary_dim: int
    dtype: torch.dtype
    recording: bool  # whether gradients reach the head
    from_parent: Callable[..., Tensor]  # the same step on whole logits
    parent: "Recipe | None" = None
    steps: tuple[Transform, ...] = ()
    is_normalised: bool = False  # by log_softmax, after the steps
    whole: Tensor | None = None

    @property
    def transform(self) -> Transform:
        """Not a method, with which a loss's graph would keep the family and its head alive."""
        return partial(reduce, lambda logits, step: step(logits), self.steps)

    def afresh(self) -> Tensor:
        return self.from_parent() if self.parent is None else self.from_parent(self.parent.afresh())


class LazyLogits(Activation):
    """Rules work on its recipe. For any other function its whole family is computed, as it would
    have been without a recipe, so views and writes mean what they always do."""

    state: Recipe
    PRECEDENCE = 0
    rules: ClassVar[dict[Function, Rule]] = {}
    pointwise: ClassVar[Rule]

    @staticmethod
    def of(recipe: Recipe) -> "LazyLogits":
        family = recipe.family
        family.members[family.count], family.count = recipe, family.count + 1
        with torch.set_grad_enabled(recipe.recording):
            return cast(LazyLogits, _Lazy.apply(recipe, *family.head.inputs)).with_own_node()

    def derived(self, from_parent: Transform, **changes: Any) -> "LazyLogits":
        recipe, grad_mode = self.state, torch.is_grad_enabled()
        changes.setdefault("recording", recipe.recording and grad_mode)
        self.is_bypassed |= changes["recording"]
        step = torch.set_grad_enabled(grad_mode)(from_parent)
        return LazyLogits.of(replace(recipe, parent=recipe, from_parent=step, **changes))

    def whole(self) -> Tensor:
        family = self.state.family
        if self.must_use_node:
            family.require_unwritten()
            return cast(Tensor, Values.apply(self))
        if not family.is_whole:
            family.is_whole = True
            for _, recipe in sorted(family.members.items()):
                parents = [] if recipe.parent is None else [recipe.parent.whole]
                with recording_if(not family.head.hidden.is_inference()):
                    recipe.whole = recipe.from_parent(*parents)
                family.versions.append((recipe.whole, _torch.version_of(recipe.whole)))
        self.is_bypassed |= torch.is_grad_enabled()
        return cast(Tensor, self.state.whole)

    def tied(self, tie: Callable[[Tensor], Tensor]) -> Tensor:
        if self.state.family.is_whole or self.must_use_node:
            return super().tied(tie)
        hidden, *weights = (head := self.state.family.head).inputs
        head.replace(tie(hidden), *weights)  # type: ignore[arg-type]
        return self.derived(lambda whole: whole)

    def source(self) -> Tensor:
        if self.state.family.is_whole or self.must_use_node:
            return super().source()
        return next(t for t in self.state.family.head.inputs if t is not None and t.requires_grad)

    @classmethod
    def compute(cls, func: Function, args: Args, kwargs: Kwargs) -> Any:
        first, *others = trees.leaves((args, kwargs), LazyLogits)
        family = first.state.family
        rule = cls.rules.get(func) or (cls.pointwise if shapes.is_pointwise(func, args) else None)
        is_simple = not others and args and "out" not in kwargs and first.numel()
        if rule and is_simple and not (family.is_whole or first.must_use_node):
            result = rule(first, func, args, kwargs)
            if result is not NotImplemented:
                return result
        head = family.head
        rows = len(head.hidden)
        if (
            not family.is_whole
            and rows * head.width > _FEW
            and chunk_length(rows, head.width) < rows
        ):
            warn_at_users_line(
                f"sharding.chunked_loss: {shapes.name_of(func)} needs the whole logits of"
                f" {head.name}, {rows:,} by {head.width:,}. The numbers are right, but no memory is"
                " saved.",
                head.world,
            )
        args, kwargs = trees.mapped((args, kwargs), LazyLogits, LazyLogits.whole)
        return func(*args, **kwargs)


class _Lazy(torch.autograd.Function):
    """Forward: logits without values. Backward, which rules go around: through whole ones."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, hidden: Tensor, *_: Tensor | None) -> Tensor:
        ctx.recipe, shape = recipe, list(recipe.rows.shape)
        shape.insert(recipe.vocabulary_dim, recipe.family.head.width)
        return LazyLogits.blank(recipe, tuple(shape), recipe.dtype, hidden.device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        recipe, wanted = ctx.recipe, ctx.needs_input_grad[1:]
        recipe.family.require_unwritten()
        head, is_recorded = recipe.family.head, torch.is_grad_enabled()
        with torch.enable_grad():
            own = head.inputs
            head.replace(*(inputs := apart(*own)))
            whole = recipe.afresh()
            head.replace(*own)
        inputs = [tensor for tensor, needed in zip(inputs, wanted, strict=True) if needed]
        found = iter(torch.autograd.grad(whole, inputs, plain(gradient), create_graph=is_recorded))
        return None, *(next(found) if needed else None for needed in wanted)
