"""Writes a snapshot: one file per rank, then the metadata. All ranks succeed, or all raise."""

import pickle
from collections.abc import Callable
from typing import IO, Any, TypeVar

import torch
from torch import Tensor

from shardtrain import _torch
from shardtrain.checkpoint import metadata
from shardtrain.checkpoint.folder import Draft, Folder
from shardtrain.checkpoint.metadata import Extent, Index
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.comm.world import Objects
from shardtrain.errors import ShardingError
from shardtrain.plan.layout import Box

T = TypeVar("T")
Extents = list[tuple[str, Box | None, Extent]]


def together(ranks: Objects, tag: str, work: Callable[[], T]) -> T:
    """Do `work` on every rank. If it fails on any, raise the same error on all."""
    result, failure = _attempt(work)
    _raise_first(ranks.gather_objects(_described(failure), tag), tag, failure)
    return result


def save(snapshot: Snapshot, url: str, rank: int, ranks: Objects) -> None:
    """Only rank 0's `url` counts, since a metric in the name may differ between ranks."""
    tag = "saving a checkpoint"
    draft, failure = _attempt(lambda: Draft(url) if rank == 0 else None)
    place = draft and (draft.folder.path if draft.folder.is_local else url, draft.token)
    url, place, refusal = ranks.broadcast_object((url, place, _described(failure)), tag)
    _raise_first([refusal], f"saving {url}", failure)
    name = f"__{rank}_{place[1]}.distcp"
    # As bytes, so that only rank 0 spends time on reading them.
    extents, failure = _attempt(lambda: pickle.dumps(_write(snapshot, Folder(place[0]), name)))
    answers = ranks.gather_objects((extents, _described(failure)), tag)
    written, failures = zip(*answers, strict=True)
    if draft and not any(failures):
        _, failure = _attempt(lambda: _commit(draft, snapshot, set(written)))
    if draft and (failure or any(failures)):
        draft.discard()
    late = ranks.broadcast_object(_described(failure), tag)
    _raise_first([*failures] if any(failures) else [late], f"saving {url}", failure)


def _attempt(work: Callable[[], object]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:  # filesystems raise their clients' errors
        return None, error


def _described(error: Exception | None) -> str | None:
    if error is None or isinstance(error, ShardingError):
        return None if error is None else str(error)
    if isinstance(error.__context__, OSError):  # torch.save hides a full disk behind its own error
        error = error.__context__
    return f"{type(error).__name__}: {error}"


def _raise_first(failures: list[str | None], tag: str, cause: Exception | None) -> None:
    for rank, failure in enumerate(failures):
        if failure is not None:
            where = "" if len(set(failures)) == 1 else f" on rank {rank}"
            own = None if isinstance(cause, ShardingError) else cause
            raise ShardingError(f"{tag[0].upper()}{tag[1:]} failed{where}. {failure}") from own


def _write(snapshot: Snapshot, folder: Folder, name: str) -> Extents:
    extents: Extents = []
    if folder.is_local:
        folder.fs.makedirs(folder.path, exist_ok=True)  # NFS may not show it yet
    with folder.create(name) as stream, _torch.without_modes():
        for key, data in snapshot.values.items():
            extents.append((key, None, Extent(name, stream.tell(), len(data))))
            stream.write(data)
        for key, box, piece in snapshot.pieces:
            start = stream.tell()
            _write_tensor(piece, stream)
            folder.start_flushing(stream, start)
            extents.append((key, box, Extent(name, start, stream.tell() - start)))
    return extents


def _write_tensor(piece: Tensor, stream: IO[bytes]) -> None:
    piece = piece.detach().resolve_conj().contiguous().cpu()
    # torch.save writes a view's whole storage. A slice of the storage spares a copy.
    start = piece.storage_offset() * piece.element_size()
    storage = piece.untyped_storage()[start : start + piece.nbytes]
    torch.save(piece.new_empty(0).set_(storage, 0, piece.shape, piece.stride()), stream)


def _commit(draft: Draft, snapshot: Snapshot, written: set[bytes]) -> None:
    index = Index(snapshot.tensors)
    for extents in written:
        for key, box, extent in pickle.loads(extents):
            if box is None:
                index.values[key] = extent
            elif key in index.tensors:
                index.tensors[key].chunks[box] = extent
            else:
                raise _not_on_all_ranks(key)
    for key, tensor in index.tensors.items():
        if not tensor.is_covered:
            raise _not_on_all_ranks(key)
    files = index.file_sizes()
    for name in files.keys() - draft.folder.listing().keys():
        try:
            draft.folder.fs.open(draft.folder / name).close()  # a listing may be a cached one
        except FileNotFoundError:
            raise ShardingError(
                f"Rank 0 cannot see {name}, which another rank wrote. Save to a folder that all"
                " nodes share."
            ) from None
    draft.commit(metadata.encode(index), files)


def _not_on_all_ranks(key: str) -> ShardingError:
    return ShardingError(
        f"{key} is sharded, but only some ranks put it into the checkpoint. Add it on every rank."
    )
