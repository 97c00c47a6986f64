import pytest
import torch
import torch.distributed as dist

from tests import models
from tests.models import CASES
from tests.simulation import assert_simulation_equals_unsharded
from tests.training import Task


@pytest.mark.parametrize("name", ["gpt", "lstm", "conv", "transformer"])
def test_eight_simulated_ranks_train_like_the_unsharded_model(name):
    case = CASES[name]
    assert_simulation_equals_unsharded(case.module, case.batch, None, 8)
    assert not dist.is_initialized()


def test_recomputed_dropout_is_each_simulated_ranks_own():
    case = CASES["transformer"]
    assert_simulation_equals_unsharded(
        case.module, case.batch, {"activation_checkpointing": True}, 2
    )


@pytest.mark.parametrize("fused", [False, True])
def test_adamw_steps_simulated_shards(fused):
    def module():
        return Task(models.Stack(), models.squared, lambda p: torch.optim.AdamW(p, fused=fused))

    assert_simulation_equals_unsharded(module, models.vectors, None, 3)


@pytest.mark.parametrize(("replicate", "size"), [(2, 8), (4, 64)])
def test_three_axes_train_like_the_unsharded_model(replicate, size):
    sharding = {
        "mesh": {"replicate": replicate, "tensor": 2},
        "rules": {
            "in": {"match": ["*.attn.q", "*.attn.k", "*.attn.v", "*.up"], "parallel": "colwise"},
            "out": {"match": ["*.attn.out", "*.down"], "parallel": "rowwise"},
            "words": {"match": "*.embed", "parallel": "vocab"},
            "norms": {"match": "*norm", "spec": "replicate"},
            "mlp": {"match": "*.mlp", "spec": "chunk", "dim": -1},
        },
    }
    assert_simulation_equals_unsharded(CASES["gpt"].module, models.tokens, sharding, size)
