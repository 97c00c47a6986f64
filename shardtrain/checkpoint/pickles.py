"""Values that are not sharded, as bytes that can be read without running code from them."""

import argparse
import collections
import datetime
import io
import os
import pathlib
import pickle
import re
import sys
import typing
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, base, nodes

from shardtrain.errors import ShardingError
from shardtrain.trees import Tree

# Beyond torch's own list: plain data that hyperparameters and callbacks' state often hold.
_ALLOWED: list[Any] = [
    *(argparse.Namespace, datetime.timedelta, pathlib.PosixPath, pathlib.PurePosixPath),
    *(collections.defaultdict, dict, list, int, float, range, slice, frozenset, typing.Any),
    *(DictConfig, ListConfig, base.ContainerMetadata, base.Metadata, nodes.AnyNode),
    *(np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]


class UntrustedError(ShardingError):
    """Reading a value would run code that the checkpoint names."""


def trusts(weights_only: bool | None) -> bool:
    """As `torch.load` decides."""
    forced = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower()
    return forced in ("1", "y", "yes", "true") if weights_only is None else not weights_only


def dumps(value: object, where: str) -> bytes:
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
    except Exception as error:  # pickling runs the user's own code
        raise ShardingError(f"{where} cannot be pickled: {error}") from error
    return stream.getvalue()


def _rewound(stream: IO[bytes]) -> IO[bytes]:
    stream.seek(0)
    return stream


def load(source: IO[bytes] | str, where: str, *, trusted: bool = False) -> Tree:
    """A file that is given by its path is mapped, not read."""
    already = torch.serialization.get_safe_globals()  # leaving the context would remove these too
    try:
        with torch.serialization.safe_globals([kind for kind in _ALLOWED if kind not in already]):
            mmap = isinstance(source, str)
            return torch.load(source, map_location="cpu", weights_only=not trusted, mmap=mmap)
    except pickle.UnpicklingError as error:
        if trusted:
            raise
        named = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
        what = named.group(1) or named.group(2) if named else "something"
        if what.startswith("torchao.") and "torchao" not in sys.modules and find_spec("torchao"):
            import_module("torchao.quantization")  # which adds its tensors to torch's list
            return load(source if isinstance(source, str) else _rewound(source), where)
        raise UntrustedError(
            f"{where} holds {what}, which is not plain data, and reading it could run any code. If"
            " you trust the checkpoint, pass weights_only=False (to shardtrain-export, --trust),"
            " or allow that class with torch.serialization.add_safe_globals."
        ) from None
