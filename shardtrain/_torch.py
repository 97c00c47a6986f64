"""Every private torch name that shardtrain uses, and the differences between torch versions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.distributed import _local_tensor
from torch.distributed._local_tensor import LocalTensor as LocalTensor
from torch.distributed._local_tensor import LocalTensorMode as LocalTensorMode
from torch.distributed._local_tensor import local_tensor_mode as local_tensor_mode
from torch.distributed._shard.metadata import ShardMetadata as ShardMetadata
from torch.distributed._shard.sharded_tensor import Shard as Shard
from torch.distributed._shard.sharded_tensor import ShardedTensor as ShardedTensor
from torch.distributed._shard.sharded_tensor import ShardedTensorMetadata as ShardedTensorMetadata
from torch.distributed._shard.sharded_tensor import TensorProperties as TensorProperties
from torch.distributed._shard.sharded_tensor.api import _CUSTOM_SHARDED_OPS
from torch.distributed._shard.sharding_spec.api import _CUSTOM_SHARDING_SPEC_OPS
from torch.distributed._shard.sharding_spec.api import ShardingSpec as ShardingSpec
from torch.distributed.checkpoint import filesystem
from torch.utils import _foreach_utils, _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# The names without "single" warn from 2.13 on, and those with it are missing in 2.11.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
default_store = dist.distributed_c10d._get_default_store

Operator: TypeAlias = torch._ops.OpOverload
T = TypeVar("T", bound=Tensor)
Size = tuple[int, ...]
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_NOTHING = nullcontext()
_CPU = torch.device("cpu")
custom_sharded_ops = _CUSTOM_SHARDED_OPS
without_subclass_handlers = torch._C.DisableTorchFunctionSubclass
without_function_handlers = torch._C.DisableTorchFunction
make_wrapper = Tensor._make_wrapper_subclass
make_subclass = Tensor._make_subclass
refuse_raw_access = torch._C._set_throw_on_mutable_data_ptr
negative_view = torch._neg_view
swap_contents = torch._C._swap_tensor_impl
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
has_compatible_shallow_copy_type = torch._has_compatible_shallow_copy_type
unscale_and_check = torch._amp_foreach_non_finite_check_and_unscale_
flatten_rnn_weights = torch._cudnn_rnn_flatten_weight
will_run = torch._C._will_engine_execute_node
saved_tensor_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
trunc_normal = torch.nn.init._no_grad_trunc_normal_


def ops_of_spec(spec: type) -> dict[Function, Function]:
    """The part of torch's sharded op registry that applies to one spec class alone."""
    return _CUSTOM_SHARDING_SPEC_OPS.setdefault(spec.__qualname__, {})


def allow_foreach(tensor_type: type[Tensor]) -> None:
    """Let torch's gradient clipping hand over whole lists of this type, not one at a time."""
    _foreach_utils._foreach_supported_types.append(tensor_type)


def foreach_functions(names: str) -> list[Function]:
    found = (getattr(torch, f"_foreach_{name}", None) for name in names.split())
    return [func for func in found if func is not None]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node() -> Any:
    """The autograd node whose backward is running, if any."""
    return torch._C._current_autograd_node()


def accumulates_everywhere() -> bool:
    """Whether this is a plain `backward()`, not `autograd.grad` or one with `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def outside_transforms() -> AbstractContextManager[object]:
    """Hides `torch.func`'s vmap and grad, which would wrap the buffers of collectives."""
    if not torch._C._are_functorch_transforms_active():
        return _NOTHING
    return pyfunctorch.temporarily_clear_interpreter_stack()


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_transformed(tensor: Tensor) -> bool:
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def order_of(node: Node) -> int:
    """Autograd nodes of one thread are numbered as they are made."""
    return int(node._sequence_nr())


def fused_optimizer_steps() -> list[Function]:
    names = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
    return [getattr(torch, name) for name in names if hasattr(torch, name)]


def hooks_of(register: Function) -> dict[int, Any]:
    """The dict in which an autograd node keeps the hooks that this method of it registers."""
    handle = register(lambda *args: None)
    hooks: dict[int, Any] = handle.hooks_dict_ref()
    handle.remove()
    return hooks


def nodes_of_multi_grad_hook(hook: Any) -> list[Any] | None:
    """The nodes on which it counts, if `register_multi_grad_hook` has made this tensor hook."""
    if getattr(hook, "__module__", None) != torch.autograd.graph.__name__:
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return cells["grad_fns"].cell_contents if "grad_fns" in cells else None


