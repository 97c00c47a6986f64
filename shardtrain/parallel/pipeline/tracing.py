"""Runs one step's Python on every stage, and each of its operations on one.

An operation runs where its weights are, or else on the latest stage that has one of its tensors.
Its other tensors travel there, and the other stages get placeholders. All stages see the same
operations, so each knows by itself what to send and what to receive.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from shardtrain import _torch, trees
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.parallel.pipeline import forms
from shardtrain.parallel.pipeline.forms import Form, tensors_in
from shardtrain.parallel.pipeline.placeholder import Placeholder, become
from shardtrain.parallel.pipeline.transfers import MicroBatch
from shardtrain.parallel.pipeline.values import Value, Values
from shardtrain.tensor.shard import Args, Kwargs
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Tree

_GRADIENTS = {torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.grad.__get__}  # type: ignore[union-attr]
Needs = frozenset[int]


@dataclass
class Call:
    """An operation or a block. `outline` is what it returns, if that is known beforehand."""

    what: str
    stage: int
    run: Callable[..., Tree]
    written: list[int]  # by position among its tensors
    outline: Tree = None


@dataclass
class _Copies:
    """How far one value has travelled, and this stage's copy of it."""

    needs: dict[int, Needs]  # by stage
    local: Tensor | None


class Trace(TorchFunctionMode):
    """Owns one forward: its transfers, and the stage's own random stream.

    Draws that all stages make come from the common stream, so noise is the same on all of them.
    """

    def __init__(
        self,
        world: World,
        values: Values,
        buffers: Mapping[int, tuple[str, int]],
        learnt: dict[Hashable, Tree],
        seed: int,
    ) -> None:
        """`buffers` has the name and stage of each block's, by id. `learnt` outlasts the trace."""
        super().__init__()
        self.batch = MicroBatch(world)
        self.is_paused = False  # within a block, or its own work
        self.world, self.values, self._stage = world, values, world.coords[0].pipeline
        self._buffers, self._learnt = buffers, learnt
        self._copies: WeakKeyDictionary[Value, _Copies] = WeakKeyDictionary()
        self._resident: dict[tuple[int, int], tuple[Tensor, Value]] = {}  # weights and buffers
        self._overwritten: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._noted: WeakIdKeyDictionary = WeakIdKeyDictionary()  # with their versions
        self.changed: dict[int, tuple[object, str, int]] = {}  # by id: object, block and stage
        common = world.random_state()
        world.reseed(lambda at: hash((seed, at.pipeline, *common[0][:64].tolist())) % 2**63)
        self._own_stream = world.random_state()
        world.set_random_state(common)

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or func in forms.METADATA:
            return func(*args, **kwargs)
        self._refuse_overwritten(given := tensors_in((args, kwargs)))
        if (stage := self._stage_for(given)) is None:
            return func(*args, **kwargs)
        name = _name_of(func)
        if func in _GRADIENTS or (getattr(func, "__module__", "") or "").startswith(
            "torch.distributed"
        ):
            raise ShardingError(
                f"The step uses {name} on what pipeline stage {stage} computes, which the other"
                " stages cannot follow. Leave gradients to Lightning, reduce values with self.log,"
                " or set sharding.mesh.pipeline to 1."
            )
        targets = forms.written_by(func, args, kwargs)
        written = [n for n, tensor in enumerate(given) if any(tensor is t for t in targets)]
        call = Call(f"the result of {name}", stage, func, written)
        key = None
        if any(
            isinstance(t, Sharded) and self.values.of(t) is None and t.shard.layout.cut
            for t in given
        ):
            # Fake tensors would take a cut weight for whole.
            key = (
                func,
                forms.signature((args, kwargs)),
                forms.modes(self.world.device),
                _names(given),
            )
            call.outline = self._learnt.get(key)
        else:
            call.outline = self.values.predictor.outline(func, args, kwargs, written)
            if call.outline is None and torch.is_grad_enabled():
                self._warn_of_stall(name)
        result = self.run(call, args, kwargs)
        if key is not None and (written or next(forms.forms_in(call.outline), None)):
            self._learnt[key] = call.outline
        return result

    def _warn_of_stall(self, name: str) -> None:
        if self.world.mesh.rank(self.world.coords[0]) == 0:
            warnings.warn(
                f"The step's {name} depends on computed values, so all pipeline stages wait for"
                " it. The numbers are right, but the stages overlap less.",
                stacklevel=2,
            )

    def _refuse_overwritten(self, given: list[Tensor]) -> None:
        for tensor in given:
            if tensor in self._overwritten:
                _refuse_write(f"an input of {self._overwritten[tensor]}, which is used again,")

    def _stage_for(self, given: list[Tensor]) -> int | None:
        """None if all stages have all of them."""
        stages, bound, holders = [], [], []  # a gradient binds a tensor to its stage and later ones
        for tensor in given:
            if (value := self.values.of(tensor)) is not None:
                stages.append(value.stage)
                bound += [value.stage] * (value.form.requires_grad and torch.is_grad_enabled())
            elif isinstance(tensor, Placeholder):
                tensor.refuse()
            elif isinstance(tensor, Sharded):
                holders.append(tensor.shard.layout.stages)
            elif id(tensor) in self._buffers:
                stages.append(self._buffers[id(tensor)][1])
        if not holders:
            return max(stages, default=None)
        # Weights are dear to send, so go where they all are if the other tensors can.
        common = sorted(set.intersection(*map(set, holders)))
        ahead = [stage for stage in common if stage >= max(stages, default=0)]
        behind = [stage for stage in reversed(common) if stage >= max(bound, default=0)]
        return next(iter([*ahead, *behind]), max([*stages, *(own[0] for own in holders)]))

    def value_of(self, tensor: Tensor, stage: int, user: str) -> Value | None:
        """None for what all stages have."""
        value = self.values.of(tensor)
        if isinstance(tensor, Placeholder) and value is None:
            tensor.refuse()
        if value is None and (isinstance(tensor, Sharded) or id(tensor) in self._buffers):
            return self._resident_value(tensor, stage)
        if torch.is_grad_enabled() and not (value and value.form.requires_grad):
            has_history = tensor.requires_grad if value is None else tensor.grad_fn is not None
            if has_history:
                raise ShardingError(
                    f"For {user}, the step uses a tensor of shape {list(tensor.shape)} whose"
                    f" gradient pipeline stage {self._stage} cannot trace: a block has stored it,"
                    " a custom autograd.Function outside the blocks has made it, or it is an input"
                    " that requires a gradient. Return it from its block, or take it with a forward"
                    " hook. In place of torch.utils.checkpoint, use"
                    " sharding.activation_checkpointing."
                )
        return value

    def _resident_value(self, tensor: Tensor, user: int) -> Value:
        if isinstance(tensor, Sharded):
            name, holders = tensor.shard.name, tensor.shard.layout.stages
            stage = max((holder for holder in holders if holder <= user), default=holders[0])
        else:
            name, stage = self._buffers[id(tensor)]
        if (id(tensor), stage) not in self._resident:
            with torch.enable_grad():
                value = Value(stage, name, Form.of(tensor), is_borrowed=True)
            self._resident[id(tensor), stage] = tensor, value
        return self._resident[id(tensor), stage][1]

    def run(self, call: Call, args: Args, kwargs: Kwargs) -> Tree:
        """Fills in the call's outline, if that has to be asked for."""
        if _torch.saved_tensor_hooks_in_force():
            raise ShardingError(
                f"The step computes {call.what} under torch.utils.checkpoint or other saved-tensor"
                " hooks, which pipeline stages cannot repeat. Turn that off, the model's"
                " gradient_checkpointing too, and use sharding.activation_checkpointing."
            )
        self._refuse_overwritten(given := tensors_in((args, kwargs)))
        values = [self.value_of(tensor, call.stage, call.what) for tensor in given]
        for n in call.written:
            _check_writable(given[n], values[n], call)
        self._note_common_inputs(call, (args, kwargs), given, values)
        brought = [self._bring(*pair, call) for pair in zip(given, values, strict=True)]
        needs: Needs = frozenset().union(*(own for _, own in brought))
        result = found = None
        if is_here := call.stage == self._stage:
            local = [tensor for tensor, _ in brought if tensor is not None]
            result = self._compute(call, (args, kwargs), given, values, local)
            found = forms.outline(result, local, call.written)
        if call.outline is None:
            call.outline = self.ask(call, (args, kwargs), found)
        elif is_here and _bare(found) != _bare(call.outline):
            raise ShardingError(
                f"The other pipeline stages expect {call.what} to be {_bare(call.outline)[0]},"
                f" and on stage {call.stage} it is {_bare(found)[0]}. Its types and shapes must"
                " follow from those of its arguments."
            )
        for n, form in zip(call.written, call.outline[1], strict=True):
            own = brought[n][0] if is_here else self.values.placeholder(form, call.what, call.stage)
            if own is not None and own is not given[n]:
                become(given[n], own)
            earlier = values[n]
            value = self._new_value(form.bare, call, needs, values)
            if earlier is not None:
                value.has_aliases, value.added = earlier.has_aliases, earlier.added
                value.added |= value.needs
            self.values.add(given[n], value)
        if call.written:
            self._copies.clear()  # of its aliases too
        real = iter(tensors_in(result))

        def tensor_for(form: Form) -> Tensor:
            tensor = next(real) if is_here else self.values.placeholder(form, call.what, call.stage)
            if form.written is not None:
                return given[form.written]
            if is_here and (self.values.of(tensor) or any(tensor is own for own, _ in brought)):
                tensor = tensor[...]  # a new object, as on the other stages
            return self.values.add(tensor, self._new_value(form, call, needs, values))

        if not is_here:
            return trees.mapped(call.outline[0], Form, tensor_for, trees.records)
        expected = forms.forms_in(call.outline[0])
        return trees.mapped(result, Tensor, lambda _: tensor_for(next(expected)), trees.records)

    def _note_common_inputs(
        self, call: Call, arguments: Tree, given: list[Tensor], values: list[Value | None]
    ) -> None:
        for _ in trees.leaves(arguments, torch.Generator):
            raise ShardingError(
                f"For {call.what}, the step draws from a generator of its own, which would advance"
                f" on pipeline stage {call.stage} alone. Draw from torch's default generator."
            )
        common = [tensor for tensor, value in zip(given, values, strict=True) if value is None]
        unseen = [tensor for tensor in common if self._noted.get(tensor) != _version(tensor)]
        for tensor in unseen:
            self._noted[tensor] = _version(tensor)
        self.values.agreement.note(f"the inputs of {call.what}", forms.signature(arguments), unseen)

    def ask(self, call: Call, arguments: tuple[Args, Kwargs], found: Tree) -> Tree:
        """For the outline that the call's stage has `found`. All stages wait."""
        if found is not None and isinstance(found[0], RemovableHandle):  # it holds the hook
            found = RemovableHandle(OrderedDict()), found[1]
        return self.world.broadcast_object(
            found, f"waiting for {call.what}", call.stage, "pipeline"
        )

    def _new_value(self, form: Form, call: Call, needs: Needs, given: list[Value | None]) -> Value:
        value = Value(
            call.stage, call.what, form.bare, needs=needs if form.requires_grad else frozenset()
        )
        if form.alias_of is not None:
            base, value.has_aliases = given[form.alias_of], True
            value.is_borrowed = base is None or base.is_borrowed or base.stage != call.stage
            if base is not None:
                base.has_aliases = True
                value.added = value.added if value.is_borrowed else base.added
        return value

    def _bring(
        self, tensor: Tensor, value: Value | None, call: Call
    ) -> tuple[Tensor | None, Needs]:
        """The tensor as the call's stage has it, which on other stages means nothing."""
        if value is None:
            return tensor, frozenset()
        if value.stage > call.stage:
            if value.form.requires_grad and torch.is_grad_enabled():
                raise ShardingError(
                    f"For {call.what}, pipeline stage {call.stage} needs {value.what} from stage"
                    f" {value.stage}, but a pipeline runs one way. Let the model define its modules"
                    " in the order in which it calls them, or choose another"
                    " sharding.pipeline.split."
                )
            tag = f"fetching {value.what}"
            return self.values.share(tensor, value.form, value.stage, tag), frozenset()
        if value.stage == call.stage:
            return tensor, value.all_needs
        copies = self._copies.setdefault(value, _Copies({value.stage: value.all_needs}, None))
        for source in range(max(copies.needs), call.stage):
            own = tensor if self._stage == value.stage else copies.local
            arrived, number = self.batch.transfer(own, value.form, source, value.what)
            copies.local = arrived if self._stage == source + 1 else copies.local
            added = {number} if value.form.requires_grad else set()
            copies.needs[source + 1] = copies.needs[source] | added
        return copies.local, copies.needs[call.stage]

    def _compute(
        self,
        call: Call,
        arguments: tuple[Args, Kwargs],
        given: list[Tensor],
        values: list[Value | None],
        local: list[Tensor],
    ) -> Tree:
        substitutes = iter(local)
        args, kwargs = trees.mapped(arguments, Tensor, lambda _: next(substitutes), trees.records)
        shared = {  # with other stages, which would not see a write
            n: _version(local[n])
            for n, value in enumerate(values)
            if n not in call.written and not isinstance(local[n], Sharded)
            if value is None or value in self._copies or value.stage != call.stage
        }
        with self._computing():
            result = call.run(*args, **kwargs)
        for n, version in shared.items():
            if _version(local[n]) != version:
                self._overwritten[given[n]] = call.what.removeprefix("the output of ")
        return result

    @contextmanager
    def _computing(self) -> Iterator[None]:
        world, common = self.world, self.world.random_state()
        world.set_random_state(self._own_stream)
        try:
            yield
        finally:
            self._own_stream = world.random_state()
            world.set_random_state(common)


def _version(tensor: Tensor) -> int:
    with _torch.without_function_handlers():
        return _torch.version_of(tensor)


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", None) or str(func)
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def _names(given: list[Tensor]) -> tuple[str, ...]:
    return tuple(tensor.shard.name for tensor in given if isinstance(tensor, Sharded))


def _bare(outline: Tree) -> Tree:
    return trees.mapped(outline, Form, lambda form: replace(form, alias_of=None), trees.records)


def _check_writable(tensor: Tensor, value: Value | None, call: Call) -> None:
    if value is None:
        if type(tensor) is not Tensor or _torch.has_aliases(tensor):
            _refuse_write(f"a tensor that has views, for {call.what} on stage {call.stage},")
    elif value.is_borrowed or (value.has_aliases and value.stage != call.stage):
        _refuse_write(f"{value.what}, for {call.what} on stage {call.stage},")


def _refuse_write(what: str) -> NoReturn:
    raise ShardingError(
        f"The step changes {what} in place, which other pipeline stages would miss. Compute it"
        " out of place, and write weights between optimizer steps."
    )
