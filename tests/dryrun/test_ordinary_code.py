"""Ordinary training code gets through the simulator, and its limits are called limits."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn

import shardtrain
from shardtrain.dryrun.numerics import free_memory
from tests import models
from tests.dryrun.support import (
    SPLIT_MLP,
    Stepping,
    assert_passes,
    block_with,
    doubts,
    facts,
    loader,
    numerics,
    stack,
)
from tests.models import CASES
from tests.training import Task


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


@pytest.mark.parametrize("name", ["conv", "lstm", "transformer"])
def test_batch_norm_recurrence_and_dropout_raise_no_alarm(name):
    case = CASES[name]
    report = numerics(case.module, world_size=3, train_dataloaders=loader(case.batch))
    assert_passes(report)
    assert facts(report)["optimizer_steps"] == 2 and facts(report)["checkpoint_round_trip"]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed", "64-true"])
def test_rounding_raises_no_alarm(precision):
    report = numerics(
        lambda: stack(optimizer=adamw), SPLIT_MLP, 4, precision=precision, gradient_clip_val=0.1
    )
    assert_passes(report)


def test_dropout_within_a_recomputed_split_raises_no_alarm():
    sharding = {**SPLIT_MLP, "activation_checkpointing": True}
    report = numerics(lambda: stack(block_with(lambda: nn.Dropout(0.3))), sharding, 4)
    assert_passes(report)
    assert "net.blocks.0.middle" in facts(report)["notes"][0]


def test_tensor_ranks_with_slices_of_unequal_size_get_through():
    class Validating(Task):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(self.net, batch))

    def make():
        net = nn.Sequential(nn.Embedding(models.VOCABULARY, 6), nn.Linear(6, models.VOCABULARY))
        net[1].weight = net[0].weight
        return Validating(net, models.next_token_loss, adamw)

    sharding = {"mesh": {"tensor": 2}, "rules": {"words": {"match": "net.0", "parallel": "vocab"}}}
    data = loader(models.tokens)
    assert_passes(numerics(make, sharding, 4, train_dataloaders=data, val_dataloaders=data))


@pytest.mark.parametrize(
    "sharding",
    [
        {"defer_reduce": True, "reshard_after_forward": False, "gather_for_eval": True},
        {"reduce_dtype": "bfloat16", "compile": True},
        {"rules": {"all": {"match": "*", "spec": "chunk", "shares": [3, 1]}}},
    ],
)
def test_options_get_through_with_accumulation(sharding):
    report = numerics(sharding=sharding, accumulate_grad_batches=2)
    assert_passes(report)
    assert (facts(report)["batches"], facts(report)["optimizer_steps"]) == (4, 2)


class Classifier(Task):
    def __init__(self):
        super().__init__(models.Stack(depth=2), None, adamw)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.total, self.history = torch.tensor(0.0), []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.total += loss.detach()
        self.history.append(f"{loss:.3f} {loss.item()} {logits.detach().numpy().sum()}")
        self.log_dict({"loss": loss, "total": self.total}, sync_dist=True, on_epoch=True)
        self.log("accuracy", self.accuracy(logits, batch[1]), prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.auroc.update(self.net(batch[0]), batch[1])
        self.log("auroc", self.auroc)


def test_logging_and_metrics_get_through():
    data = loader(lambda: (models.vectors(), torch.randint(3, (4,))))
    callbacks = [pl.callbacks.LearningRateMonitor(), shardtrain.ShardedEMA(0.5)]
    report = numerics(
        Classifier, SPLIT_MLP, 4, train_dataloaders=data, val_dataloaders=data, callbacks=callbacks
    )
    assert report.ok, report.problems
    assert "logged value" in facts(report)["largest_errors"]
    assert not any("rank 0's batches" in note for note in facts(report)["notes"]), doubts(report)


def test_the_users_collectives_compute_what_real_ones_do():
    seen = {}

    def step(module, batch):
        own = batch[0].clone()
        world = module.trainer.strategy.world
        results = {"own": own}
        for op in ("SUM", "MAX", "MIN"):
            dist.all_reduce(results.setdefault(op, own.clone()), getattr(dist.ReduceOp, op))
        dist.broadcast(results.setdefault("broadcast", own.clone()), 1)
        dist.reduce(results.setdefault("reduce", own.clone()), 0)
        parts = [torch.tensor([0.0] * 6) for _ in range(2)]
        dist.all_gather(parts, own)
        results["gather"] = torch.stack(parts)
        dist.reduce_scatter(results.setdefault("scatter", torch.empty(3)), list(own.chunk(2)))
        dist.all_to_all_single(results.setdefault("exchange", torch.empty(6)), own)
        seen.update({name: world.split(value) for name, value in results.items()})
        others = module.all_gather(module.net(batch), sync_grads=True)
        return (others.mean(0) * module.net(batch)).mean() * results["MAX"].sum()

    assert_passes(numerics(lambda: Stepping(step), steps=1))
    a, b = seen.pop("own")
    assert not a.equal(b)
    expected = {
        "SUM": [a + b] * 2,
        "MAX": [a.maximum(b)] * 2,
        "MIN": [a.minimum(b)] * 2,
        "broadcast": [b] * 2,
        "reduce": [a + b] * 2,
        "gather": [torch.stack([a, b])] * 2,
        "scatter": list((a + b).chunk(2)),
        "exchange": [torch.cat([a[:3], b[:3]]), torch.cat([a[3:], b[3:]])],
    }
    torch.testing.assert_close(seen, expected)


def writes(module, batch):
    head = module.net.head
    head.weight.data.clamp_(-0.2, 0.2)
    head.bias.data = torch.full((3,), 0.1)
    with torch.no_grad():
        module.net.first.weight[0].mul_(0.5)
    return models.squared(module.net, batch)


def own_generators(module, batch):
    noise = torch.randn(4, 6, generator=torch.Generator().manual_seed(1))
    with torch.random.fork_rng():
        torch.manual_seed(3)
        noise = noise + torch.rand(6)
    return models.squared(module.net, batch + noise * np.random.rand() + torch.randn_like(batch))


def skipping(module, batch):
    return None if module.global_step == 0 else models.squared(module.net, batch)


@pytest.mark.parametrize("step", [writes, own_generators, skipping])
def test_steps_get_through_with_a_tensor_axis(step):
    assert_passes(numerics(lambda: Stepping(step), SPLIT_MLP, 4))


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = models.Block(), models.Stack(depth=2)

    def training_step(self, batch, batch_idx):
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            with self.toggled_optimizer(optimizer):
                fake = self.generator(torch.randn_like(batch))
                optimizer.zero_grad()
                self.manual_backward(sign * self.critic(fake).mean() + self.critic(batch).std())
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
                optimizer.step()

    def configure_optimizers(self):
        return adamw(self.generator.parameters()), torch.optim.Adafactor(self.critic.parameters())


def test_manual_optimization_gets_through():
    report = numerics(GAN)
    assert_passes(report)
    assert facts(report)["optimizer_steps"] == 4


def test_a_model_that_is_built_by_hooks_gets_through():
    class Late(Task):
        def setup(self, stage):
            self.net = nn.Sequential(nn.Linear(6, 6))

        def configure_model(self):
            if len(self.net) == 1:
                self.net.append(models.Block())

    check = {"stages": ["capacity", "numerics"]}
    report = numerics(lambda: Late(None, models.squared), check=check)
    assert_passes(report)
    assert facts(report, "plan")["parameters"] == 42 + 12 + 70 + 66


def padded(longest):
    lengths = torch.randint(2, longest + 1, (2, 1))
    lengths[0] = longest
    mask = torch.arange(longest) < lengths
    ids = torch.randint(1, models.VOCABULARY, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def test_dynamically_padded_batches_get_a_verdict_and_the_report_says_how(simulator_only):
    data = loader(lambda: padded(int(torch.randint(4, 9, ()))))
    report = numerics(
        lambda: Task(models.llama(), lambda net, batch: net(**batch).loss), train_dataloaders=data
    )
    assert report.ok, report.problems
    assert "cut to the smallest" in facts(report)["notes"][0]
    assert "different shapes" in doubts(report)[0]


def test_shapes_that_depend_on_the_data_get_a_verdict_from_one_shared_batch():
    report = numerics(
        lambda: Stepping(lambda m, batch: m.net(batch)[:, :1][batch[:, :1] > -0.5].sum())
    )
    assert report.ok, report.problems
    assert "rank 0's batches" in facts(report)["notes"][0]
    assert "processes stage" in doubts(report)[0]


def test_a_logged_time_is_no_fault():
    def step(module, batch):
        module.log("time", 1 + next(clock))
        return models.squared(module.net, batch)

    clock = map(float, range(1000))
    report = numerics(lambda: Stepping(step))
    assert report.ok and "The logged time" in doubts(report)[0]


def unrepeatable(module, batch):
    return models.squared(
        module.net, batch + torch.tensor(np.random.default_rng().random(6)).float()
    )


def unsimulated(module, batch):
    dist.all_gather_coalesced([[batch.clone()] for _ in range(module.trainer.world_size)], [batch])
    return models.squared(module.net, batch)


def unsimulated_and_not_for_one_rank(module, batch):
    dist.broadcast(batch, 1)
    return unsimulated(module, batch)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (unrepeatable, "Two unsharded runs"),
        (unsimulated, "The simulator cannot run this job"),
        (unsimulated_and_not_for_one_rank, "The simulator cannot run this job"),
        (lambda module, batch: None, "No weight changed"),
    ],
)
def test_what_cannot_be_compared_is_neither_a_pass_nor_a_fault(step, reason):
    report = numerics(lambda: Stepping(step))
    assert (report.ok, report.exit_status, report.problems) == (False, 3, [])
    assert reason in doubts(report)[0]


def test_a_job_too_large_for_the_machine_says_so_instead_of_running():
    report = numerics(lambda: Task(nn.Linear(2**20, 2**20), models.squared))
    assert report.exit_status == 3 and "check.shrink" in doubts(report)[0]


def test_activations_too_large_for_the_machine_stop_the_stage(monkeypatch):
    monkeypatch.setattr(free_memory, "free_bytes", lambda: 2**27)
    report = numerics(lambda: Stepping(lambda m, batch: m.net(batch).repeat(2**21, 1).sum()))
    assert report.exit_status == 3 and "too large" in doubts(report)[0]
    assert not dist.is_initialized()


def test_many_ranks_are_shortened_along_the_data_axes():
    sharding = {**SPLIT_MLP, "mesh": {"replicate": 4, "tensor": 2}}
    report = numerics(sharding=sharding, world_size=512, steps=1, check={"max_ranks": 8})
    assert_passes(report)
    assert facts(report)["mesh"] == {"replicate": 2, "shard": 2, "tensor": 2}
    assert "8 of the 512 ranks" in facts(report)["notes"][0]
