"""Questions about checkpoints that need no weights read."""

import os
import warnings
import zipfile
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from shardtrain import formats
from shardtrain.checkpoint import format, metadata
from shardtrain.checkpoint.folder import Folder
from shardtrain.checkpoint.load import is_ordinary, load_ordinary
from shardtrain.checkpoint.reader import Reader
from shardtrain.errors import ShardingError

_SHOWN = 20  # names of each kind in a message


def newest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The complete `*.ckpt` in a folder that was saved last, sharded or ordinary."""
    return newest_of(sorted(checkpoints_in(folder).values(), key=lambda url: (len(url), url))[::-1])


def checkpoints_in(folder: str | os.PathLike[str], suffix: str = ".ckpt") -> dict[str, str]:
    """The URL of each by its name."""
    parent = Folder(folder)
    start, chained, rest = parent.url.partition("::")
    names = (name for name in parent.listing() if name.endswith(suffix))
    return {name: f"{start.rstrip('/')}/{name}{chained}{rest}" for name in names}


def newest_of(urls: Iterable[str]) -> str | None:
    """Of the complete ones. Within an object store's whole second, step and order decide."""
    by_time: dict[float, list[str]] = {}
    for url in urls:
        place = Folder(url)
        file = place.path if is_ordinary(url) else place / metadata.FILE
        if place.fs.exists(file):
            by_time.setdefault(place.fs.modified(file).timestamp(), []).append(url)
    for time in sorted(by_time, reverse=True):
        orders = {}
        for url in by_time[time]:
            try:
                orders[url] = _step_of(url), not os.path.islink(url)
            except ShardingError as error:
                warnings.warn(f"Passing over a checkpoint. {error}", stacklevel=2)
        if orders:
            return max(orders, key=orders.__getitem__)
    return None


def is_sharded(url: str | os.PathLike[str]) -> bool:
    if os.fspath(url).startswith(("http://", "https://")):  # which calls every page a folder
        return False
    folder = Folder(url)
    return bool(folder.fs.isdir(folder.path))


def resumes(url: str) -> bool:
    """Whether it is a complete, sharded checkpoint of more than weights, saved by a callback.

    `ModelCheckpoint` lists a name before it saves. A file that someone else put there may be of
    another run.
    """
    try:
        with Reader(url) as reader:
            if not {"optimizer_states", "callbacks"} <= set(reader.header["keys"]):
                return False
            states = [one for one in reader.value("callbacks").values() if isinstance(one, dict)]
    except ShardingError:
        return False
    listed = [
        path
        for state in states
        for path in (state.get("best_model_path"), *state.get("best_k_models", ()))
    ]
    return _name_of(url) in {_name_of(str(path)) for path in listed}


def _name_of(url: str) -> str:
    return os.path.basename(url.partition("::")[0])


def _step_of(url: str) -> int:
    """-1 if it is not known. Raises for a checkpoint that is not complete."""
    if is_ordinary(url):
        file = Folder(url)
        with file.fs.open(file.path, "rb") as stream:
            if not zipfile.is_zipfile(stream):
                raise ShardingError(f"{url} is truncated.")
        return -1
    with Reader(url) as reader:
        return int(reader.value("global_step")) if "global_step" in reader.header["keys"] else -1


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
    state = formats.state_without_values(module)
    strict = getattr(module, "strict_loading", True)
    missing = [name for name in state if name not in stored and name not in left_out]
    extra = [name for name in stored if name not in state]
    return describe(missing * strict, extra * strict, misshapen(stored, state))


def misshapen(stored: format.State, state: Mapping[str, object]) -> list[str]:
    return [
        f"{name} is {list(value.shape)}, saved as {list(stored[name].shape)}"
        for name, value in state.items()
        if isinstance(value, Tensor)
        and formats.has_fixed_shape(name)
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
