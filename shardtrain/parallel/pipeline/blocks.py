"""A block as one operation: it runs on its stage, and the others learn what it returns."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardtrain import _torch, trees
from shardtrain.comm.tags import CallingBlock
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline import arguments, forms
from shardtrain.parallel.pipeline.attributes import QueuedCalls, Snapshot, refuse_late_change
from shardtrain.parallel.pipeline.forms import Arguments, tensors_in
from shardtrain.parallel.pipeline.mirroring import mirrored
from shardtrain.parallel.pipeline.outlines import Outlines
from shardtrain.parallel.pipeline.tracing import Call, Trace
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.trees import Tree

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, Tensor)
_NOTHING = nullcontext()
_REQUIRES_GRAD = attrgetter("requires_grad")


class _Hook(NamedTuple):
    """A forward hook of the user's, inside a block."""

    name: str
    module: nn.Module
    key: int
    function: Function


class _Occasion(NamedTuple):
    """One call of a block, as the step made it."""

    trace: Trace
    hooks: list[_Hook]
    stance: Callable[[], AbstractContextManager[object]]
    is_awaited: bool  # by all stages, so the step has not gone on when it runs


class Block:
    """Owns what has been learnt about one block's outputs.

    Users' forward hooks inside it run after it, on every stage. So what they collect, as a router's
    logits, is followed like any other tensor.
    """

    def __init__(self, name: str, module: nn.Module, chunk: int, call: Function) -> None:
        self._name, self.module, self.chunk, self._call = name, module, chunk, call
        self.outlines: dict[Hashable, Outlines] = {}
        self._caches: WeakIdKeyDictionary = WeakIdKeyDictionary()  # that it has filled
        self._writes_to: set[type] = set()  # kinds of object
        self._queued = QueuedCalls(name)
        self._calling, self._output = CallingBlock(f"calling {name}"), f"the output of {name}"
        self.modules: list[nn.Module] = []
        self.look_again()

    def look_again(self) -> None:
        """For modules and parameters that have been replaced."""
        self._named = list(self.module.named_modules())
        modules = [module for _, module in self._named]
        self._hook_tables = [module._forward_hooks for module in modules]
        if not arguments.are_same(modules, self.modules):
            self.modules, self._attributes = modules, arguments.Attributes(modules)
        tables = [module._parameters.values() for module in self.modules]
        self._parameters = list({id(p): p for own in tables for p in own if p is not None}.values())
        self._queued.begin_window()

    def __call__(self, trace: Trace, stance: Callable[[], Any], args: Args, kwargs: Kwargs) -> Tree:
        # Ranks that wait for another stage could not serve a unit that they have skipped.
        trace.world.agree(self._calling)
        if trace.changed:
            for value in (*_objects_in(args, kwargs), *arguments.held_by(self.modules)):
                if (change := trace.changed.get(id(value))) and change[2] != self.chunk:
                    _refuse_passing_on(change[1], value, self._name)
        hooks, given = self._users_hooks(), Arguments(args, kwargs)
        trainable = self._trainable()
        kind = given.kind, forms.modes(trace.world.device), self.module.training
        key = kind, trainable, tuple([hook[:2] for hook in hooks]) if hooks else ()
        outlines = self.outlines.get(key) or self.outlines.setdefault(key, Outlines())
        known = outlines.get(given.shapes)
        occasion = _Occasion(trace, hooks, stance, known is None)
        run: Function = partial(self._run, occasion)
        if (own := trace.batch.passes.get(self.chunk)) and own.is_queued:
            objects = [one for one in _objects_in(args, kwargs) if not arguments.is_cache(one)]
            then = self._queued.snapshot(self.modules, objects)
            run = partial(self._run_later, occasion, then, trainable)
        call = Call(self._output, self.chunk, run, [], known)
        # Training cannot wait for each block, and has no use for a cache.
        if torch.is_grad_enabled():
            result = trace.run(call, given)
        else:
            with mirrored(_objects_in(args, kwargs), trace, self.chunk, self._name):
                result = trace.run(call, given)
        if known is None:
            outlines.add(given.shapes, call.outline)
        if not hooks:
            return result, []
        output, fired = result
        for tensor in tensors_in([event for event in fired if hooks[event[0]].name]):
            if value := trace.values.of(tensor):
                value.is_borrowed = True
        return output, [(hooks[number], *rest) for number, *rest in fired]

    def _trainable(self) -> tuple[bool, ...]:
        with _torch.without_function_handlers():
            return tuple(map(_REQUIRES_GRAD, self._parameters))

    def _run_later(
        self,
        occasion: _Occasion,
        then: Snapshot,
        trainable: tuple[bool, ...],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Tree:
        now = self._trainable()
        self._set_trainable(trainable)
        try:
            with self._queued.running(then, is_awaited=occasion.is_awaited):
                return self._run(occasion, *args, **kwargs)
        finally:
            self._set_trainable(now)

    def _set_trainable(self, flags: tuple[bool, ...]) -> None:
        with _torch.without_function_handlers():
            for parameter, flag in zip(self._parameters, flags, strict=True):
                parameter.requires_grad = flag

    def _users_hooks(self) -> list[_Hook]:
        return [
            _Hook(name, module, key, hook)
            for name, module in compress(self._named, self._hook_tables)
            for key, hook in module._forward_hooks.items()
            if not (getattr(hook, "__module__", None) or "").startswith("shardtrain.parallel.")
        ]

    def _run(self, occasion: _Occasion, /, *args: Any, **kwargs: Any) -> Tree:
        """With hooks, their events follow the output."""
        others = [v for v in (*args, *kwargs.values()) if not isinstance(v, _CONSTANTS)]
        objects = self._watched(others, occasion.trace)
        before, passed = self._attributes.contents(objects), tensors_in(tuple(others))
        fired: list[tuple[int, Tree, Tree]] = []
        noting = self._noting(occasion.hooks, fired) if occasion.hooks else _NOTHING
        with noting, occasion.stance():
            output = self._call(*args, **kwargs)
        if (after := self._attributes.contents(objects)) or before:
            self._note_changes(arguments.changed_owners(before, after), occasion)
        if not arguments.are_same(tensors_in(tuple(others)), passed):
            raise ShardingError(
                f"{self._name} changes a list or dict among its arguments, which other pipeline"
                " stages would not see. Let it return the tensors."
            )
        if not isinstance(output, Tensor) and _portable(output) is not output:
            raise ShardingError(
                f"{self._name} returns an object that cannot pass between pipeline stages. A block"
                " may return tensors, numbers and None, in tuples, lists, dicts and dataclasses."
            )
        return (output, fired) if occasion.hooks else output

    @contextmanager
    def _noting(self, hooks: list[_Hook], fired: list[tuple[int, Tree, Tree]]) -> Iterator[None]:
        """In here the hooks only note what they are given."""
        versions: list[tuple[_Hook, Tensor, int]] = []

        def note(number: int, module: nn.Module, inputs: Args, *rest: Tree) -> None:
            event = number, _portable(inputs), _portable(rest[-1])
            fired.append(event)
            versions.extend((hooks[number], t, _torch.version_of(t)) for t in tensors_in(event[2]))

        for number, hook in enumerate(hooks):
            hook.module._forward_hooks[hook.key] = partial(note, number)
        try:
            yield
        finally:
            for hook in hooks:
                hook.module._forward_hooks[hook.key] = hook.function
        for hook, tensor, version in versions:
            if _torch.version_of(tensor) != version:
                raise ShardingError(
                    f"{self._name} changes the output of {hook.name} in place, and in a pipeline"
                    " that module's forward hook runs only after the block. Hook another module."
                )

    def _watched(self, given: list[object], trace: Trace) -> list[object]:
        """What a block leaves in an object stays on its stage, unless that is mirrored."""
        objects = list(filter(arguments.is_stateful, given))
        for reused in filter(arguments.is_cache, objects):
            if reused in self._caches:
                raise ShardingError(
                    f"{self._name} gets the same {type(reused).__name__} again, and what it has"
                    f" left there is on pipeline stage {trace.batch.stage} alone. Carry a key-value"
                    " cache from call to call only under torch.no_grad()."
                )
        return objects if torch.is_grad_enabled() else []

    def _note_changes(self, changed: list[object], occasion: _Occasion) -> None:
        trace = occasion.trace
        for value in changed:
            if arguments.is_cache(value):
                self._caches[value] = True
                continue
            if occasion.is_awaited:
                self._writes_to.add(type(value))
            elif trace.batch.passes[self.chunk].is_queued and type(value) not in self._writes_to:
                refuse_late_change(self._name, f"a tensor in a {type(value).__name__}")
            trace.changed[id(value)] = value, self._name, self.chunk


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
