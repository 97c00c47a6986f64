"""Trains one LightningModule twice, sharded and under DDP, and compares the outcome."""

from contextlib import contextmanager

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from shardtrain import ShardedStrategy, full_state_dict
from shardtrain.comm.joining import join_world
from shardtrain.plan.config import load_config


class Task(pl.LightningModule):
    """Trains `net` on `loss(net, batch)` with SGD, which hides no wrong factor as Adam would."""

    def __init__(self, net, loss, optimizer=None):
        super().__init__()
        self.net = net
        self.loss = loss
        self.make_optimizer = optimizer or sgd

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def batches(make_batch, count=3, data_rank=None):
    """Different on each data rank, and the same whenever asked for again."""
    rank = dist.get_rank() if data_rank is None else data_rank
    with torch.random.fork_rng():
        torch.default_generator.manual_seed(100 + rank)
        return DataLoader([make_batch() for _ in range(count)], batch_size=None)


def own_device():
    """Where this rank computes."""
    on_cuda = dist.get_backend() == "nccl"
    return torch.device("cuda", dist.get_rank()) if on_cuda else torch.device("cpu")


def world_of(sharding=None):
    return join_world(load_config(sharding).resolve_mesh(dist.get_world_size()), own_device())


def quiet_trainer(strategy, **arguments):
    if strategy is None or isinstance(strategy, dict):
        strategy = ShardedStrategy(strategy)
    defaults = {
        "accelerator": own_device().type,
        "devices": dist.get_world_size(),
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
    }
    return pl.Trainer(strategy=strategy, **{**defaults, **arguments})


def data_rank_on(mesh):
    """`mesh` may be just the size of the tensor axis."""
    rank = dist.get_rank()
    return rank // mesh if isinstance(mesh, int) else mesh.data_rank(mesh.coord(rank))


def train(make_module, make_batch, strategy, *, steps=3, tensor=1, **arguments):
    """Ranks build their modules from different seeds. Tensor peers get the same batches."""
    data_rank = data_rank_on(tensor)
    torch.manual_seed(dist.get_rank())
    module = make_module()
    torch.manual_seed(1000 + data_rank)
    quiet_trainer(strategy, **arguments).fit(module, batches(make_batch, steps, data_rank))
    return module


def ddp_state(make_module, make_batch, **arguments):
    """Rank 0's state. Repeating each batch on tensor peers leaves the average alone."""
    return _under_ddp(make_module, make_batch, **arguments)[1]


def _under_ddp(make_module, make_batch, **arguments):
    module = train(make_module, make_batch, DDPStrategy(find_unused_parameters=True), **arguments)
    state = [{name: value.cpu() for name, value in module.state_dict().items()}]
    dist.broadcast_object_list(state)
    return module, state[0]


def assert_gradients_matter(trained, make_module, make_batch, atol, **arguments):
    """Most optimized weights must end far from where zero gradients would leave them.

    Their first values would not do, since weight decay and hooks move them too.
    """

    def without_gradients():
        module = make_module()
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda grad: None if grad is None else grad * 0)
        return module

    module, idle = _under_ddp(without_gradients, make_batch, **arguments)
    groups = [group for optimizer in module.trainer.optimizers for group in optimizer.param_groups]
    optimized = {id(p) for group in groups for p in group["params"] if p.requires_grad}
    names = [name for name, p in module.state_dict(keep_vars=True).items() if id(p) in optimized]
    still = [name for name in names if torch.allclose(trained[name], idle[name], 0, 20 * atol)]
    assert 2 * len(still) < len(names), (
        f"gradients hardly moved {len(still)} of {len(names)} weights, so the comparison shows "
        f"little: {still}"
    )


def assert_equals_ddp(make_module, make_batch, *shardings, atol=1e-5, reference=None, **arguments):
    """Returns the last sharded module. `reference` makes DDP's, if that must differ."""
    reference = reference or make_module
    shardings = shardings or [None]
    tensor = load_config(shardings[0]).resolve_mesh(dist.get_world_size())
    expected = ddp_state(reference, make_batch, tensor=tensor, **arguments)
    assert_gradients_matter(expected, reference, make_batch, atol, tensor=tensor, **arguments)
    for sharding in shardings:
        module = train(make_module, make_batch, sharding, tensor=tensor, **arguments)
        with noting(f"with sharding {sharding}"):
            torch.testing.assert_close(full_state_dict(module), expected, rtol=0, atol=atol)
    return module


@contextmanager
def noting(note):
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise
