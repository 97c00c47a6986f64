"""What stacked and listed experts share: their tensors on this rank, and their load."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.errors import ShardingError
from shardtrain.patching import swapped
from shardtrain.plan.mesh import MeshCoord
from shardtrain.plan.plan import ExpertsPlan
from shardtrain.tensor.node_hooks import is_hooked
from shardtrain.tensor.refusals import refuse_own_gradient
from shardtrain.tensor.sharded import Sharded

T = TypeVar("T")
_DATA: Any = Tensor.data


class Slot(NamedTuple):
    """A parameter, buffer or other tensor of a module."""

    name: str
    table: dict[str, Any]
    key: str
    tensor: Tensor


def slots_of(module: nn.Module) -> list[Slot]:
    return [
        Slot(f"{prefix}.{key}".lstrip("."), table, key, value)
        for prefix, inner in module.named_modules()
        for table in (inner._parameters, inner._buffers, vars(inner))
        for key, value in table.items()
        if isinstance(value, Tensor)
    ]


def mark_renumbered(slots: Sequence[Slot], on: bool) -> None:
    for *_, tensor in slots:
        if isinstance(tensor, Sharded) and tensor.shard.layout.cut is not None:
            tensor.shard.is_renumbered = on


def hooked_inside(module: nn.Module) -> str | None:
    """The name of a part that has a forward hook of the user's."""
    for name, inner in module.named_modules():
        for hook in (*inner._forward_hooks.values(), *inner._forward_pre_hooks.values()):
            home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if name and not home.startswith("shardtrain.dryrun"):
                return name
    return None


def settings_of(module: nn.Module, slots: Sequence[Slot], values: Sequence[Tensor]) -> list[object]:
    """What a step may have set on a module for its own batch: floats, and tensors but weights."""
    floats = [v for inner in module.modules() for v in vars(inner).values() if type(v) is float]
    plain = [v for s, v in zip(slots, values, strict=True) if not isinstance(s.tensor, Sharded)]
    return [*floats, *(value.detach().cpu().tolist() for value in plain)]


def digest(settings: list[object]) -> bytes:
    return hashlib.sha256(repr(settings).encode()).digest()


class _CountingWrites(TorchFunctionMode):
    """Makes writes through `.data` count, for some tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._watched = set(map(id, tensors))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and id(args[0]) in self._watched:
            if func == _DATA.__get__:
                return args[0].detach()
            if func == _DATA.__set__:
                return torch.autograd.graph.increment_version(args[0])
        return func(*args, **kwargs or {})


class Experts:
    """Owns the count of the tokens that one module's experts have got here in training."""

    def __init__(self, module: nn.Module, plan: ExpertsPlan, world: World) -> None:
        self.module, self.plan, self.world = module, plan, world
        self.load: Counter[tuple[MeshCoord, int]] = Counter()  # by rank and expert

    def _note_load(self, at: MeshCoord, expert: int, tokens: int) -> None:
        if self.module.training and not _torch.in_backward():
            self.load[at, expert] += tokens

    def _refuse_hooks(self, module: nn.Module) -> None:
        if torch.is_grad_enabled() and (name := hooked_inside(module)):
            raise ShardingError(
                f"{name}, inside the experts {self.plan.name}, has a forward hook, which would see"
                " other ranks' tokens in place of this one's. Hook the module of experts or a"
                " list's member, or set sharding.mesh.expert to 1."
            )

    def _require_same_settings(self, own: bytes, other: bytes) -> None:
        if own != other:
            raise ShardingError(
                f"An attribute, buffer or argument of the experts {self.plan.name} differs between"
                " ranks, so one rank's would be applied to another's tokens. Apply it outside the"
                " experts, or set sharding.mesh.expert to 1."
            )

    def _with_values(self, slots: Sequence[Slot], run: Callable[..., T]) -> T:
        """`run` gets the slots' tensors, with this rank's slices in place of sharded ones."""
        weights = [slot.tensor for slot in slots if isinstance(slot.tensor, Sharded)]
        if not weights:
            return run(*(slot.tensor for slot in slots))
        mark_renumbered(slots, True)
        if self.world.mesh.expert > 1 and torch.is_grad_enabled():
            for weight in weights:
                if is_hooked(weight):
                    refuse_own_gradient(weight.shard.name)

        def with_slices(*slices: Tensor) -> T:
            found = iter(slices)
            return run(*(next(found) if isinstance(t, Sharded) else t for *_, t in slots))

        owner = weights[0].shard.owner
        return cast(T, owner.call_gathered(with_slices, tuple(weights), {}, sliced=True))

    @contextmanager
    def _holding(
        self, module: nn.Module, slots: Sequence[Slot], values: Sequence[Tensor]
    ) -> Iterator[None]:
        """The module computes with these values. What it left behind would be on the wrong rank."""
        before = {s.name: (id(v), _torch.version_of(v)) for s, v in zip(slots, values, strict=True)}
        with swapped([(s.table, s.key, v) for s, v in zip(slots, values, strict=True)]):
            with nullcontext() if self.plan.rule is None else _CountingWrites(values):
                yield
            for name, _, _, value in slots_of(module):
                if before.get(name) != (id(value), _torch.version_of(value)):
                    raise ShardingError(
                        f"An expert of {self.plan.name} writes its tensor {name}, as a BatchNorm or"
                        " a stored loss does, but it runs on another rank than the one that calls"
                        " it. Keep that tensor outside the experts, or give them parallel: none."
                    )
