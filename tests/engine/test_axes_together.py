"""All six axes, in pairs on real ranks and in any mixture on simulated ones."""

import os
import random
from functools import partial
from itertools import combinations
from math import prod

import pytest
import torch
from torch.utils.data import DataLoader

from shardtrain import full_state_dict
from shardtrain.plan.mesh import AXES
from tests import models
from tests.checkpoint.support import single_trainer
from tests.dryrun.support import doubts, facts, loader, numerics
from tests.experts.support import RULE, DenseLayer, family, listed, net
from tests.training import Task, noting, quiet_trainer

PAIRS = [dict.fromkeys(pair, 2) for pair in combinations(AXES, 2)]
PAIRS += [{"expert": 2, axis: 4 if axis == "shard" else 2} for axis in AXES]


class SameGlobalBatch(Task):
    """One step an epoch, over the same four samples however many ranks share them."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(family("mixtral", output_router_logits=False), models.labelled_loss)

    def train_dataloader(self):
        where = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None)
        rank, ranks = (where["rank"], where["num_replicas"]) if where else (0, 1)
        ids = torch.randint(
            3, models.VOCABULARY, (4, 7), generator=torch.Generator().manual_seed(1)
        )
        return DataLoader([ids[rank::ranks]], batch_size=None)


def one_step_on_each(meshes, folder):
    for steps, mesh in enumerate(meshes, 1):
        trainer = quiet_trainer({"mesh": mesh}, max_epochs=steps, gradient_clip_val=1.0)
        with noting(f"on {mesh}"):
            trainer.fit(
                module := SameGlobalBatch(),
                ckpt_path=folder / f"{steps - 1}" if steps > 1 else None,
            )
        trainer.save_checkpoint(folder / f"{steps}")
    return full_state_dict(module, rank0_only=True)


@pytest.mark.ranks("gloo", "gpu")
def test_a_run_passes_by_checkpoints_through_every_pair_of_axes(ranks, tmp_path):
    meshes = random.Random(0).sample(PAIRS, len(PAIRS))
    single_trainer(max_epochs=len(meshes), gradient_clip_val=1.0).fit(expected := SameGlobalBatch())
    found = ranks(4, one_step_on_each, meshes, tmp_path)[0]
    torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=1e-5)


def random_mesh(rng):
    while True:
        mesh = {axis: rng.choice([1, 2, 2, 3] if axis == "shard" else [1, 2, 2]) for axis in AXES}
        holders = mesh["shard"] * mesh["context"]
        if 4 <= prod(mesh.values()) <= 32:
            return mesh | {"expert": rng.choice([n for n in (1, 2, 2, 3, 4) if holders % n == 0])}


def random_job(seed):
    rng = random.Random(seed)
    mesh, flags = random_mesh(rng), ("reshard_after_forward", "defer_reduce")
    flags += ("activation_checkpointing", "selective_checkpointing", "sequence_parallel")
    sharding = {"mesh": mesh, "offload": rng.choice(["none", "optimizer", "all"])}
    sharding |= {flag: rng.random() < 0.5 for flag in flags}
    sharding["pipeline"] = {"schedule": rng.choice(["1f1b", "gpipe"])}
    length, count = rng.randint(4, 7), rng.randint(4, 9)
    if rng.random() < 0.25:
        cut = {"match": "*.shared", "parallel": "colwise", "gather_output": True}
        sharding["rules"] = RULE["rules"] | {"cut": cut}
        make, loss = partial(net, DenseLayer, listed, (0.0,) * count), models.squared
        batch = partial(torch.randn, 2, length, 8)
    else:
        sharding["chunked_loss"] = rng.random() < 0.5
        if rng.random() < 0.3:
            sharding["rules"] = {"some": {"match": "*.down_proj", "spec": "replicate"}}
        name, key = rng.choice([("mixtral", "num_local_experts"), ("qwen3_moe", "num_experts")])
        make = partial(family, name, **{key: count}, tie_word_embeddings=rng.random() < 0.5)
        loss, batch = (
            models.labelled_loss,
            partial(torch.randint, 3, models.VOCABULARY, (2, length)),
        )
    trainer = {"accumulate_grad_batches": rng.randint(1, 2), "gradient_clip_val": 0.5}
    return (lambda: Task(make(), loss)), batch, sharding, trainer


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDTRAIN_TEST_SEEDS", "4"))))
def test_random_meshes_on_simulated_ranks(seed):
    make, batch, sharding, trainer = random_job(seed)
    ranks = prod(sharding["mesh"][axis] for axis in AXES)
    data = loader(batch, count=4 * ranks)
    with noting(str(sharding)):
        report = numerics(
            make, sharding, ranks, train_dataloaders=data, check={"max_ranks": 32}, **trainer
        )
        assert report.ok, report.problems or report.unchecked
        assert all("gave them none" in doubt for doubt in doubts(report))  # idle experts
        assert prod(facts(report)["mesh"].get(axis, 1) for axis in AXES) == ranks
        assert [stage.name for stage in report.stages] == ["plan", "numerics"]
