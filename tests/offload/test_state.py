"""What a module, a callback, a checkpoint and Fabric see of offloaded tensors: no difference."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from shardtrain import ShardedEMA, ShardingError, export, full_state_dict
from shardtrain.tensor.sharded import whole_value
from tests.habits import Plain
from tests.models import Block, Stack, squared, vectors
from tests.offload.test_training import RECOMPUTED, both, equals_ddp
from tests.simulation import shard
from tests.strategy import fabric_loops
from tests.strategy.test_lifecycle import Evaluated
from tests.training import Task, batches, noting, own_device, quiet_trainer, train, world_of

pytestmark = pytest.mark.ranks("gloo", "stand-in", "gpu")
ADAM = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True)


def places(tensors):
    """Where they say they are, and whether their elements rest on the host."""
    for tensor in tensors:
        assert tensor.shard.local.device.type == (
            "cpu" if tensor.shard.on_host else own_device().type
        )
    return {(tensor.device, tensor.shard.on_host) for tensor in tensors}


def fit(strategy, epochs, ckpt_path=None, save_to=None):
    torch.manual_seed(0)
    module, ema, data = (
        Evaluated(Stack(depth=1), squared, ADAM),
        ShardedEMA(0.5),
        batches(vectors, 2),
    )
    module.on_after_backward = lambda: gradients.extend(p.grad for p in module.parameters())
    trainer, gradients = quiet_trainer(strategy, max_epochs=epochs, callbacks=[ema]), []
    trainer.fit(module, data, data, ckpt_path=ckpt_path)
    if save_to:
        trainer.save_checkpoint(save_to)
    if isinstance(strategy, dict):
        offload, card = strategy.get("offload", "none"), own_device()
        moments = [own["exp_avg"] for own in trainer.optimizers[0].state.values()]
        weights = [*module.parameters(), *ema.state_dict()["weights"].values()]
        assert places(moments) == {(card, offload != "none")}
        assert places([*weights, *gradients]) == {(card, offload == "all")}
    return full_state_dict(module), trainer.callback_metrics["loss"].cpu()


def resumes_anywhere(folder):
    expected = fit(DDPStrategy(), 2)
    fit(DDPStrategy(), 1, save_to=folder / "ddp")
    for offload in ("none", "optimizer", "all"):
        fit({"offload": offload}, 1, save_to=folder / offload)
    if torch.distributed.get_rank() == 0:
        export(folder / "all", folder / "exported.ckpt", weights_only=False)
    torch.distributed.barrier()
    pairs = "none>all none>optimizer optimizer>all all>none ddp>all ddp>optimizer exported.ckpt>ddp"
    for saved, offload in (pair.split(">") for pair in pairs.split()):
        with noting(f"from {saved} to {offload}"):
            found = fit(
                DDPStrategy() if offload == "ddp" else {"offload": offload}, 2, folder / saved
            )
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_run_with_an_average_resumes_with_and_without_offload(ranks, tmp_path):
    ranks(2, resumes_anywhere, tmp_path)


def moves_and_copies():
    module, card = train(Plain, vectors, {"offload": "all", **RECOMPUTED}), own_device()
    trained, batch = full_state_dict(module), torch.ones(2, 6, device=card)
    weight = module.net.head.weight
    with torch.no_grad():
        made = [weight.double(), torch.zeros_like(weight, device=weight.device), weight.grad * 2]
    assert places(made) == {(card, True)} and weight.grad.norm().device == card
    assert all(shard.tensor.is_cpu for shard in weight.local_shards())
    assert card.type == "cpu" or weight.shard.local.is_pinned() or not len(weight.shard.local)

    twin = copy.deepcopy(module.net)
    assert places(list(module.cpu().parameters())) == {(torch.device("cpu"), True)}
    assert whole_value(weight).is_cpu
    assert places([*module.to(card).parameters(), *twin.parameters()]) == {(card, True)}
    plain = Stack().to(card)
    plain.load_state_dict({name.removeprefix("net."): value for name, value in trained.items()})
    for net in (module.net, twin):
        torch.testing.assert_close(net(batch), plain(batch))
        with torch.no_grad():  # while the forward's last copies may be under way
            net.head.weight.zero_()
        torch.testing.assert_close(net(batch), plain.head.bias.expand(2, 3))


def test_weights_say_they_are_on_the_card_and_never_move_there(ranks):
    ranks(2, moves_and_copies)


def norms_of_a_long_weight():
    holder = torch.nn.Linear(2**11, 2**11 + 1)
    expected = {name: p.detach().double().flatten() for name, p in holder.named_parameters()}
    shard(holder, {"offload": "all"}, world_of())
    for name, weight in holder.named_parameters():
        for order in (0, 1, 2, torch.inf, -torch.inf):
            found = torch.linalg.vector_norm(weight.detach(), order).cpu().double()
            torch.testing.assert_close(found, expected[name].norm(order), rtol=2e-6, atol=0)


@pytest.mark.ranks("stand-in", "gpu")
def test_the_hosts_norms_are_as_accurate_as_a_cards(ranks):
    ranks(1, norms_of_a_long_weight)


def test_a_fabric_loop_over_two_models_equals_ddp(ranks):
    ranks(2, fabric_loops.assert_equals_ddp, fabric_loops.one_optimizer_for_two, *both(RECOMPUTED))


class Attending(Stack):
    """Its blocks get one tensor twice, another that they share, and that one transposed."""

    class block(Block):
        def forward(self, x, again, *, memory):
            assert x is again and memory[0].stride() == (1, 6)
            return super().forward(x) * memory[0].T + memory[1]

    def __init__(self):
        super().__init__(self.block)

    def forward(self, x):
        x = self.first(x)
        memory = [x.tanh().T, x[:1].expand(4, 6)]
        for block in self.blocks:
            x = block(x, x, memory=memory)
        return self.head(x)


def twice(net, x):
    loss = squared(net, x)
    (slope,) = torch.autograd.grad(loss, net.first.bias, create_graph=True)
    return loss + slope.square().sum()


class WritesItsInput(Plain):
    class block(Block):
        def forward(self, x):
            return super().forward(x.mul_(2))


def recomputes_from_the_host():
    sharding = {"offload": "all", **RECOMPUTED}
    equals_ddp(lambda: Task(Attending(), twice), vectors, [sharding])
    # The stand-in objects sooner, to the race with a copy whose values will be refused.
    with pytest.raises((ShardingError, RuntimeError), match=r"writes its input|copy was written"):
        train(WritesItsInput, vectors, sharding)


def test_a_recompute_gets_its_inputs_as_they_were_or_is_refused(ranks):
    ranks(1, recomputes_from_the_host)
