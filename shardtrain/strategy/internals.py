"""Lightning's private names. No other module uses one, and a test says when one has moved."""

from lightning.fabric.strategies.strategy import _apply_filter as apply_filter
from lightning.fabric.strategies.strategy import _BackwardSyncControl as BackwardSyncControl
from lightning.fabric.utilities.distributed import _init_dist_connection as init_dist_connection
from lightning.fabric.utilities.distributed import _sync_ddp_if_available as sync_ddp_if_available
from lightning.fabric.utilities.load import _move_state_into as move_state_into
from lightning.fabric.wrappers import _FabricModule as FabricModule
from lightning.fabric.wrappers import _FabricOptimizer as FabricOptimizer
from lightning.fabric.wrappers import _unwrap_objects as unwrap_objects

__all__ = [
    "BackwardSyncControl",
    "FabricModule",
    "FabricOptimizer",
    "apply_filter",
    "init_dist_connection",
    "move_state_into",
    "sync_ddp_if_available",
    "unwrap_objects",
]
