"""A block as one operation: it runs on its stage, and the others learn what it returns."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardtrain import _torch, trees
from shardtrain.comm.tags import CallingBlock
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline import arguments, forms
from shardtrain.parallel.pipeline.forms import Form, tensors_in
from shardtrain.parallel.pipeline.tracing import Call, Trace
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.trees import Tree

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, Tensor)
Shapes = tuple[tuple[int, ...], ...]


class _Hook(NamedTuple):
    """A forward hook of the user's, inside a block."""

    name: str
    module: nn.Module
    key: int
    function: Function


class Outlines:
    """What one block has returned for one kind of arguments, by their shapes.

    Once it has twice returned its inputs' shapes, it is expected to for any. Until then, each new
    shape makes all stages wait for the block.
    """

    def __init__(self) -> None:
        self._known: dict[Shapes, Tree] = {}
        self._rule: tuple[Tree, list[int | None]] | None = None

    def get(self, shapes: Shapes) -> Tree:
        if shapes in self._known or self._rule is None:
            return self._known.get(shapes)
        outline, inputs = self._rule[0], iter(self._rule[1])

        def reshaped(form: Form) -> Form:
            return form if (n := next(inputs)) is None else replace(form, shape=shapes[n])

        return trees.mapped(outline, Form, reshaped, trees.records)

    def add(self, shapes: Shapes, outline: Tree) -> None:
        earlier = next(iter(self._known.items()), None)
        self._known[shapes] = outline
        if earlier is None or _without_shapes(earlier[1]) != _without_shapes(outline):
            return
        changes = list(zip(earlier[0], shapes, strict=True))
        inputs: list[int | None] = []
        for old, new in zip(forms.forms_in(earlier[1]), forms.forms_in(outline), strict=True):
            if old.shape == new.shape == ():
                inputs.append(None)
            elif old.shape != new.shape and (old.shape, new.shape) in changes:
                inputs.append(changes.index((old.shape, new.shape)))
            else:
                return
        self._rule = outline, inputs


def _without_shapes(outline: Tree) -> Tree:
    return trees.mapped(outline, Form, lambda form: replace(form, shape=()), trees.records)


