"""What needs a module with whole weights in one process."""

from typing import NoReturn

from shardtrain.errors import ShardingError


def refuse(action: str, name: str) -> NoReturn:
    raise ShardingError(
        f"Cannot {action} {name}: it is sharded, and this rank holds only a part of it. Call"
        " shardtrain.full_state_dict(module) on every rank, and use that, or load it into a module"
        " that you build again. To save training's state, use trainer.save_checkpoint."
    )


def refuse_own_gradient(name: str) -> NoReturn:
    raise ShardingError(
        f"{name} belongs to an expert, which runs other ranks' tokens too. So no rank has the"
        " gradient of its own batch that a tensor hook or torch.autograd.grad would get, or"
        " backward(inputs=). Use a plain backward with .grad or register_post_accumulate_grad_hook,"
        " or set sharding.mesh.expert to 1."
    )
