"""Data parallelism with sharded weights: ZeRO-3 along `shard`, copies along `replicate`."""
