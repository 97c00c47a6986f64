"""`pytest -m gpu`: the CUDA path against DDP, on however many cards there are.

Each check also runs on CPU, so that the checks themselves stay right where there is no card.
"""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from shardtrain import ShardedStrategy, full_state_dict
from shardtrain.plan.config import load_config
from tests.experts.support import family
from tests.gpu.cards import CARDS, on_gpu
from tests.habits import HABITS
from tests.models import CASES, Stack, labelled_loss, squared, tokens, vectors
from tests.strategy.test_layouts import mixed, preset, recommender, stack
from tests.strategy.test_recompute import Boxed, noisy
from tests.training import Task, batches, data_rank_on, noting, quiet_trainer

# The kind of ranks, and each one's device.
SETUPS = [
    pytest.param("gloo", ["cpu", "cpu"], id="cpu"),
    pytest.param("gpu", ["cuda:0"], id="nccl, one rank", marks=on_gpu),
    pytest.param("gloo", ["cuda:0", "cuda:0"], id="gloo, sharing a card", marks=on_gpu),
]
if CARDS > 1:
    every_card = [f"cuda:{card}" for card in range(CARDS)]
    SETUPS.append(pytest.param("gpu", every_card, id="nccl, every card", marks=on_gpu))
pytestmark = pytest.mark.ranks("gloo")  # they choose their own


def jobs(size, device):
    """Module, batch, sharding and Trainer arguments."""
    llama, mesh = CASES["llama"].module, {"shard": size}
    yield llama, tokens, {}, {"gradient_clip_val": 0.5}
    yield llama, tokens, {"activation_checkpointing": True}, {"precision": "bf16-mixed"}
    yield CASES["transformer"].module, tokens, {"activation_checkpointing": True}, {}
    yield CASES["conv"].module, CASES["conv"].batch, {}, {}
    if device.type == "cuda":
        yield CASES["conv"].module, CASES["conv"].batch, {}, {"sync_batchnorm": True}
    yield CASES["lstm"].module, tokens, {}, {}
    for name in ("OwnAutogradFunction", "EachRankUsesOtherWeights", "GradientPenaltyOnWeights"):
        yield HABITS[name][0], vectors, {}, {}
    yield noisy(Boxed), vectors, {"activation_checkpointing": True}, {}
    if device.type == "cuda":  # tests/offload has these on CPU ranks
        for offload in ("optimizer", "all"):
            sharding = {"offload": offload, "activation_checkpointing": True}
            yield llama, tokens, sharding, {"gradient_clip_val": 0.5}
    if size > 1:
        yield stack, vectors, mixed(mesh), {}
        yield *recommender(mesh), {}
    if size % 2 == 0:
        yield llama, tokens, preset("llama", tensor=2), {}
        shrinking = {
            "chunked_loss": True,
            "activation_checkpointing": True,
            "selective_checkpointing": True,
        }
        yield llama, tokens, shrinking | {"mesh": {"context": 2}}, {}
        yield llama, tokens, shrinking | preset("llama", tensor=2) | {"sequence_parallel": True}, {}
        yield lambda: Task(family("mixtral"), labelled_loss), tokens, {"mesh": {"expert": 2}}, {}
        for schedule in ("1f1b", "interleaved"):
            stages = {"mesh": {"pipeline": 2}, "pipeline": {"schedule": schedule}}
            deep = lambda: Task(Stack(depth=4), squared)  # noqa: E731
            yield deep, vectors, stages, {"accumulate_grad_batches": 2}


def everything_equals_ddp(devices):
    devices = [torch.device(device) for device in devices]
    torch.backends.cudnn.allow_tf32 = False
    if devices[0].type == "cuda":
        torch.cuda.set_device(devices[dist.get_rank()])

    def trainer(strategy, **arguments):
        strategy.parallel_devices = devices
        return quiet_trainer(strategy, accelerator=devices[0].type, **arguments)

    for number, (make, batch, sharding, arguments) in enumerate(jobs(len(devices), devices[0])):
        mesh = load_config(sharding).resolve_mesh(len(devices))
        data, modules = batches(batch, 3, data_rank_on(mesh)), []
        for strategy in (DDPStrategy(find_unused_parameters=True), ShardedStrategy(sharding)):
            torch.manual_seed(0)
            modules.append(make())
            trainer(strategy, **arguments).fit(modules[-1], data)
        modules[1].trainer.save_checkpoint(f"{number}.ckpt")
        resumed = make()
        trainer(ShardedStrategy(), **arguments).fit(resumed, data, ckpt_path=f"{number}.ckpt")
        state, reloaded = full_state_dict(modules[1]), full_state_dict(resumed)
        with noting(f"job {number}"):
            torch.testing.assert_close(reloaded, state, rtol=0, atol=0)
            if dist.get_rank() == 0:
                # Kernels that add in any order can flip a bf16 rounding.
                atol = 1e-3 if "precision" in arguments and devices[0].type == "cuda" else 1e-5
                torch.testing.assert_close(state, modules[0].cpu().state_dict(), rtol=0, atol=atol)


@pytest.mark.parametrize(("kind", "devices"), SETUPS)
def test_training_and_checkpoints_equal_ddp(ranks, kind, devices):
    ranks.alone(len(devices), everything_equals_ddp, devices, kind=kind, timeout=280)