def has_other_holders(tensor: Any) -> bool:
    return bool(tensor._use_count() > 1)


def is_made_of_tensors(value: object) -> bool:
    return not isinstance(value, LocalTensor) and bool(
        _python_dispatch.is_traceable_wrapper_subclass(value)
    )


def present_compiler_stance() -> Callable[[], AbstractContextManager[object]]:
    """Makes contexts in which `torch.compile` does what it does now."""
    now = torch._dynamo.eval_frame._stance
    return partial(torch.compiler.set_stance, now.stance, force_backend=now.backend)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks_in_force() -> tuple[Function, Function] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def init_fake_process_group(world_size: int, rank: int = 0) -> None:
    """A default group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def abort_nccl() -> None:
    """End every NCCL collective under way, and with them all process groups."""
    if dist.is_initialized() and "nccl" in dist.get_backend():
        dist.distributed_c10d._abort_process_group()


def collectives_started(backends: tuple[str, ...]) -> dict[str, int]:
    """How many this rank has begun in each group with one of these backends, by group name."""
    world: Any = dist.distributed_c10d._world
    found: dict[str, int] = {}
    for group, (backend, _) in list(world.pg_map.items()):
        if any(name in backend for name in backends):
            with suppress(RuntimeError, KeyError):  # it has no count, or has just been destroyed
                found[world.pg_names[group]] = group._get_sequence_number_for_group()
    return found


def inside_dispatch_mode() -> bool:
    return any(
        isinstance(mode, LocalTensorMode)
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


@contextmanager
def without_modes() -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def with_callers_autocast() -> Iterator[None]:
    """In a dispatch mode's handler, where torch has turned autocast off for all that it calls."""
    with torch.overrides.enable_reentrant_dispatch():
        devices = list(filter(torch.is_autocast_enabled, ("cpu", "cuda")))
    with torch._C._PreserveDispatchKeyGuard():
        for device in devices:
            torch.set_autocast_enabled(device, True)
        yield


@contextmanager
def with_autograd() -> Iterator[None]:
    """In an operator's kernel, where torch has turned autograd off for all that it calls."""
    keys = torch._C.DispatchKey
    with torch._C._PreserveDispatchKeyGuard():
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        yield


def retains_graph() -> bool:
    """Of the backward that is under way."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def tensors_by_rank(tensor: LocalTensor) -> list[Tensor]:
    return [tensor._local_tensors[rank] for rank in range(len(tensor._local_tensors))]


def random_states_by_rank(mode: LocalTensorMode) -> dict[int, tuple[Tensor, dict[int, Tensor]]]:
    return mode._per_rank_rng_states


# Recording a construction.

no_torch_function_override: Any = torch._C._disabled_torch_function_impl


def wrapper_tensor(cls: type[T], shape: Size, stride: Size, offset: int, dtype: torch.dtype) -> T:
    """A tensor without memory, whose class answers for its device."""
    with torch.inference_mode(False):  # it may become a view of an ordinary tensor
        meta = torch.device("meta")
        return make_wrapper(
            cls, shape, stride, offset, dtype=dtype, device=meta, dispatch_device=True
        )


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def takes_device(op: Operator) -> bool:
    return any(arg.name == "device" and arg.kwarg_only for arg in op._schema.arguments)


def returns_its_argument(op: Operator) -> bool:
    return any(out.alias_info and out.alias_info.is_write for out in op._schema.returns)


def is_operator(func: object) -> bool:
    return isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not hasattr(op, "_schema"):  # all overloads of one name
        overloads = (getattr(op, name) for name in op.overloads())
        return [value for one in overloads for value in written_arguments(one, args, kwargs)]
    if op is torch.ops.aten.native_batch_norm.default and args[5]:
        return list(args[3:5])  # its schema keeps quiet about the running statistics
    return [
        args[index] if index < len(args) else kwargs.get(arg.name)
        for index, arg in enumerate(op._schema.arguments)
        if arg.alias_info and arg.alias_info.is_write
    ]


def argument_named(name: str, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None if it was left out."""
    given = dict(zip((arg.name for arg in op._schema.arguments), args, strict=False))
    return (given | kwargs).get(name)


def replace_trunc_normal(function: Callable[..., Tensor]) -> None:
    """`nn.init.trunc_normal_` looks this up at each call, however it was imported itself."""
    torch.nn.init._no_grad_trunc_normal_ = function


