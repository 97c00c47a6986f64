"""Runs a captured graph through the rules for cut weights and split positions, on fake tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import combinations, count
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from shardtrain import _torch, trees
from shardtrain.comm.world import World
from shardtrain.engine.graphs import experts
from shardtrain.engine.graphs.collectives import NotOneGraph, TracedWorld
from shardtrain.engine.graphs.stand_ins import own_part
from shardtrain.parallel.tensor.audit import Audit
from shardtrain.parallel.tensor.layers import ROUTES, TPStyle
from shardtrain.parallel.tensor.regather import Regather
from shardtrain.parallel.tensor.region import TPRegion
from shardtrain.plan.mesh import Axis, Mesh, MeshCoord
from shardtrain.plan.plan import EXPERT_STYLE, ParameterPlan
from shardtrain.tensor.activation import ANSWERED, Activation, comes_first
from shardtrain.tensor.kept import keeping_nothing
from shardtrain.tensor.sequence import blocks
from shardtrain.tensor.sequence.shard import SequenceShard
from shardtrain.tensor.sequence.split import Split
from shardtrain.tensor.shard import Args, Function, Kwargs
from shardtrain.tensor.sharded import Sharded
from shardtrain.tensor.slices import join_slices


class Positions(NamedTuple):
    """A `Split` without its world and its length, which may differ from call to call."""

    axis: Axis
    dim: int
    outer: int
    inner: int


Role = ParameterPlan | tuple[Positions, ...]  # of an input. A plain one has no positions.


class Origin(NamedTuple):
    """Of an output's split: which of the inputs' it is, and where its positions are now."""

    number: int
    dim: int
    inner: int


def unwrapped(tensor: Any) -> tuple[Any, list[Split]]:
    """This rank's positions, and the splits from the outermost."""
    splits = []
    while isinstance(tensor, SequenceShard):
        splits.append(tensor.state.split)
        tensor = tensor.local()
    return tensor, splits


def wrapped(local: Tensor, splits: Sequence[Split]) -> Tensor:
    for split in reversed(splits):
        local = SequenceShard.of(local, split)
    return local


def restored(local: Tensor, origins: Sequence[Origin], given: Sequence[Split]) -> Tensor:
    """An output of the graph as split positions. Their `outer` may differ from call to call."""
    for number, dim, inner in reversed(origins):
        outer = local.shape[dim] // (given[number].part * inner)
        local = SequenceShard.of(local, given[number]._replace(dim=dim, outer=outer, inner=inner))
    return local


class Lowering:
    """One captured graph for inputs of these roles, as a function of this rank's plain tensors."""

    def __init__(
        self,
        graph: fx.GraphModule,
        roles: Sequence[Role],
        place: tuple[Mesh, MeshCoord],
        audit: Audit | None,
        *,
        regathers: bool,
    ) -> None:
        self._graph, self._roles, self._place = graph, roles, place
        self._audit, self._regathers = audit and audit.of_one_graph(), regathers
        self.origins: list[list[Origin]] | None = None  # by output, once it has been traced
        self.sites: dict[int, experts.Site] = {}

    def __call__(self, handle: Tensor, lengths: Sequence[int], *values: Any) -> tuple[Any, ...]:
        world = cast(World, TracedWorld(*self._place, handle))
        region = _TracedRegion(world, self._audit and self._audit.of_one_graph(), self._regathers)
        inputs, splits, guarded = list[Tensor](), list[Split](), []
        for role, value in zip(self._roles, values, strict=True):
            if isinstance(role, ParameterPlan):
                inputs.append(_TracedWeight(value, role, region))
            else:
                own = [
                    Split(world, one.axis, one.dim, lengths[len(splits) + n], one.outer, one.inner)
                    for n, one in enumerate(role)
                ]
                splits += own
                inputs.append(wrapped(value, own))
            if role:
                guarded.append((value, _torch.version_of(value)))
        with keeping_nothing(), blocks.refusing_whole(NotOneGraph), _RefusingOwnDraws(region):
            interpreter = _Interpreter(self._graph, partial(experts.lowered, world, self.sites))
            results = list(map(unwrapped, interpreter.run(*inputs)))
        if region.is_open:
            raise NotOneGraph("it ends between a column split and its row split")
        if any(_torch.version_of(value) != version for value, version in guarded):
            raise NotOneGraph("it writes to a weight or to its split input")
        outputs = tuple(local for local, _ in results)
        _require_own_memory(results, values)
        if region.audit:
            region.audit.check_graph(trees.leaves(outputs, Tensor))
        origins = [[_origin(split, splits) for split in own] for _, own in results]
        if self.origins not in (None, origins):
            raise NotOneGraph("which of its results are split depends on their shapes")
        self.origins = origins
        return outputs


def _origin(split: Split, given: Sequence[Split]) -> Origin:
    for number, other in enumerate(given):
        if (split.axis, split.length) == (other.axis, other.length) and type(split.inner) is int:
            return Origin(number, split.dim, split.inner)
    raise NotOneGraph("it returns or keeps split positions that it has reshaped")


def _require_own_memory(results: Sequence[tuple[Any, list[Split]]], inputs: Sequence[Any]) -> None:
    """Outside the graph, nothing would know that a write to one shard changes another."""
    if any(isinstance(local, Activation) for local, _ in results):
        raise NotOneGraph("it returns or keeps a slice of its positions")
    shards = [local for local, splits in results if splits]
    pairs = [(shard, other) for shard in shards for other in trees.leaves(inputs, Tensor)]
    if any(_torch.shares_storage(*pair) for pair in (*pairs, *combinations(shards, 2))):
        raise NotOneGraph("it returns or keeps a view of split positions")


