"""Build a model without its weights, and make any one of them later.

`routing` and `recording` note what constructors do to a `tensor`, `history` is that record, and
`replay` runs the part of it that one tensor depends on.
"""

from shardtrain.init.context import deferred_init
from shardtrain.init.tensor import is_deferred, materialize, reader

__all__ = ["deferred_init", "is_deferred", "materialize", "reader"]
