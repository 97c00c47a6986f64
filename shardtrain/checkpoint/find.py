"""Questions about checkpoints that need no weights read."""

import os
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from shardtrain.checkpoint import format, metadata
from shardtrain.checkpoint.folder import Folder
from shardtrain.checkpoint.load import is_ordinary, load_ordinary
from shardtrain.checkpoint.reader import Reader
from shardtrain.errors import ShardingError

_SHOWN = 20  # names of each kind in a message


def newest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The complete `*.ckpt` in a folder that was saved last, sharded or ordinary."""
    parent = Folder(folder)
    times = {}
    for name, entry in parent.listing().items():
        file = parent / name if entry["type"] == "file" else parent / f"{name}/{metadata.FILE}"
        if name.endswith(".ckpt") and parent.fs.exists(file):
            times[name] = parent.fs.modified(file), not entry.get("islink"), len(name), name
    for name in sorted(times, key=times.__getitem__, reverse=True):
        start, chained, rest = parent.url.partition("::")
        url = f"{start.rstrip('/')}/{name}{chained}{rest}"
        try:
            _require_complete(url)
            return url
        except ShardingError as error:
            warnings.warn(f"Passing over a checkpoint. {error}", stacklevel=2)
    return None


def _require_complete(url: str) -> None:
    if not is_ordinary(url):
        Reader(url)
        return
    file = Folder(url)
    with file.fs.open(file.path, "rb") as stream:
        if not zipfile.is_zipfile(stream):
            raise ShardingError(f"{url} is truncated.")


def misfits(checkpoint: str | os.PathLike[str], module: nn.Module) -> list[str]:
    """Why a checkpoint would not load into a module, by names and shapes. Empty if it would.

    The module may be sharded, deferred or on the meta device. A checkpoint that cannot be opened
    is one such reason, and raises nothing.
    """
    url = os.fspath(checkpoint)
    try:
        if is_ordinary(url):
            stored, left_out = load_ordinary(url)[format.WEIGHTS], {}
        else:
            with Reader(url) as reader:
                stored = reader.value(format.WEIGHTS)
            left_out = reader.header.get("frozen", {})
    except (ShardingError, OSError) as error:
        return [str(error)]
    state = module.state_dict()
    strict = getattr(module, "strict_loading", True)
    missing = [name for name in state if name not in stored and name not in left_out]
    extra = [name for name in stored if name not in state]
    return describe(missing * strict, extra * strict, misshapen(stored, state))


def misshapen(stored: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {list(value.shape)}, saved as {list(stored[name].shape)}"
        for name, value in state.items()
        if isinstance(value, Tensor)
        and tuple(getattr(stored.get(name), "shape", value.shape)) != tuple(value.shape)
    ]


def describe(missing: list[str], extra: list[str], of_another_shape: list[str]) -> list[str]:
    kinds = {
        "Missing from the checkpoint": missing,
        "Not in the model": extra,
        "Of another shape": of_another_shape,
    }
    return [f"{kind}: {listed(names)}." for kind, names in kinds.items() if names]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return "; ".join(names[:_SHOWN]) + more
