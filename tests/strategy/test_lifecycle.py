"""fit, validate, test and predict in any order, and what Lightning does around them."""

import copy
import warnings
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch.utils.data import DataLoader

from shardtrain import ShardedEMA, ShardedStrategy, ShardingError, full_state_dict, gathered
from shardtrain.tensor.sharded import Sharded
from tests import models
from tests.models import CASES, Stack, classifier_loss, conv_net, images, squared, vectors
from tests.simulation import shard
from tests.training import (
    Task,
    batches,
    ddp_state,
    own_device,
    quiet_trainer,
    train,
    world_of,
)


class Evaluated(Task):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(self.net, batch), sync_dist=True, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.loss(self.net, batch)


def go_through(strategy, another):
    torch.manual_seed(dist.get_rank())
    module, data = Evaluated(conv_net(), classifier_loss), batches(images)
    trainer, options = quiet_trainer(strategy, num_sanity_val_steps=1), {"verbose": False}
    results = [trainer.validate(module, data, **options), trainer.predict(module, data)]
    trainer.fit(module, data, data)
    results += [dict(trainer.callback_metrics), trainer.test(module, data, **options)]
    quiet_trainer(another, max_epochs=2).fit(module, data, data)
    return [*results, trainer.predict(module, data), full_state_dict(module)]


