"""Give a model the weights of safetensors files, without reading them yet."""

import json
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from shardtrain.errors import ShardingError
from shardtrain.runtime.deferred import copy_from_file

_INDEX = "model.safetensors.index.json"
_SHOWN = 20  # keys of each kind in an error

Stored = dict[str, tuple[Tensor, Path]]


def load_pretrained(
    module: nn.Module, source: str | PathLike[str], *, ignore: Collection[str] = ()
) -> None:
    """Load a file, a folder or a Hugging Face name into `module`.

    Deferred weights only remember where their values lie, and each rank later reads its own part.
    Keys may differ by a prefix, and one name of a tied weight is enough. Keys that match an
    `ignore` glob may be missing, extra or misshapen; the model then keeps its own initialisation.
    """
    stored = _open(_files(source))
    state = {k: t for k, t in module.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    keys = _match_keys(state, stored)
    misshapen = {name for name, key in keys.items() if stored[key][0].shape != state[name].shape}
    found = {id(state[name]) for name in keys}
    problems = {
        "Missing from the files": {n: n for n, t in state.items() if id(t) not in found},
        "Not in the model": {key: key for key in _extra(module, stored.keys() - keys.values())},
        "Of another shape": {
            name: f"{name} is {tuple(state[name].shape)}, stored {tuple(stored[key][0].shape)}"
            for name, key in keys.items()
            if name in misshapen
        },
    }
    _refuse(source, problems, ignore)
    for name, key in keys.items():
        if name not in misshapen:
            value, file = stored[key]
            copy_from_file(state[name], value, str(file))


def _files(source: str | PathLike[str]) -> list[Path]:
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(source)
    if path.is_file():
        return _indexed(path) if path.suffix == ".json" else [path]
    for candidates in ("model.safetensors", "*.safetensors.index.json", "*.safetensors"):
        if len(files := sorted(path.glob(candidates))) == 1:
            return _files(files[0])
    raise ShardingError(
        f"{source} holds {len(files)} .safetensors files and no index of them. "
        f"Name one file, or a folder with model.safetensors or {_INDEX}."
    )


def _indexed(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].values())
        return sorted(index.parent / name for name in names)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ShardingError(
            f"{index} is no safetensors index, whose weight_map maps keys to file names: {error!r}"
        ) from error


def _download(source: str | PathLike[str]) -> Path:
    name = str(source)
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    if not is_name or name.endswith((".safetensors", ".json")):
        raise ShardingError(f"{source} does not exist. Check the path of the pretrained weights.")
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", _INDEX]))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise ShardingError(
            f"{source} is no file or folder here, and Hugging Face did not supply it: {error}"
        ) from error


def _open(files: Iterable[Path]) -> Stored:
    """Map the files. No page is read until a value is."""
    stored: Stored = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as opened:
                stored.update({key: (opened.get_tensor(key), file) for key in opened.offset_keys()})
        except (OSError, SafetensorError) as error:
            raise ShardingError(
                f"{file} cannot be read as safetensors ({error}). Copy or download it again."
            ) from error
    return stored


def _match_keys(names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """Pair names with keys, under whichever added or dropped prefix explains most of them."""

    def pairs(dropped: str, added: str) -> dict[str, str]:
        shifted = {n: added + n.removeprefix(dropped) for n in names if n.startswith(dropped)}
        return {name: key for name, key in shifted.items() if key in keys}

    shifts = [(prefix, "") for prefix in _prefixes(names)] + [("", p) for p in _prefixes(keys)]
    return max((pairs(*shift) for shift in shifts), key=len)


def _prefixes(names: Iterable[str]) -> list[str]:
    """Shortest first. None reaches into a list of layers, where it would load the wrong one."""
    prefixes = {""}
    for name in names:
        prefix = ""
        for part in name.split(".")[:-1]:
            if part.isdigit():
                break
            prefixes.add(prefix := f"{prefix}{part}.")
    return sorted(prefixes, key=lambda prefix: (len(prefix), prefix))


def _extra(module: nn.Module, unused: set[str]) -> list[str]:
    """Leave out what a transformers model knows its older files to hold."""
    known = [
        pattern
        for part in module.modules()
        for pattern in getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ()
    ]
    return sorted(key for key in unused if not any(re.search(pattern, key) for pattern in known))


def _refuse(source: object, problems: dict[str, dict[str, str]], ignore: Collection[str]) -> None:
    lines = []
    for kind, described in problems.items():
        left = [text for key, text in described.items() if not _matches(key, ignore)]
        if left:
            more = f" and {len(left) - _SHOWN} more" if len(left) > _SHOWN else ""
            lines.append(f"  {kind}: {'; '.join(left[:_SHOWN])}{more}")
    if lines:
        advice = "Build the model that these weights were saved from, or ignore these keys."
        raise ShardingError("\n".join([f"{source} does not fit the model.", *lines, advice]))


def _matches(key: str, globs: Collection[str]) -> bool:
    return any(fnmatchcase(key, glob) for glob in ([globs] if isinstance(globs, str) else globs))
