"""The sharded parameter, its op registry and its operations."""

from shardtrain.tensor import ops as ops
