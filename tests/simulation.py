"""A plain training loop on simulated ranks, and the unsharded model's under DDP's meaning."""

import copy

import torch
from torch.utils._pytree import tree_map

from shardtrain import full_state_dict
from shardtrain.comm.simulated import simulate
from shardtrain.engine.engine import shard_model
from shardtrain.engine.optimizers import adapt_optimizer, elementwise_classes
from shardtrain.plan.build import make_plan
from shardtrain.plan.config import load_config
from shardtrain.tensor.sharded import whole_value
from tests.training import batches


def shard(module, sharding, world, autocast=False):
    dtype = torch.bfloat16 if autocast else None
    plan = make_plan(module, load_config(sharding), world.mesh, autocast_dtype=dtype)
    return shard_model(module, plan, world)


def assert_simulation_equals_unsharded(make_module, make_batch, sharding, size, steps=2):
    """Compares the last step's gradients, and then the weights, on every simulated rank."""
    mesh = load_config(sharding).resolve_mesh(size)
    data = [list(batches(make_batch, steps, rank)) for rank in range(mesh.size("data"))]
    torch.manual_seed(0)
    module = make_module()
    reference = _train_unsharded(copy.deepcopy(module), data)

    with simulate(mesh) as world:
        model = shard(module, sharding, world)
        optimizer = module.configure_optimizers()
        adapt_optimizer(optimizer, world, elementwise_classes(()))
        world.reseed(mesh.data_rank)
        for step in range(steps):
            own = [data[mesh.data_rank(at)][step] for at in world.coords]
            batch = tree_map(lambda *values: world.join(list(values)), *own)
            optimizer.zero_grad()
            with model.step(backward_follows=True):
                loss = module.training_step(batch, step)
            loss.backward()
            optimizer.step()
        found = {
            name: [None if t is None else world.split(whole_value(t)) for t in (p.grad, p)]
            for name, p in module.named_parameters()
        }
        state = full_state_dict(module)

    for name, expected in reference.named_parameters():
        torch.testing.assert_close(state[name], expected.data, rtol=0, atol=1e-5, msg=name)
        for copies, wanted in zip(found[name], (expected.grad, expected.data), strict=True):
            assert (copies is None) == (wanted is None), name
            if wanted is not None:
                torch.testing.assert_close(copies[0], wanted, rtol=0, atol=1e-5)
                assert all(torch.equal(own, copies[0]) for own in copies), name
    return world


def _train_unsharded(module, data):
    optimizer = module.configure_optimizers()
    streams = [torch.Generator().manual_seed(rank).get_state() for rank in range(len(data))]
    for step, own in enumerate(zip(*data, strict=True)):
        optimizer.zero_grad()
        for rank, batch in enumerate(own):
            torch.set_rng_state(streams[rank])
            (module.training_step(batch, step) / len(data)).backward()
            streams[rank] = torch.get_rng_state()
        optimizer.step()
    return module
