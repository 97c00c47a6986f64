"""Shard an unchanged LightningModule according to a YAML config."""

from shardtrain.runtime.deferred import deferred_init

__all__ = ["deferred_init"]
