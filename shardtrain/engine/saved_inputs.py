"""The inputs of recomputed blocks, which wait on the host from their forward to their backward."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shardtrain import _torch, trees
from shardtrain.comm.world import Pending
from shardtrain.errors import ShardingError
from shardtrain.tensor.activation import Activation
from shardtrain.tensor.host import Host

Fetch = Callable[[], Tensor]


class _Saved:
    """One tensor's values, and what makes a tensor like it of them."""

    def __init__(self, tensor: Tensor, host: Host) -> None:
        self.version = _torch.version_of(tensor)
        self.before: weakref.ref[_Saved] | None = None  # which backward needs next
        self._host, self._values = host, host.pinned_like(tensor)
        self._source: Tensor | None = tensor
        self._leaving = host.download([tensor.detach()], [self._values])
        self._coming: Pending[Tensor] | None = None
        self._was_written = False

    def leave_card(self) -> None:
        if self._source is not None:
            self._leaving.wait_on_card()
            self._was_written, self._source = _torch.version_of(self._source) != self.version, None

    def prefetch(self) -> Pending[Tensor]:
        self.leave_card()
        self._coming = self._coming or self._host.upload(self._values, Pending.done)
        return self._coming

    def fetch(self) -> Tensor:
        coming, self._coming = self.prefetch(), None
        if self._was_written:
            raise ShardingError(
                "sharding.activation_checkpointing: a block writes its input in place, so its"
                " forward cannot be repeated. Clone the input first, or leave the block out of"
                " activation_checkpointing."
            )
        if self.before is not None and (before := self.before()) is not None:
            before.prefetch()
        return coming.wait().requires_grad_()


class SavedInputs:
    """Owns the order in which one forward has saved them, so that each is fetched a block ahead.

    Only tensors that require a gradient leave. Masks and positions are shared by all blocks.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._last: weakref.ref[_Saved] | None = None
        # Several blocks may get one tensor, such as an encoder's output.
        self._known: dict[int, tuple[weakref.ref[Tensor], weakref.ref[_Saved]]] = {}

    def __deepcopy__(self, memo: object) -> "SavedInputs":
        return self

    def end_forward(self) -> None:
        self._last = None
        self._known.clear()

    @contextmanager
    def saving(self, arguments: trees.Tree, device: torch.device) -> Iterator[dict[int, Fetch]]:
        """Around a block's first run, which the copies overlap. Fetches are by tensor id."""
        new: list[_Saved] = []
        tensors = _tensors_in(arguments) if not _torch.is_transforming() else ()
        fetches = {id(tensor): self.fetch_of(tensor, device, new) for tensor in tensors}
        try:
            yield {key: fetch for key, fetch in fetches.items() if fetch is not None}
        finally:
            for saved in new:
                saved.leave_card()

    @torch.compiler.disable
    def fetch_of(self, tensor: Tensor, device: torch.device, new: list[_Saved]) -> Fetch | None:
        if isinstance(tensor, Activation):
            return self._fetch_of_positions(tensor, device, new)
        if not _can_leave(tensor, device):
            return None
        source, known = self._known.get(id(tensor), (None, None))
        saved = known() if source and known and source() is tensor else None
        if saved is None or saved.version != _torch.version_of(tensor):
            new.append(saved := _Saved(tensor, self._host))
            saved.before, self._last = self._last, weakref.ref(saved)
            self._known[id(tensor)] = weakref.ref(tensor), self._last
        return saved.fetch

    def _fetch_of_positions(
        self, tensor: Activation, device: torch.device, new: list[_Saved]
    ) -> Fetch | None:
        from shardtrain.tensor.sequence.shard import SequenceShard

        if not isinstance(tensor, SequenceShard):
            return None
        state, split = tensor.state, tensor.state.split
        if tensor.must_use_node or (state.aliases is not None and state.aliases.lent):
            return None  # it would be computed with in another way than its local tensor alone
        inner = self.fetch_of(state.local, device, new)
        return None if inner is None else lambda: SequenceShard.of(inner(), split)


def _tensors_in(tree: trees.Tree) -> Iterator[Tensor]:
    """Only in containers of which a recompute gets copies, where another tensor can be put."""
    if isinstance(tree, Tensor):
        yield tree
    elif type(tree) in (tuple, list, dict):
        for _, item in trees.items(tree):
            yield from _tensors_in(item)


def _can_leave(tensor: Tensor, device: torch.device) -> bool:
    """Whether a copy is the same to a block: it has its strides, and no attribute is lost."""
    if not (_torch.is_plain(tensor) and tensor.requires_grad and tensor.device == device):
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return False
    if vars(tensor).keys() - _torch.LOCAL_TENSOR_ATTRIBUTES:
        return False
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.numel() > 1 and tensor.detach().permute(by_stride).is_contiguous()
