"""The block in which construction is recorded."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardtrain._torch import Operator, TorchDispatchMode
from shardtrain.init.draws import Draws
from shardtrain.init.history import Arguments, Keywords, View
from shardtrain.init.recording import place_of, replace_unrecordable
from shardtrain.init.routing import route
from shardtrain.init.tensor import DeferredTensor

_inside = ContextVar("inside_deferred_init", default=False)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# transformers otherwise reads and casts weights in threads, which a mode does not reach.
_LOAD_IN_THIS_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def deferred_init() -> Iterator[None]:
    """Build a model without allocating its weights; ShardedStrategy fills them in shard by shard.

    The model's own initialisation is recorded and honoured, and so is loading safetensors files,
    as `from_pretrained` does.
    """
    if _inside.get():
        yield
        return
    token, before = _inside.set(True), os.environ.get(_LOAD_IN_THIS_THREAD)
    os.environ[_LOAD_IN_THIS_THREAD] = "1"
    try:
        with _DataAssignments(), _Recorder():
            yield
    finally:
        _inside.reset(token)
        os.environ.pop(_LOAD_IN_THIS_THREAD, None)
        if before is not None:
            os.environ[_LOAD_IN_THIS_THREAD] = before


class _Recorder(TorchDispatchMode):
    """One block. Its storages keep it alive, and it owns their random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = Draws()
        replace_unrecordable(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard takes seconds to import

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        return route(func, args, kwargs or {}, self)

    def dispatch_later(self, func: Operator, args: Arguments, kwargs: Keywords) -> object:
        return route(func, args, kwargs, None)

    def place_of(self, tensor: Tensor) -> View:
        return place_of(tensor, self)


class _DataAssignments(TorchFunctionMode):
    """`real.data = deferred` is no operation that the recorder sees, and needs real memory."""

    def __torch_function__(
        self, func: Callable, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        if func == _SET_DATA and not isinstance(args[0], DeferredTensor):
            args = (args[0], args[1].realize() if isinstance(args[1], DeferredTensor) else args[1])
        return func(*args, **(kwargs or {}))
