"""A sharded checkpoint as an ordinary file, in one process."""

import argparse
import json
import os
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO

import numpy as np
import safetensors.torch
import torch
from omegaconf import Container, OmegaConf
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from torch import Tensor

from shardtrain import trees
from shardtrain.checkpoint import format, huggingface, optimizers
from shardtrain.checkpoint.entries import Entries
from shardtrain.checkpoint.format import State
from shardtrain.checkpoint.metadata import StoredTensor
from shardtrain.checkpoint.reader import Reader
from shardtrain.errors import ConfigError
from shardtrain.tensor import subclasses

_PICKLES = (".ckpt", ".pt", ".pth")
_UNSUPPORTED = (".bin", ".gguf", ".onnx", ".h5", ".pkl", ".json", ".safetensor")
_KINDS = "a .ckpt file, a .safetensors file, or a folder for a transformers model"


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    ema: bool = False,
    optimizer: bool = True,
    module: str | None = None,
    overwrite: bool = False,
    weights_only: bool = True,
) -> None:
    """Write a sharded checkpoint as an ordinary one. No process group is needed.

    Args:
        checkpoint: A checkpoint's folder or fsspec URL.
        out: A `.ckpt` file, a `.safetensors` file, or else a folder for `from_pretrained`.
        ema: Write the averages of `ShardedEMA` in place of the trained weights.
        optimizer: Keep the optimizers' state in a `.ckpt`, so that training can resume from it.
        module: The name of the transformers model to write, if there are several.
        overwrite: Replace `out` if it exists.
        weights_only: False trusts the checkpoint, which may then run any code.
    """
    with Reader(checkpoint, trusted=not weights_only) as reader:
        target = _check_target(out, reader, overwrite)
        weights = _weights(reader, ema)
        try:
            if target.suffix.lower() in _PICKLES:
                _write_pickle(reader, weights, target, resumable=optimizer and not ema)
            elif target.suffix.lower() == ".safetensors":
                _write_safetensors(reader, weights, target)
            else:
                _write_folder(reader, weights, target, module)
                return
        except OSError as error:
            raise ConfigError(f"{out} cannot be written: {error}") from error
        _warn_of_frozen_weights(reader, out)


def _warn_of_frozen_weights(reader: Reader, name: object) -> None:
    if left_out := reader.header.get("frozen"):
        warnings.warn(
            f"{name} lacks the {len(left_out)} frozen weights that the checkpoint left out. Load"
            " it over the base model, with strict=False.",
            stacklevel=3,
        )


def _check_target(out: str | os.PathLike[str], reader: Reader, overwrite: bool) -> Path:
    target = Path(out).expanduser()
    is_file = target.suffix.lower() in (*_PICKLES, ".safetensors")
    if "://" in str(out) or target.suffix.lower() in _UNSUPPORTED:
        raise ConfigError(f"Cannot export to {out}. Name {_KINDS}, on a local disk.")
    source = reader.folder
    if source.is_local and target.resolve().is_relative_to(os.path.realpath(source.path)):
        raise ConfigError(f"{out} is the checkpoint itself, or inside it. Name another place.")
    if target.exists() and target.is_dir() == is_file:
        raise ConfigError(f"{out} is a {'folder' if is_file else 'file'}. Name another place.")
    if target.exists() and not overwrite and (is_file or any(target.iterdir())):
        raise ConfigError(
            f"{out} exists. Name another place, or pass --overwrite (overwrite=True)."
        )
    return target


def _weights(reader: Reader, ema: bool) -> State:
    """The state dict, with its tensors not read yet."""
    weights: State = reader.value(format.WEIGHTS)
    if not ema:
        return weights
    callbacks = reader.value("callbacks") if "callbacks" in reader.header["keys"] else {}
    if "ShardedEMA" not in callbacks:
        raise ConfigError(
            f"{reader.url} holds no averaged weights. They are saved if the Trainer has a"
            " ShardedEMA callback, and save_weights_only is off."
        )
    # By identity, so that every name of a tied weight gets the average.
    named = callbacks["ShardedEMA"]["weights"].items()
    averages = {id(weights[name]): average for name, average in named if name in weights}
    weights.update({name: averages.get(id(stored), stored) for name, stored in weights.items()})
    return weights


def whole_checkpoint(
    url: str | os.PathLike[str], device: str | torch.device, *, trusted: bool
) -> State:
    """Lightning's dict, for building a model from."""
    with Reader(url, trusted=trusted) as reader:
        _warn_of_frozen_weights(reader, url)
        checkpoint = _unread(reader, reader.value(format.WEIGHTS), resumable=False)
        return _filled(checkpoint, lambda stored: reader.whole(stored).to(device))


def _unread(reader: Reader, weights: State, resumable: bool) -> State:
    unwanted = () if resumable else ("optimizer_states", "lr_schedulers")
    checkpoint = {key: reader.value(key) for key in reader.header["keys"] if key not in unwanted}
    checkpoint[format.WEIGHTS] = weights
    if "optimizer_states" in checkpoint:
        states = checkpoint["optimizer_states"]
        checkpoint["optimizer_states"] = list(map(optimizers.by_position, states))
    return checkpoint


def _stored_in(checkpoint: State) -> dict[int, StoredTensor]:
    """By identity, so that tied weights stay one tensor."""
    return {id(stored): stored for stored in trees.leaves(checkpoint, StoredTensor)}


