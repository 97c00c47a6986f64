"""What needs a module with whole weights in one process."""

from typing import NoReturn

from shardtrain.errors import ShardingError


def refuse(action: str, name: str) -> NoReturn:
    raise ShardingError(
        f"Cannot {action} {name}: it is sharded, and this rank holds only a part of it. Call"
        " shardtrain.full_state_dict(module) on every rank, and use that, or load it into a module"
        " that you build again. To save training's state, use trainer.save_checkpoint."
    )
