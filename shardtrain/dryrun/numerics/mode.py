"""LocalTensorMode, made fit for ordinary training code."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain._torch import LocalTensor
from shardtrain.comm.world import World
from shardtrain.dryrun import places
from shardtrain.dryrun.arguments import mapped, tensors_among
from shardtrain.dryrun.numerics.collectives import MISSING
from shardtrain.dryrun.numerics.room import Room
from shardtrain.dryrun.numerics.shadows import Shadows
from shardtrain.patching import patched

aten = torch.ops.aten
_PLAIN = (Tensor, nn.Parameter)
_READS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose}


class SimulatorLimit(Exception):
    """Ranks cannot go on in step."""


class _Traits(NamedTuple):
    per_rank: bool  # False for collectives and questions about shapes
    composite: bool
    random: bool
    writes: bool
    reads: bool  # it returns a Python value
    shaped_by_data: bool


@cache
def _traits(func: Any) -> _Traits:
    return _Traits(
        per_rank=func.namespace == "aten" and func.overloadpacket not in (aten.dim, aten.sym_size),
        composite=_torch.is_composite(func) and _torch.returns_tensors(func),
        random=torch.Tag.nondeterministic_seeded in func.tags,
        writes=_torch.is_mutable(func) or func is aten.native_batch_norm.default,
        reads=func.overloadpacket in _READS,
        shaped_by_data=torch.Tag.dynamic_output_shape in func.tags,
    )


class EveryRank(_torch.LocalTensorMode):
    """Where Python needs one value and ranks have several, it picks one and notes the place."""

    def __init__(self, ranks: int) -> None:
        super().__init__(ranks)
        self.guesses: dict[str, str] = {}  # place to "branch", "number" or "rank"
        self.instead_of_drawing: Callable[[Any, Tensor], bool] = lambda func, tensor: False
        self._count = ranks
        self._shadows = Shadows(ranks)
        self._room = Room()
        self._pause = ExitStack()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the guard costs more than most operations

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Until `resume`, new tensors are plain: the model and the data are built only once."""
        with self._pause:
            self._pause.enter_context(_torch.without_dispatch_modes())
            # The mode's own would move the generator to a simulated rank's state.
            self._pause.enter_context(
                patched(torch, "initial_seed", torch.default_generator.initial_seed)
            )
            yield

    def resume(self) -> None:
        self._pause.close()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, _traits(func)
        if traits.composite:
            with _torch.pushed(self):
                return func.decompose(*args, **kwargs)
        if func.namespace == "c10d":
            args = mapped(args, Tensor, self._as_local)
            if func in MISSING:
                return MISSING[func](*args, **kwargs)
        tensors = list(tensors_among((*args, *kwargs.values())))
        known = all(isinstance(t, LocalTensor) or type(t) in _PLAIN for t in tensors)
        if not (traits.per_rank and known):
            return super().__torch_dispatch__(func, types, args, kwargs)
        differs = any(isinstance(t, LocalTensor) or self._shadows.has(t) for t in tensors)
        if tensors and not differs and not traits.random:
            return func(*args, **kwargs)
        if traits.random and self.instead_of_drawing(func, args[0]):
            return self.__torch_dispatch__(aten.fill_.Scalar, types, (args[0], 1))
        for written in tensors_among(
            _torch.written_arguments(func, args, kwargs) if traits.writes else ()
        ):
            self._as_local(written)
        results = self._on_each_rank(func, traits, args, kwargs)
        return self._answer(results) if traits.reads else self._joined(func, args, kwargs, results)

    def _on_each_rank(self, func: Any, traits: _Traits, args: Any, kwargs: Any) -> list[Any]:
        by_rank = zip(*map(self._by_rank, args), strict=True) if args else [()] * self._count
        options = [kwargs] * self._count
        if next(tensors_among(kwargs.values()), None) is not None:
            columns = zip(*map(self._by_rank, kwargs.values()), strict=True)
            options = [dict(zip(kwargs, own, strict=True)) for own in columns]
        calls = zip(by_rank, options, strict=True)
        if traits.random:
            return [self._draw(func, rank, *call) for rank, call in enumerate(calls)]
        own, named = next(calls)
        first = func(*own, **named)
        if isinstance(first, Tensor) and not func.is_view:
            self._room.need(first.numel() * first.element_size() * self._count)
        return [first, *[func(*own, **named) for own, named in calls]]

    def _draw(self, func: Any, rank: int, args: Any, kwargs: dict[str, Any]) -> Any:
        if (private := kwargs.get("generator")) is not None:
            # One object here, and one equal copy per rank in a real job.
            before, result = private.get_state(), func(*args, **kwargs)
            if rank < self._count - 1:
                private.set_state(before)
            return result
        states = _torch.random_states_by_rank(self)
        torch.default_generator.set_state(states[rank][0])
        result = func(*args, **kwargs)
        states[rank] = (torch.default_generator.get_state(), {})
        return result

    def _by_rank(self, value: Any) -> list[Any]:
        if isinstance(value, LocalTensor):
            return _torch.tensors_by_rank(value)
        if isinstance(value, Tensor) and self._shadows.has(value):
            return self._shadows.by_rank(value)
        if isinstance(value, torch.SymInt):
            return [_torch.on_rank(value, rank) for rank in range(self._count)]
        if type(value) in (list, tuple) and not all(type(item) is int for item in value):
            return [list(own) for own in zip(*map(self._by_rank, value), strict=True)]
        return [value] * self._count

    def _as_local(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, LocalTensor):
            return tensor
        return _torch.local_tensor(self._shadows.by_rank(tensor))

    def _joined(self, func: Any, args: Any, kwargs: Any, results: list[Any]) -> Any:
        if results[0] is None:
            return None
        shapes = (tuple(t.shape for t in tensors_among([own])) for own in results)
        if _traits(func).shaped_by_data and _shaped_by_values(func, args) and len(set(shapes)) > 1:
            if "torchmetrics" not in places.caller().f_code.co_filename:
                raise SimulatorLimit(
                    f"the shape of {func.overloadpacket.__name__}'s result differs between ranks"
                )
            # As if every rank had rank 0's samples.
            results = [mapped(results[0], Tensor, torch.clone) for _ in results]
        if func.is_view and not isinstance(args[0], LocalTensor):
            return func(*args, **kwargs)  # it shares the shadows of its base
        return _torch.join_results(func, args, kwargs, results)

    def _answer(self, values: list[Any]) -> Any:
        """Rank 0's number. True only if all are, which is right for "may I skip this?"."""
        is_truth = isinstance(values[0], bool)
        if len(set(map(repr, values))) > 1:
            self.note("branch" if is_truth else "number")
        return all(values) if is_truth else values[0]

    def note(self, kind: str) -> None:
        frame = places.caller()
        for_logging = (
            places.owner(frame) == "lightning" and "plugins" not in frame.f_code.co_filename
        )
        if not for_logging:
            self.guesses.setdefault(places.place(frame), kind)

    @contextmanager
    def answering(self, world: World) -> Iterator[None]:
        """Mend what reads and replaces a tensor's values without passing through dispatch."""
        with ExitStack() as stack:
            stack.enter_context(patched(world, "split", partial(self._split, world.split)))
            # `torch.tensor([a, b])` asks its items for their numbers with dispatch switched off.
            for name in ("tolist", "numpy", "__float__", "__int__", "__index__"):
                stack.enter_context(patched(LocalTensor, name, self._from_first_rank(name)))
            stack.enter_context(patched(LocalTensor, "__format__", _format))
            stack.enter_context(patched(LocalTensor, "contiguous", _contiguous))
            for kind in (LocalTensor, nn.Parameter):
                stack.enter_context(patched(kind, "data", property(_get_data, self._set_data)))
            # By exact class, as sharded tensors must still reach their own `__deepcopy__`.
            copiers = vars(copy)["_deepcopy_dispatch"]
            copiers[Tensor] = _deep_copy
            stack.callback(copiers.pop, Tensor)
            yield

    def _split(self, split: Callable[[Any], list[Any]], value: Any) -> list[Any]:
        if type(value) in _PLAIN and self._shadows.has(value):
            with _torch.without_modes():
                return self._shadows.by_rank(value)
        return split(value)

    def _from_first_rank(self, method: str) -> Callable[..., Any]:
        def read(tensor: LocalTensor, **options: Any) -> Any:
            first, *others = _torch.tensors_by_rank(tensor)
            with _torch.without_modes():
                if not all(torch.equal(first, other) for other in others):
                    self.note("number")
                return getattr(first, method)(**options)

        return read

    def _set_data(self, tensor: Tensor, value: Tensor) -> None:
        with _torch.without_modes():
            values = self._by_rank(value)
            if isinstance(tensor, LocalTensor):
                own = (
                    values
                    if isinstance(value, LocalTensor)
                    else [v.detach().clone() for v in values]
                )
                _torch.replace_tensors_by_rank(tensor, own)
            elif isinstance(value, LocalTensor):
                _set_data(tensor, values[0].clone())
                for shadow, wanted in zip(self._shadows.by_rank(tensor), values, strict=True):
                    shadow.copy_(wanted)
            else:
                _set_data(tensor, value)


_get_data, _set_data = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


def _contiguous(tensor: LocalTensor, memory_format: Any = torch.contiguous_format) -> Tensor:
    """The tensor itself if it is so already, as for any other."""
    if tensor.is_contiguous(memory_format):
        return tensor
    return tensor.clone(memory_format=memory_format)


def _format(tensor: Tensor, spec: str) -> str:
    return format(tensor.item(), spec) if tensor.ndim == 0 else repr(tensor)


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """Torch's own copies the storage, which holds one rank's values only."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _shaped_by_values(func: Any, args: Any) -> bool:
    """Indexing has the tag, but only a mask's values decide a shape."""
    return func is not aten.index.Tensor or any(
        t.dtype == torch.bool for t in tensors_among(args[1])
    )