def replace_make_subclass(function: Function | None) -> None:
    """Parameter subclasses look this up on `Tensor`, which inherits torch's own."""
    if function is not None:
        setattr(Tensor, "_make_subclass", staticmethod(function))  # noqa: B010
    elif "_make_subclass" in vars(Tensor):
        del Tensor._make_subclass


def is_faking() -> bool:
    """Whether new tensors are fake, and have no values to fill."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None or any(
        getattr(mode, "has_no_values", False) for mode in modes
    )


# The pipeline.


def replacement_of_call(module: torch.nn.Module) -> Function | None:
    return module._compiled_call_impl


def call_of(module: torch.nn.Module) -> Function:
    """What calling the module does, hooks and all."""
    return module._compiled_call_impl or module._call_impl


def replace_call(module: torch.nn.Module, call: Function | None) -> None:
    """A deep copy of the module is left without it."""
    module._compiled_call_impl = call


def call_without_mode(mode: object, function: Function, *args: Any) -> Any:
    """Only if it is the innermost function mode."""
    depth = torch._C._len_torch_function_stack()
    if not depth or torch._C._get_function_stack_at(depth - 1) is not mode:
        return function(*args)
    torch._C._pop_torch_function_stack()
    try:
        return function(*args)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def never_traced(function: F, *, recursive: bool = True) -> F:
    """Does what `torch.compiler.disable` does, by marks that cost an eager call nothing."""
    frames = torch._C._dynamo.eval_frame
    inner = frames._FrameAction.SKIP if recursive else frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, inner)
    frames.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def revive(found: object) -> None:
    """A tensor that a weak reference has given may have been held by C++ alone."""
    if isinstance(found, Tensor):
        found._fix_weakref()  # type: ignore[attr-defined]


is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def tables_of(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Its attributes, children and buffers, and the hooks of its calls."""
    attributes = vars(module)
    return [attributes, *map(attributes.__getitem__, _TABLES)]


_TABLES = """
    _modules _buffers _forward_pre_hooks _forward_hooks _forward_pre_hooks_with_kwargs
    _backward_pre_hooks _backward_hooks
""".split()  # noqa: SIM905


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    """An ordinary tensor, on a real rank or on simulated ones."""
    return type(tensor) is Tensor or type(tensor) is LocalTensor


LOCAL_TENSOR_ATTRIBUTES = ("_local_tensors", "_ranks", "_size")