class Block:
    """Owns what has been learnt about one block's outputs.

    Users' forward hooks inside it run after it, on every stage. So what they collect, as a router's
    logits, is followed like any other tensor.
    """

    def __init__(self, name: str, module: nn.Module, stage: int, call: Function) -> None:
        self._name, self._module, self._stage, self._call = name, module, stage, call
        self._outlines: dict[Hashable, Outlines] = {}
        self._caches: WeakIdKeyDictionary = WeakIdKeyDictionary()  # that it has filled

    def __call__(self, trace: Trace, stance: Callable[[], Any], args: Args, kwargs: Kwargs) -> Tree:
        # Ranks that wait for another stage could not serve a unit that they have skipped.
        trace.world.agree(CallingBlock(f"calling {self._name}"))
        reach = (
            [*_objects_in(args, kwargs), *arguments.held_by(self._module)] if trace.changed else []
        )
        for value in reach:
            if (change := trace.changed.get(id(value))) and change[2] != self._stage:
                _refuse_passing_on(change[1], value, self._name)
        hooks = list(self._users_hooks())
        with _torch.without_function_handlers():
            trainable = tuple(parameter.requires_grad for parameter in self._module.parameters())
            shapes = tuple(tuple(tensor.shape) for tensor in tensors_in((args, kwargs)))
        kind = forms.signature((args, kwargs), shapes=False), forms.modes(trace.world.device)
        key = kind, self._module.training, trainable, tuple(hook[:2] for hook in hooks)
        outlines = self._outlines.setdefault(key, Outlines())
        known, run = outlines.get(shapes), partial(self._run, trace, hooks, stance)
        call = Call(f"the output of {self._name}", self._stage, run, [], known)
        # Training cannot wait for each block, and has no use for a cache.
        objects = [] if torch.is_grad_enabled() else _objects_in(args, kwargs)
        with arguments.mirrored(objects, trace, self._stage, self._name):
            output, fired = trace.run(call, args, kwargs)
        if known is None:
            outlines.add(shapes, call.outline)
        for tensor in tensors_in([event for event in fired if hooks[event[0]].name]):
            if value := trace.values.of(tensor):
                value.is_borrowed = True
        return output, [(hooks[number], *rest) for number, *rest in fired]

    def _users_hooks(self) -> Iterator[_Hook]:
        for name, module in self._module.named_modules():
            for key, hook in module._forward_hooks.items():
                if not (getattr(hook, "__module__", None) or "").startswith("shardtrain.parallel."):
                    yield _Hook(name, module, key, hook)

    def _run(
        self,
        trace: Trace,
        hooks: list[_Hook],
        stance: Callable[[], Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Tree:
        fired: list[tuple[int, Tree, Tree]] = []
        versions: list[tuple[_Hook, Tensor, int]] = []

        def note(number: int, module: nn.Module, inputs: Args, *rest: Tree) -> None:
            event = number, _portable(inputs), _portable(rest[-1])
            fired.append(event)
            versions.extend((hooks[number], t, _torch.version_of(t)) for t in tensors_in(event[2]))

        with self._watching(trace, args, kwargs), stance():
            for number, hook in enumerate(hooks):
                hook.module._forward_hooks[hook.key] = partial(note, number)
            try:
                output = self._call(*args, **kwargs)
            finally:
                for hook in hooks:
                    hook.module._forward_hooks[hook.key] = hook.function
        for hook, tensor, version in versions:
            if _torch.version_of(tensor) != version:
                raise ShardingError(
                    f"{self._name} changes the output of {hook.name} in place, and in a pipeline"
                    " that module's forward hook runs only after the block. Hook another module."
                )
        if _portable(output) is not output:
            raise ShardingError(
                f"{self._name} returns an object that cannot pass between pipeline stages. A block"
                " may return tensors, numbers and None, in tuples, lists, dicts and dataclasses."
            )
        return output, fired

    @contextmanager
    def _watching(self, trace: Trace, args: Args, kwargs: Kwargs) -> Iterator[None]:
        """What a block leaves in an object stays on its stage, unless that is mirrored."""
        objects = _objects_in(args, kwargs)
        for reused in filter(arguments.is_cache, objects):
            if reused in self._caches:
                raise ShardingError(
                    f"{self._name} gets the same {type(reused).__name__} again, and what it has"
                    f" left there is on pipeline stage {self._stage} alone. Carry a key-value cache"
                    " from call to call only under torch.no_grad()."
                )
        objects = objects if torch.is_grad_enabled() else []
        objects += [*arguments.held_by(self._module), *self._module.modules()]
        before = list(map(arguments.contents, objects))
        passed = list(map(id, tensors_in((args, kwargs))))
        yield
        for value, contents in zip(objects, before, strict=True):
            if not arguments.has_changed(value, contents):
                continue
            if arguments.is_cache(value):
                self._caches[value] = True
            else:
                trace.changed[id(value)] = value, self._name, self._stage
        if list(map(id, tensors_in((args, kwargs)))) != passed:
            raise ShardingError(
                f"{self._name} changes a list or dict among its arguments, which other pipeline"
                " stages would not see. Let it return the tensors."
            )


def run_hooks(block: str, output: Tree, fired: list[tuple[_Hook, Args, Tree]]) -> Tree:
    for hook, inputs, result in fired:
        keywords: list[Kwargs] = [{}] * (hook.key in hook.module._forward_hooks_with_kwargs)
        result = result if hook.name else output
        returned = hook.function(hook.module, inputs, *keywords, result)
        if returned is not None and not hook.name:
            output = returned
        elif returned is not None and returned is not result:
            raise ShardingError(
                f"A forward hook replaces the output of {block}.{hook.name}, but in a pipeline it"
                " runs only after the block. Make the change in that module's forward."
            )
    return output


def _refuse_passing_on(writer: str, value: object, reader: str) -> NoReturn:
    raise ShardingError(
        f"{writer} leaves a tensor in a {type(value).__name__} that {reader} has too, but objects"
        " do not pass between pipeline stages. Return the tensor, and pass it as an argument."
    )


def _objects_in(args: Args, kwargs: Kwargs) -> list[object]:
    given = (*args, *kwargs.values())
    return [value for value in given if arguments.is_stateful(value)]


def _portable(tree: Tree) -> Tree:
    """With None for whatever is no tensor, number or container."""

    def change(value: Tree, path: trees.Path) -> Tree:
        if isinstance(value, (*_CONSTANTS, dict, list, tuple)):
            return value
        return value if trees.records(value) else None

    return trees.rebuild(tree, change)