def _filled(checkpoint: State, read: Callable[[StoredTensor], Tensor]) -> State:
    tensors = {key: read(tensor) for key, tensor in _stored_in(checkpoint).items()}
    checkpoint = trees.mapped(checkpoint, StoredTensor, lambda stored: tensors[id(stored)])
    return trees.rebuild(checkpoint, lambda value, path: subclasses.put_together(value))


def _write_pickle(reader: Reader, weights: State, target: Path, resumable: bool) -> None:
    checkpoint = _unread(reader, weights, resumable)
    for key in checkpoint.keys() & {"hparams_type", "datamodule_hparams_type"}:
        checkpoint[key] = checkpoint[key].__name__  # Lightning makes an AttributeDict for a name
    with _reading(reader, list(_stored_in(checkpoint).values())) as read:
        checkpoint = _filled(checkpoint, read)
    if entries := Entries.noted_in(reader.header):
        checkpoint = entries.unpack(checkpoint)
    with _creating(target) as stream:
        torch.save(trees.rebuild(checkpoint, _plain), stream)
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(target):
        warnings.warn(
            f"{target} holds {', '.join(classes)}, so it opens only with weights_only=False.",
            stacklevel=3,
        )


def _plain(value: object, path: trees.Path) -> object:
    """What our own allow-list takes, as something that torch's does."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.tensor(value) if value.dtype.kind in "biufc" else value.tolist()
    if isinstance(value, Container | argparse.Namespace):
        data = OmegaConf.to_container(value) if isinstance(value, Container) else vars(value)
        return trees.mapped(trees.rebuild(data, _plain, path), dict, _with_attributes)
    if isinstance(value, dict) and format.WORKER_GENERATORS in value:
        return trees.rebuild(value[format.WORKER_DATASET], _plain, path)
    return value


def _with_attributes(value: State) -> State:
    """So that `cfg.width` still reads. No other class that torch's list takes can do that."""
    config = OrderedDict((k, trees.mapped(v, dict, _with_attributes)) for k, v in value.items())
    names = [key for key in config if isinstance(key, str) and not hasattr(OrderedDict, key)]
    vars(config).update({name: config[name] for name in names})
    return config


def _write_safetensors(reader: Reader, weights: State, target: Path) -> None:
    """One tensor at a time. The library's own writer wants them all in memory."""
    if others := [name for name, value in weights.items() if not isinstance(value, StoredTensor)]:
        raise ConfigError(
            f"safetensors holds only dense tensors, unlike {others[0]}. Export to a .ckpt."
        )
    names = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)  # keeps them aligned
    header: State = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        stored = weights[name]
        start, end = end, end + stored.nbytes
        dtype = _dtype_name(stored.dtype)
        header[name] = {"dtype": dtype, "shape": stored.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with _creating(target) as stream, _reading(reader, list(weights.values())) as read:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            stream.write(read(weights[name]).reshape(-1).view(torch.uint8).numpy().data)


def _dtype_name(dtype: torch.dtype) -> str:
    try:
        empty = safetensors.torch.save({"x": torch.empty(0, dtype=dtype)})
    except (KeyError, safetensors.SafetensorError):
        raise ConfigError(f"safetensors cannot hold {dtype}. Export to a .ckpt.") from None
    return str(json.loads(empty[8:])["x"]["dtype"])


def _write_folder(reader: Reader, weights: State, target: Path, name: str | None) -> None:
    models = reader.header.get("transformers", {})
    if not models:
        raise ConfigError(
            f"{reader.url} holds no transformers model, so there is no folder to write. End the"
            f" name {target.name} in .ckpt or .safetensors."
        )
    if name not in models and (name is not None or len(models) > 1):
        raise ConfigError(f"Choose a model with --module (module=): {', '.join(models)}.")
    name = next(iter(models)) if name is None else name
    model = models[name]
    if "error" in model:
        raise ConfigError(f"{name} has no folder form ({model['error']}). Export to a .ckpt.")
    sources = {key: f"{name}.{own}".lstrip(".") for key, own in model["names"].items()}
    if missing := [source for source in sources.values() if source not in weights]:
        raise ConfigError(
            f"{reader.url} lacks {len(missing)} weights of {name}, such as {missing[0]}, and"
            " from_pretrained would fill them at random. Export to a .ckpt or .safetensors file,"
            " and load that over the base model."
        )
    chosen = {key: weights[source] for key, source in sources.items()}
    _write_safetensors(reader, chosen, target / Path(model["weights"]).name)
    for file in model["files"].keys() & huggingface.FILES:
        with _creating(target / file) as stream:
            stream.write(model["files"][file].encode())


@contextmanager
def _reading(
    reader: Reader, tensors: list[StoredTensor]
) -> Iterator[Callable[[StoredTensor], Tensor]]:
    columns = "Exporting", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("", total=sum(tensor.nbytes for tensor in tensors))

        def read(stored: StoredTensor) -> Tensor:
            tensor = reader.whole(stored)
            progress.advance(task, stored.nbytes)
            return tensor

        yield read


@contextmanager
def _creating(target: Path) -> Iterator[IO[bytes]]:
    """The file gets its name only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".export-{uuid.uuid4().hex[:12]}")
    try:
        with partial.open("wb") as stream:
            yield stream
        partial.replace(target)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch.save hides a full disk
            raise error.__context__ from None
        raise
    finally:
        partial.unlink(missing_ok=True)