def any_order_equals_ddp():
    other_layout = {"units": "net.2", "rules": {"all": {"match": "*", "spec": "chunk"}}}
    torch.testing.assert_close(
        go_through("sharded", other_layout), go_through("ddp", "ddp"), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("size", [1, 2])
def test_any_order_of_stages_and_trainers_equals_ddp(ranks, size):
    ranks(size, any_order_equals_ddp)


def samples_seen():
    class Recorder(Task):
        def training_step(self, batch, batch_idx):
            seen.extend(batch[:, 0].tolist())
            return squared(self.net, batch / 100)

    seen, data = [], DataLoader(torch.arange(12.0).expand(6, 12).T, batch_size=2, shuffle=True)
    quiet_trainer(None, use_distributed_sampler=True).fit(Recorder(Stack(), None), data)
    return seen


def test_lightning_deals_each_sample_to_one_rank(ranks):
    assert sorted(sample for own in ranks(3, samples_seen) for sample in own) == list(range(12))


def summary_is_the_unsharded_one():
    module = Task(Stack(), squared)
    module.forward, module.example_input_array = module.net.forward, vectors()
    expected = str(ModelSummary(module, max_depth=3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quiet_trainer(None, enable_model_summary=True).fit(module, batches(vectors))
    assert [
        str(w.message) for w in caught if "shardtrain" in w.filename or "Sharded" in str(w.message)
    ] == []
    assert str(ModelSummary(module, max_depth=3)) == expected


def test_model_summary_shows_the_whole_model(ranks):
    ranks(2, summary_is_the_unsharded_one)


def state_dicts_round_trip():
    torch.manual_seed(0)
    module, other = CASES["gpt"].module(), CASES["gpt"].module()
    expected = copy.deepcopy(module.state_dict())
    shard(module, None, world_of())
    state = module.state_dict()
    assert list(state) == list(expected) and all(type(value) is Sharded for value in state.values())
    kept = copy.deepcopy(state)
    module.load_state_dict(other.state_dict())
    torch.testing.assert_close(full_state_dict(module), other.state_dict(), rtol=0, atol=0)
    module.load_state_dict(kept)
    other.load_state_dict(kept)
    torch.testing.assert_close(other.state_dict(), expected, rtol=0, atol=0)
    full = full_state_dict(module.double().float().cpu(), rank0_only=True)
    torch.testing.assert_close(full, expected if dist.get_rank() == 0 else {}, rtol=0, atol=0)
    assert module.net.head.weight is module.net.embed.weight
    ids = models.tokens()
    torch.testing.assert_close(module.net.double()(ids), other.net.double()(ids))


def test_state_dicts_load_either_way_and_ties_stay_one_tensor(ranks):
    ranks(3, state_dicts_round_trip)


def a_skipped_step_trains_nothing():
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx in (1, 5) else loss

    class Zero(Task):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (batch_idx not in (1, 5))

    arguments = {"steps": 6, "accumulate_grad_batches": 2}
    expected = ddp_state(lambda: Zero(Stack(), squared), vectors, **arguments)
    for sharding in (None, {"defer_reduce": True}):
        module = train(lambda: Skipping(Stack(), squared), vectors, sharding, **arguments)
        torch.testing.assert_close(full_state_dict(module), expected, rtol=0, atol=1e-5)


def test_a_step_may_return_none_on_all_ranks(ranks):
    ranks(2, a_skipped_step_trains_nothing)


def a_step_before_the_backward_is_an_error():
    class Late(Task):
        def training_step(self, batch, batch_idx):
            first, second = (squared(self.net, batch) for _ in range(2))
            self.manual_backward(first)
            self.optimizers().step()
            self.manual_backward(second)

    module = Late(Stack(), None)
    module.automatic_optimization = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(lambda: module, vectors, None)


def test_weights_stepped_between_forward_and_backward_raise_as_in_torch(ranks):
    ranks(2, a_step_before_the_backward_is_an_error)


def unequal_evaluation_works():
    class Counting(Task):
        def validation_step(self, batch, batch_idx):
            self.losses.append(squared(self.net, batch).cpu())

    module, data = Counting(Stack(), squared), batches(vectors, 2 * dist.get_rank())
    module.losses = []
    quiet_trainer({"gather_for_eval": True}, max_epochs=2).fit(module, batches(vectors), data)
    reference = Counting(Stack(), None)
    reference.load_state_dict(full_state_dict(module))
    assert len(module.losses) == 2 * len(data)
    torch.testing.assert_close(
        module.losses[len(data) :], [squared(reference.net, x) for x in data]
    )


def test_ranks_may_validate_unequal_numbers_of_batches_even_none(ranks):
    ranks(3, unequal_evaluation_works, timeout=60)


def predictions_cover_each_sample():
    torch.manual_seed(0)
    module, samples = Evaluated(Stack(), lambda net, x: net(x)), torch.randn(5, 6)
    expected = module.net(samples)[dist.get_rank() :: 2]
    trainer = quiet_trainer(None, use_distributed_sampler=True)
    torch.testing.assert_close(torch.cat(trainer.predict(module, DataLoader(samples, 2))), expected)


def test_predicting_needs_no_equal_numbers_of_batches(ranks):
    ranks(2, predictions_cover_each_sample, timeout=60)


def evaluation_in_inference_mode():
    """Lightning evaluates in this mode on NCCL, but not on Gloo."""
    torch.manual_seed(0)
    net, x = Stack().to(own_device()), vectors().to(own_device())
    expected = net(x), net.head.weight.abs().flatten().median()
    shard(net, {"rules": {"head": {"match": "head", "spec": "replicate"}}}, world_of())
    with torch.inference_mode():
        torch.testing.assert_close((net(x), net.head.weight.abs().flatten().median()), expected)
    net(x).sum().backward()


def test_inference_mode_reads_and_training_follows(ranks):
    ranks(2, evaluation_in_inference_mode)


class KeepsItsArguments(Task):
    def __init__(self, net, width=6):
        super().__init__(net, squared)
        self.save_hyperparameters()


def a_network_among_the_hyperparameters():
    module = train(lambda: KeepsItsArguments(Stack()), vectors, None)
    with pytest.warns(match="ignore=") if dist.get_rank() == 0 else nullcontext():
        module.trainer.save_checkpoint("arguments.ckpt")
    resumed = train(lambda: KeepsItsArguments(Stack()), vectors, None)
    resumed.trainer.fit(resumed, batches(vectors), ckpt_path="arguments.ckpt")
    torch.testing.assert_close(full_state_dict(resumed), full_state_dict(module), rtol=0, atol=0)


def test_a_network_among_the_hyperparameters_does_not_stop_a_checkpoint(ranks):
    ranks(2, a_network_among_the_hyperparameters)


def generation_ends_at_different_lengths():
    torch.manual_seed(0)
    net, prompt = models.llama().eval(), torch.tensor([[3, 4 + dist.get_rank()]])
    net, prompt = net.to(own_device()), prompt.to(own_device())
    length = 2 + 3 * dist.get_rank()
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False}
    expected = net.generate(prompt, **options)
    shard(Task(net, None), None, world_of())
    with torch.inference_mode(), gathered(net):
        assert torch.equal(net.generate(prompt, **options), expected)
    net(prompt).logits.sum().backward()


def test_generation_may_end_at_different_lengths_inside_gathered(ranks):
    ranks(3, generation_ends_at_different_lengths, timeout=60)


class PlainAverage(pl.Callback):
    def on_train_start(self, trainer, module):
        self.average = copy.deepcopy(module.net)

    @torch.no_grad()
    def on_before_zero_grad(self, trainer, module, optimizer):
        if trainer.global_step:
            self.on_train_end(trainer, module)

    @torch.no_grad()
    def on_train_end(self, trainer, module):
        for average, weight in zip(self.average.parameters(), module.net.parameters(), strict=True):
            average.copy_(0.6 * average + 0.4 * weight)


def the_average_is_sharded_and_validated():
    def make():
        return Evaluated(Stack(), squared)

    plain, ema, data = PlainAverage(), ShardedEMA(0.6), batches(vectors, 1, data_rank=7)
    arguments = {"steps": 6, "accumulate_grad_batches": 2}
    trained = ddp_state(make, vectors, callbacks=[plain], **arguments)
    module = train(make, vectors, None, callbacks=[ema], **arguments)
    (result,) = module.trainer.validate(module, data, verbose=False)
    assert result["loss"] == pytest.approx(
        squared(plain.average.cpu(), next(iter(data))).item(), abs=1e-6
    )
    torch.testing.assert_close(full_state_dict(module), trained, rtol=0, atol=1e-5)
    return sum(
        s.tensor.numel() for t in ema.state_dict()["weights"].values() for s in t.local_shards()
    )


def test_the_moving_average_is_spread_over_ranks_and_used_for_validation(ranks):
    held, total = (
        ranks(2, the_average_is_sharded_and_validated),
        sum(p.numel() for p in Stack().parameters()),
    )
    assert sum(held) == total and max(held) < 0.6 * total


def a_checkpoint_during_validation_has_the_trained_weights():
    class Saving(Evaluated):
        def on_validation_epoch_end(self):
            self.trainer.save_checkpoint("during.ckpt")

    module, resumed = Saving(Stack(), squared), Evaluated(Stack(), squared)
    trainer = quiet_trainer({"gather_for_eval": True}, callbacks=[ShardedEMA(0.9)])
    trainer.fit(module, batches(vectors), batches(vectors))
    quiet_trainer(None).validate(resumed, batches(vectors), ckpt_path="during.ckpt", verbose=False)
    torch.testing.assert_close(full_state_dict(resumed), full_state_dict(module), rtol=0, atol=0)


def test_a_checkpoint_during_validation_has_the_trained_weights(ranks):
    ranks(2, a_checkpoint_during_validation_has_the_trained_weights)


def ties_through_memory_are_refused():
    net = Stack().to(own_device())
    net.blocks[0].down.weight = torch.nn.Parameter(net.blocks[0].up.weight.T)
    with pytest.raises(ShardingError, match=r"down\.weight and .*up\.weight are two parameters"):
        shard(net, None, world_of())


def test_two_parameters_in_one_memory_are_refused(ranks):
    ranks(2, ties_through_memory_are_refused)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ShardedStrategy(timeout="soon"), "strategy.timeout"),
        (lambda: ShardedEMA(decay=2), "decay"),
        (
            lambda: pl.Trainer(
                strategy=ShardedStrategy({"mesh": {"shard": 2}}), accelerator="cpu", devices=3
            ),
            "sharding.mesh",
        ),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(make, message):
    with pytest.raises(ShardingError, match=message):
        make()
