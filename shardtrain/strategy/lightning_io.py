"""Two ways in which Lightning looks for checkpoints without asking a strategy.

Both come before any hook of ours could run, so importing this replaces them. For other strategies
and other files, the replacements call Lightning's own.
"""

import os
from typing import Any

import torch
from lightning.pytorch.core import saving
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from shardtrain.checkpoint import find, pickles
from shardtrain.checkpoint.export import whole_checkpoint
from shardtrain.strategy import model_checkpoint
from shardtrain.strategy.checkpoints import CheckpointingStrategy

_their_load, _their_parse = saving.pl_load, _CheckpointConnector._parse_ckpt_path


def _load(source: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
    """For `load_from_checkpoint`."""
    if not isinstance(source, str | os.PathLike) or not find.is_sharded(source):
        return _their_load(source, map_location=map_location, weights_only=weights_only)
    device = map_location if isinstance(map_location, str | torch.device) else "cpu"
    return whole_checkpoint(source, device, trusted=pickles.trusts(weights_only))


def _parse_ckpt_path(self: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
    """A kill between a save and its copy as `last.ckpt` leaves the copy one save behind."""
    if ckpt_path == "last" and isinstance(self.trainer.strategy, CheckpointingStrategy):
        ckpt_path = model_checkpoint.newest(self.trainer) or ckpt_path
    return _their_parse(self, state_fn, ckpt_path, *args, **kwargs)


saving.pl_load = _load  # type: ignore[assignment]
_CheckpointConnector._parse_ckpt_path = _parse_ckpt_path  # type: ignore[method-assign]