def has_aliases(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # which counts as one user
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


# Blocks that are one graph.


with_function_handlers = torch._C._EnableTorchFunction


def keep_in_order(op: Operator) -> None:
    """Compilers then neither drop, repeat, merge nor reorder its calls."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(op, effects._EffectType.ORDERED)


def prefer_oldest_graphs() -> None:
    """From now on a call gets the graph that it got before, also if a newer one would serve it."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def compiles_as_usual() -> bool:
    return bool(torch._dynamo.eval_frame._stance.stance == "default")


def is_being_compiled() -> bool:
    """Also while a backend traces the backward."""
    return torch._guards.TracingContext.try_get() is not None


def compiler_errors() -> tuple[type[Exception], ...]:
    """Those of a function that was not compiled, and so has not run."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def is_higher_order(func: object) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


@contextmanager
def tracing_saved_tensor_hooks() -> Iterator[None]:
    """The compiler turns them off while it traces."""
    turn_off = torch._C._autograd._saved_tensors_hooks_set_tracing
    were_off = turn_off(False)
    try:
        yield
    finally:
        turn_off(were_off)


# Checkpoints.

StorageInfo = filesystem._StorageInfo


# The dry run.

without_dispatch_modes = _python_dispatch._disable_current_modes


@contextmanager
def pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """Inside a mode's own handler, without whatever else its `__enter__` does."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


@contextmanager
def in_this_thread(mode: LocalTensorMode) -> Iterator[None]:
    """A mode that the thread which started a LocalRunnerMode has entered."""
    _local_tensor.get_local_tensor_mode_list().append(mode)
    with pushed(mode):
        yield


def new_local_runner(threads: int, function: Callable[[int], None]) -> Any:
    runner = _local_tensor.LocalRunnerMode(threads, threads, function)
    for thread in runner._runners:
        thread.daemon = True  # or a second interrupt could not end the process
    return runner


def wake(runner: Any, thread: int) -> None:
    runner._signal_send(thread, thread, True)


def wait_to_be_woken(runner: Any, thread: int) -> None:
    """Other threads run meanwhile."""
    runner._wait_recv(thread, thread, lambda _: None)


def has_own_dispatch(tensor_type: Any) -> bool:
    """A mode may be shown subclasses that have none, and that nobody else would then answer for."""
    return tensor_type.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_mutable(op: Operator) -> bool:
    return bool(op._schema.is_mutable)


def on_rank(value: object, rank: int) -> Any:
    return _local_tensor._map_to_rank_local_val(value, rank)


def local_tensor(values: list[Tensor]) -> LocalTensor:
    """With equal geometry, the wrapper has it too: C++ then need not ask Python for every size."""
    first = values[0]
    if first.layout != torch.strided or first.is_conj() or first.is_neg():
        return LocalTensor(dict(enumerate(values)))
    shape, stride = first.shape, first.stride()
    for value in values:
        if value.shape != shape or value.stride() != stride:
            return LocalTensor(dict(enumerate(values)))
    joined: Any = make_wrapper(
        LocalTensor, shape, stride, first.storage_offset(), dtype=first.dtype
    )
    refuse_raw_access(joined)
    joined._local_tensors, joined._size = dict(enumerate(values)), list(shape)
    joined._ranks = frozenset(joined._local_tensors)
    return joined


def join_results(op: Operator, args: Any, kwargs: dict[str, Any], results: list[Any]) -> Any:
    """What a dispatch mode returns for an operation that gave these results, one per rank."""
    first = results[0]
    if op._schema.is_mutable and returns_its_argument(op):
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], LocalTensor):
            args[0]._sync_meta()
            return _python_dispatch.return_and_correct_aliasing(op, args, kwargs, args[0])
        written = written_arguments(op, args, kwargs)
        return written[0] if len(op._schema.returns) == 1 else tuple(written)
    if op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        with torch.inference_mode(False):  # a view of an ordinary tensor is an ordinary one
            return join_results(op, args, kwargs, results)
    if isinstance(first, Tensor):
        joined: Any = local_tensor(results)
    elif isinstance(first, list | tuple) and len(set(map(len, results))) == 1:
        joined = type(first)(
            local_tensor(list(own)) if isinstance(own[0], Tensor) else own[0]
            for own in zip(*results, strict=True)
        )
    else:
        return _local_tensor._combine_rank_results(dict(enumerate(results)), None)
    if op.is_view:
        for view in [joined] if isinstance(first, Tensor) else joined:
            torch._functionalize_unsafe_set(view, args[0])
    return joined


def replace_tensors_by_rank(tensor: LocalTensor, values: list[Tensor]) -> None:
    """`tensor.data = ...`, which by itself changes only the wrapper."""
    other = local_tensor(values)
    Tensor.data.__set__(tensor, other)  # type: ignore[attr-defined]
    tensor._local_tensors, tensor._size = other._local_tensors, other._size


def local_all_reduce(*args: Any) -> Any:
    return _local_tensor._c10d._local_all_reduce_(*args)


def groups_like(group: Any) -> list[list[int]]:
    """The sets of simulated ranks that run a collective on this group side by side."""
    ranks, offsets, *_ = _local_tensor._c10d._prepare_collective_groups(group)
    return [[offset + rank for rank in ranks] for offset in offsets]


def temporary_library(namespace: str) -> AbstractContextManager[torch.library.Library]:
    """A context whose kernel registrations end with it."""
    return torch.library._scoped_library(namespace, "IMPL")


def process_groups_in(args: tuple[Any, ...]) -> list[dist.ProcessGroup]:
    """Among the arguments of a collective's operator."""
    boxed: list[Any] = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
    return [dist.ProcessGroup.unbox(arg) for arg in boxed if arg._type().name() == "ProcessGroup"]


def storage_at(address: int, nbytes: int) -> torch.UntypedStorage:
    """On the CPU. It does not own what lies there."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, _CPU, nbytes)
    return storage


def new_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False)


def is_composite(op: Operator) -> bool:
    """Such operations reach a dispatch mode whole only in inference mode."""
    try:
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        own_kernel = has("CPU") or has("CompositeExplicitAutograd")
        return op.namespace == "aten" and has("CompositeImplicitAutograd") and not own_kernel
    except RuntimeError:  # not an operator of the dispatcher's
        return False


def returns_tensors(op: Operator) -> bool:
    return any("Tensor" in str(result.type) for result in op._schema.returns)


def result_count(op: Operator) -> int:
    return len(op._schema.returns)


def uncompiled(module: Any) -> Any:
    """What `torch.compile(module)` wraps."""
    return getattr(module, "_orig_mod", module)