class _Interpreter(fx.Interpreter):
    """Dynamo has made constants of shapes and types, so the rules must come to the same ones."""

    def __init__(self, graph: fx.GraphModule, call_experts: Function) -> None:
        super().__init__(graph)
        self._call_experts, self._numbers = call_experts, count()

    def call_function(self, target: Any, args: Any, kwargs: Kwargs) -> Any:
        if target is not experts.call_of_experts:
            return super().call_function(target, args, kwargs)
        member, weights, own_args, own_kwargs = args
        slices = [w.shard.local if isinstance(w, Sharded) else w for w in weights]
        return self._call_experts(next(self._numbers), member, slices, own_args, own_kwargs)

    def run_node(self, node: fx.Node) -> Any:
        try:
            return self._checked(node)
        except Exception:
            self._leave_contexts(node)
            raise

    def _leave_contexts(self, failed: fx.Node) -> None:
        """Such as autocast, which later nodes that involve no tensor would have left."""
        node = failed
        while (node := node.next).op != "output":
            used = (one.meta.get("example_value") for one in (node, *node.all_input_nodes))
            if not any(isinstance(value, Tensor) for value in used):
                with suppress(Exception):  # it needs a result that was never computed
                    self.env[node] = super().run_node(node)

    def _checked(self, node: fx.Node) -> Any:
        if node.target is own_part:
            return self.env[cast(fx.Node, node.args[0])]
        if _torch.is_higher_order(node.target):
            raise NotOneGraph(f"it calls {node.target}, as a custom Function or a hook does")
        result, seen = super().run_node(node), node.meta.get("example_value")
        if isinstance(seen, Tensor) and not _agree(result, seen):
            raise NotOneGraph(f"{node.name} has another shape or type than on whole weights")
        return result


def _agree(found: Tensor, seen: Tensor) -> bool:
    sizes = zip(found.shape, seen.shape, strict=False)
    is_alike = (found.ndim, found.dtype) == (seen.ndim, seen.dtype)
    return is_alike and all(own == other for own, other in sizes if type(other) is int)


class _TracedWeight(Sharded):
    """To rules it is a parameter. Its value is this tensor rank's slice, already gathered."""

    def __new__(cls, value: Tensor, plan: ParameterPlan, region: TPRegion) -> "_TracedWeight":
        self = _torch.make_wrapper(cls, plan.layout.shape, dtype=value.dtype, device=value.device)
        style = plan.style and TPStyle(region, plan)
        known = {"name": plan.name, "plan": plan, "layout": plan.layout, "world": region.world}
        self.shard = cast(Any, SimpleNamespace(**known, style=style, owner=cls, local=value))
        return cast(_TracedWeight, self)

    def __init__(self, value: Tensor, plan: ParameterPlan, region: TPRegion) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if comes_first(types):
            return NotImplemented
        if func in ANSWERED:
            with _torch.without_subclass_handlers():
                return func(*args, **kwargs)
        result = ROUTES[func](func, args, kwargs) if func in ROUTES else NotImplemented
        return cls.call_gathered(func, args, kwargs) if result is NotImplemented else result

    @staticmethod
    def call_gathered(
        func: Function, args: Args, kwargs: Kwargs, *, sliced: bool = False, may_round: bool = False
    ) -> Any:
        joined: list[tuple[Tensor, int]] = []

        def read(weight: Sharded) -> Tensor:
            shard, value = weight.shard, weight.shard.local
            if shard.plan is not None and shard.plan.style == EXPERT_STYLE:
                raise NotOneGraph("it reads a weight of its experts outside them")
            if (cut := shard.layout.cut) is not None and not sliced:
                value = join_slices(value, shard.world, cut, cut.dim, shard.name)
                joined.append((value, _torch.version_of(value)))
            return value if shard.style is None else shard.style.on_read(value)

        args, kwargs = trees.mapped((args, kwargs), _TracedWeight, read)
        result = func(*args, **kwargs)
        for whole, version in joined:
            is_viewed = any(_torch.shares_storage(t, whole) for t in trees.leaves(result, Tensor))
            if is_viewed or _torch.version_of(whole) != version:  # no write would reach the shards
                raise NotOneGraph("it writes to a tensor-parallel weight, or takes a view of one")
        return result


class _TracedRegion(TPRegion):
    """Leaves the generators alone, since nothing may draw in it."""

    def __init__(self, world: World, audit: Audit | None, regathers: bool) -> None:
        super().__init__(world, audit)
        self._is_open, self._regathers = False, regathers

    @property
    def is_open(self) -> bool:
        return self._is_open

    def open(self) -> None:
        self._is_open = True

    def close(self) -> None:
        self._is_open = False
        self._forget()

    def regathers(self) -> list[Regather]:
        return []  # a graph has no hooks

    def saving(self, regather: Regather, whole: Tensor) -> Function:
        return partial(_regathering, regather, whole) if self._regathers else nullcontext


@contextmanager
def _regathering(regather: Regather, whole: Tensor) -> Iterator[None]:
    with regather.replacing(whole), _torch.tracing_saved_tensor_hooks():
        yield


class _RefusingOwnDraws(_torch.TorchDispatchMode):
    """Between a column split and its row split, peers have streams of their own."""

    def __init__(self, region: TPRegion) -> None:
        super().__init__()
        self._region = region

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._region.is_open and torch.Tag.nondeterministic_seeded in func.tags:
            given = partial(_torch.argument_named, op=func, args=args, kwargs=kwargs)
            is_attention = "scaled_dot_product" in func.__name__
            if given("dropout_p") if is_attention else given("train") is not False:
                raise NotOneGraph("it draws random numbers for its own heads or features")
        return func(*args, **kwargs)
