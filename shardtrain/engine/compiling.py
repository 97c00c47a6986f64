"""Runs a module compiled: whole if it can be, and otherwise its parts."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from shardtrain import _torch, trees
from shardtrain.parallel.data.gather import call_gathered
from shardtrain.patching import patched, swapped
from shardtrain.plan.plan import EXPERT_STYLE
from shardtrain.tensor.activation import Activation
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.tensor.sharded import Sharded

if TYPE_CHECKING:
    from shardtrain.engine.graphs.capture import OneGraph, Slot

_OWN_CHECKPOINT = "_gradient_checkpointing_func"  # of transformers' layers


class Compiler:
    """Owns one module's compiled code."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._compiled: Function | None = None
        self._recomputed: Compiler | None = None  # of the code inside its own checkpoint
        self._one_graph: OneGraph | None = None
        self._parts: dict[nn.Module, Compiler] = {}

    def __call__(self, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if not _is_about_to_checkpoint(self._module):
            return self._run(forward, args, kwargs)
        checkpoint = partial(self._checkpoint, vars(self._module)[_OWN_CHECKPOINT])
        with patched(self._module, _OWN_CHECKPOINT, checkpoint):
            return forward(*args, **kwargs)

    def _checkpoint(self, checkpoint: Function, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Dynamo breaks its graph at transformers' checkpoint, so what is inside is compiled."""
        if not (isinstance(inner, partial) and inner.args == (self._module,)):
            return checkpoint(inner, *args, **kwargs)
        compiler = self._recomputed = self._recomputed or Compiler(self._module)
        forward = MethodType(inner.func, self._module)
        return checkpoint(lambda *own: compiler._run(forward, own, inner.keywords), *args, **kwargs)

    def _run(self, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if _torch.saved_tensor_hooks_in_force():  # a recompute must save what its forward did
            _torch.prefer_oldest_graphs()
        modules = list(self._module.modules())
        if any(hasattr(vars(inner).get("forward"), "recomputes") for inner in modules[1:]):
            return self._in_parts(forward, args, kwargs)
        slots: list[Slot] = [
            (owner._parameters, name, cast(Sharded, parameter))
            for owner in modules
            for name, parameter in owner._parameters.items()
            if isinstance(parameter, Sharded)
        ]
        has_styles = any(parameter.shard.style is not None for _, _, parameter in slots)
        # Dynamo cannot follow the rules for tensor-parallel layers and split positions.
        needs_rules = has_styles or any(True for _ in trees.leaves((args, kwargs), Activation))
        if needs_rules or any(_is_an_experts(parameter) for _, _, parameter in slots):
            output = self._whole(forward, slots, args, kwargs)
            if output is not NotImplemented:
                return output
        if needs_rules:
            return self._in_parts(forward, args, kwargs)
        return self._plainly(forward, [s for s in slots if _computes_plainly(s[2])], args, kwargs)

    def _plainly(self, forward: Function, slots: "list[Slot]", args: Args, kwargs: Kwargs) -> Any:
        """Hands the compiled code its gathered weights as plain tensors."""
        compiled = self._compiled = self._compiled or torch.compile(forward)
        if not slots:
            return compiled(*args, **kwargs)

        def run(weights: list[Tensor]) -> Any:
            pairs = zip(slots, weights, strict=True)
            with swapped([(table, name, weight) for (table, name, _), weight in pairs]):
                return compiled(*args, **kwargs)

        return call_gathered(run, ([parameter for _, _, parameter in slots],), {})

    @torch.compiler.disable
    def _whole(self, forward: Function, slots: "list[Slot]", args: Args, kwargs: Kwargs) -> Any:
        if not _torch.compiles_as_usual():
            return NotImplemented
        if self._one_graph is None:
            from shardtrain.engine.graphs.capture import OneGraph

            self._one_graph = OneGraph(self._module)
        return self._one_graph(forward, slots, args, kwargs)

    @torch.compiler.disable
    def _in_parts(self, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if not _torch.compiles_as_usual():
            return forward(*args, **kwargs)
        with ExitStack() as stack:
            for part in list(_parts_of(self._module)):
                compiler = self._parts.setdefault(part, Compiler(part))
                run = partial(_run_part, compiler, part.forward, _recording())
                stack.enter_context(patched(part, "forward", run))
            return forward(*args, **kwargs)


def _is_about_to_checkpoint(module: nn.Module) -> bool:
    """Older versions of transformers do it around `forward`, and so have begun already."""
    own = vars(module)
    return (
        bool(own.get("gradient_checkpointing") and _OWN_CHECKPOINT in own and module.training)
        and torch.is_grad_enabled()
        and not (_torch.in_backward() or _torch.saved_tensor_hooks_in_force())
    )


def _parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """Not torch's own layers, which are one kernel, nor those whose forward has been replaced, as
    experts' has."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts_of(child)
        elif "forward" not in vars(child) and (
            any(True for _ in child.children()) or not type(child).__module__.startswith("torch.")
        ):
            yield child


def _run_part(
    compiler: Compiler, forward: Function, recording: object, /, *args: Any, **kwargs: Any
) -> Any:
    if _recording() != recording:  # in a checkpoint, whose recompute would not be compiled
        return forward(*args, **kwargs)
    return compiler(forward, args, kwargs)


def _recording() -> object:
    return torch.is_grad_enabled(), _torch.saved_tensor_hooks_in_force()


def _is_an_experts(parameter: Sharded) -> bool:
    return parameter.shard.plan is not None and parameter.shard.plan.style == EXPERT_STYLE


def _computes_plainly(parameter: Sharded) -> bool:
    plan = parameter.shard.plan
    return plan is None or (plan.style is None and not plan.lookup)
