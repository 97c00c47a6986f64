"""Shard an unchanged LightningModule according to a YAML config."""
