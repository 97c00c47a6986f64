"""Logs, evaluation and checkpoints of a pipeline are those of DDP, on every rank."""

from contextlib import nullcontext
from functools import partial

import lightning.pytorch as pl
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from shardtrain import ShardedEMA, ShardingError, deferred_init, export, full_state_dict
from tests import models
from tests.models import labelled_loss, tokens, vectors
from tests.pipeline.support import INTERLEAVED, TWO, WINDOWS, Stepping, squared
from tests.pipeline.test_models import GPT2, LLAMA
from tests.ranks import expect_a_stuck_collective
from tests.training import (
    Task,
    assert_equals_ddp,
    batches,
    ddp_state,
    own_device,
    quiet_trainer,
    train,
)


class Logging(Stepping):
    def __init__(self):
        accuracy = partial(MulticlassAccuracy, 3, average="micro")
        super().__init__(None, accuracy=accuracy, val_accuracy=accuracy)
        self.kept, self.seen = [], []

    def training_step(self, x, batch_idx):
        logits, labels = self(x), x[:, :3].argmax(1)
        loss = F.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log("loss", loss, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.kept.append(loss.detach())
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 3 == 2:
            self.seen += [outputs["loss"].item(), self.trainer.callback_metrics["loss_step"].item()]

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(torch.nn.utils.get_total_norm(p.grad for p in self.parameters()).item())

    def on_train_epoch_end(self):
        self.seen.append(torch.stack(self.kept).sum().item())

    def validation_step(self, x, batch_idx):
        logits = self(x) + self.head.bias
        self.val_accuracy.update(logits, x[:, :3].argmax(1))
        self.log_dict({"val": logits.square().mean(), "val_accuracy": self.val_accuracy})

    test_step = validation_step

    def predict_step(self, x, batch_idx):
        return self(x)


def seen_under(strategy):
    torch.manual_seed(0)
    data_rank = dist.get_rank() % (dist.get_world_size() // 2)
    module, data = Logging(), partial(batches, vectors, data_rank=data_rank)
    trainer = quiet_trainer(strategy, accumulate_grad_batches=3, val_check_interval=5, max_epochs=2)
    trainer.fit(module, data(7), data(2))
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return (
        module.seen,
        metrics,
        trainer.test(module, data(2), verbose=False),
        trainer.predict(module, data(2)),
    )


def sees_what_ddp_sees():
    expected = seen_under(DDPStrategy())
    assert {"loss_epoch", "accuracy_epoch", "val", "val_accuracy"} <= expected[1].keys()
    for sharding in (TWO, TWO | INTERLEAVED):
        torch.testing.assert_close(seen_under(sharding), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("size", [2, 4])
def test_every_rank_sees_the_true_values_with_validation_inside_a_window(ranks, size):
    ranks(size, sees_what_ddp_sees)


class Interrupting(pl.Callback):
    """Swaps the weights for a validation within a window, and stops within the next."""

    def on_validation_start(self, trainer, module):
        for parameter in module.parameters():
            parameter.data.neg_()

    on_validation_end = on_validation_start

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trainer.should_stop = batch_idx == 4


class Clearing(Logging):
    """Lightning clears the gradients of such a step within the window."""

    def training_step(self, dataloader_iter):
        batch, *_ = next(dataloader_iter)
        loss = squared(self, batch.to(self.device))
        self.log("loss", loss, on_epoch=True, batch_size=4)
        return loss

    on_train_batch_end = on_train_epoch_end = lambda *_: None


def interrupted(kind, callbacks, **arguments):
    def outcome(strategy):
        torch.manual_seed(0)
        module, data = kind(), partial(batches, vectors, data_rank=0)
        trainer = quiet_trainer(
            strategy, accumulate_grad_batches=3, callbacks=callbacks(), **arguments
        )
        trainer.fit(module, data(7), data(1) if kind is Logging else None)
        return full_state_dict(module), dict(trainer.callback_metrics)

    expected = outcome(DDPStrategy())
    for sharding in (TWO, TWO | INTERLEAVED):
        torch.testing.assert_close(outcome(sharding), expected, rtol=1e-4, atol=1e-5)


def cut_short():
    interrupted(Logging, lambda: [Interrupting()], val_check_interval=2)
    interrupted(Clearing, list)


@pytest.mark.ranks("gloo")
def test_a_window_that_is_cut_short_leaves_nothing_waiting(ranks):
    ranks(2, cut_short)


class Clamping(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.first.weight.data.clamp_(-0.1, 0.1)


class Hooking(pl.Callback):
    def on_train_start(self, trainer, module):
        module.net.lm_head.weight.register_hook(torch.sign)


def refusals():
    with pytest.raises(ShardingError, match=r"first\.weight was written while a backward"):
        train(partial(Stepping, squared), vectors, TWO, tensor=2, callbacks=[Clamping()], **WINDOWS)
    with pytest.raises(ShardingError, match="tied across pipeline stages"):
        train(models.CASES["gpt2"].module, tokens, TWO, tensor=2, callbacks=[Hooking()])


@pytest.mark.ranks("gloo")
def test_callbacks_that_would_miss_a_waiting_backward_or_half_a_gradient_are_refused(ranks):
    ranks.alone(2, refusals)


class Peeking(pl.Callback):
    """Reads within a window what only its end would bring."""

    def __init__(self, ranks=(0, 1)):
        self.ranks, self.seen = ranks, []

    def on_after_backward(self, trainer, module):
        if trainer.global_rank in self.ranks and trainer.fit_loop.total_batch_idx % 2:
            self.seen.append(nn.utils.get_total_norm(p.grad for p in module.parameters()).item())

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_rank in self.ranks and batch_idx % 4 == 0:
            self.seen.append(outputs["loss"].item())


def peeks():
    def seen(strategy):
        peeking, tied = Peeking(), partial(models.gpt2, n_layer=4, **GPT2)
        make = lambda: Task(tied(), labelled_loss)  # noqa: E731
        module = train(make, tokens, strategy, tensor=2, callbacks=[peeking], **WINDOWS)
        return peeking.seen, full_state_dict(module)

    expected = seen(DDPStrategy())
    for sharding in (TWO, TWO | INTERLEAVED):
        torch.testing.assert_close(seen(sharding), expected, rtol=1e-5, atol=1e-5)


class ReadingAlone(pl.Callback):
    def __init__(self, hook, rank, batch):
        def read(trainer, module, *_):
            if (trainer.global_rank, trainer.fit_loop.total_batch_idx) == (rank, batch):
                module.net.head.weight.norm()

        setattr(self, hook, read)


def reads_a_weight_alone(sharding, *when):
    expect_a_stuck_collective()
    with pytest.raises(ShardingError, match="every rank must do it"):
        make, callbacks = lambda: Task(models.Stack(), models.squared), [ReadingAlone(*when)]
        train(make, vectors, sharding, tensor=2, callbacks=callbacks, **WINDOWS)


@pytest.mark.ranks("gloo")
@pytest.mark.parametrize("when", [("on_before_backward", 1, 2), ("on_train_batch_end", 0, 2)])
def test_a_rank_that_waits_in_a_hook_does_not_hang_the_stage_that_waits_for_it(ranks, when):
    ranks(2, reads_a_weight_alone, TWO, *when, timeout=60)


def peeks_alone():
    with pytest.raises(ShardingError, match="Do it on every rank"):
        train(
            partial(Stepping, squared), vectors, TWO, tensor=2, callbacks=[Peeking([0])], **WINDOWS
        )


@pytest.mark.ranks("gloo")
def test_a_value_that_has_not_arrived_is_waited_for_and_never_made_up(ranks):
    ranks(2, peeks, timeout=60)
    ranks(2, peeks_alone, timeout=60)


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return Task(peft.get_peft_model(LLAMA(), config), labelled_loss)


def adapts():
    assert_equals_ddp(lora, tokens, TWO, TWO | INTERLEAVED, **WINDOWS)


@pytest.mark.ranks("gloo")
def test_lora(ranks):
    ranks(2, adapts)


def held_from_a_deferred_start():
    def deferred():
        with deferred_init():
            return Task(LLAMA(), labelled_loss, torch.optim.Adam)

    module = train(deferred, tokens, TWO, tensor=2)
    (optimizer,) = module.trainer.optimizers
    for parameter, state in optimizer.state.items():
        assert state["exp_avg"].shard.local.numel() == parameter.shard.local.numel()
    return {name for name, p in module.net.named_parameters() if p.shard.local.numel()}


def test_a_stage_holds_its_own_weights_and_state_alone(ranks):
    first, last = ranks(2, held_from_a_deferred_start)
    assert first.isdisjoint(last)
    assert {"model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"} <= first
    assert {"lm_head.weight", "model.norm.weight", "model.layers.2.mlp.up_proj.weight"} <= last


def starts_from_pretrained_weights(folder):
    def pretrained(context):
        with context():
            return Task(hf.AutoModelForCausalLM.from_pretrained(folder).train(), labelled_loss)

    expected = ddp_state(partial(pretrained, nullcontext), tokens, tensor=2, **WINDOWS)
    module = train(partial(pretrained, deferred_init), tokens, TWO, tensor=2, **WINDOWS)
    torch.testing.assert_close(full_state_dict(module), expected, rtol=0, atol=1e-5)


@pytest.mark.ranks("gloo")
def test_a_pretrained_start(ranks, tmp_path):
    LLAMA().save_pretrained(tmp_path)
    ranks(2, starts_from_pretrained_weights, tmp_path)


def generates(sharding):
    module = train(lambda: Task(LLAMA(), labelled_loss), tokens, sharding, tensor=2)
    (plain := LLAMA().to(own_device())).load_state_dict(full_state_dict(module.net))
    prompt = torch.tensor([[5, 9, 4]], device=own_device())
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    expected = plain.generate(prompt, **options).tolist()
    assert len(set(expected[0])) > 4
    for cache in (True, False):
        assert module.net.generate(prompt, use_cache=cache, **options).tolist() == expected


@pytest.mark.ranks("gloo")
def test_generate_works_with_a_cache_and_without(ranks):
    ranks(2, generates, TWO)
    ranks(2, generates, TWO | INTERLEAVED)


def fit(sharding, steps, path=None):
    torch.manual_seed(0)
    module = Task(models.gpt2(**GPT2), labelled_loss, torch.optim.Adam)
    data = DataLoader([torch.arange(14).view(2, 7)] * 4, batch_size=None)
    trainer = quiet_trainer(
        sharding, max_epochs=steps, accumulate_grad_batches=4, callbacks=[ShardedEMA(0.5)]
    )
    trainer.fit(module, data, ckpt_path=path)
    return trainer, module


def resumes_in_other_layouts(folder):
    expected = full_state_dict(fit(None, 3)[1])
    fit(TWO, 1)[0].save_checkpoint(folder / "staged")
    fit(None, 2, folder / "staged")[0].save_checkpoint(folder / "sharded")
    trainer, module = fit(TWO, 3, folder / "sharded")
    trainer.save_checkpoint(folder / "last")
    found = full_state_dict(module)
    # Adam makes full steps of the rounding noise that is an attention key's bias gradient.
    names = [name for name in expected if "c_attn.bias" not in name]
    torch.testing.assert_close(
        *({n: s[n] for n in names} for s in (found, expected)), rtol=0, atol=1e-5
    )
    return found


def test_checkpoints_pass_between_a_pipeline_and_shards_and_export(ranks, tmp_path):
    found = ranks(2, resumes_in_other_layouts, tmp_path)[0]
    export(tmp_path / "last", tmp_path / "last.ckpt")
    torch.testing.assert_close(
        torch.load(tmp_path / "last.ckpt")["state_dict"], found, rtol=0, atol=0
    )


class Ordering(Stepping):
    """Forwards are capitals. Each of a stage's blocks has a letter."""

    def __init__(self, depth):
        super().__init__(squared, depth=depth)
        self.events = []

    def on_train_start(self):
        own = [block.up for block in self.blocks if block.up.weight.shard.local.numel()]
        for letter, layer in zip("ab", own, strict=False):
            layer.register_forward_pre_hook(lambda *_, a=letter: self.events.append(a.upper()))
            layer.weight.register_hook(lambda _, a=letter: self.events.append(a))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:  # the first window has waited for each block's shapes
            self.events.clear()


def order_under(schedule, depth):
    stages = dist.get_world_size()
    sharding = {"mesh": {"pipeline": stages}, "pipeline": {"schedule": schedule}}
    make = partial(Ordering, depth)
    module = train(make, vectors, sharding, tensor=stages, steps=8, accumulate_grad_batches=4)
    return "".join(module.events)


def test_each_stage_follows_its_schedule(ranks):
    assert ranks(3, order_under, "1f1b", 3) == ["AAAaAaaa", "AAaAaAaa", "AaAaAaAa"]
    assert ranks(3, order_under, "gpipe", 3) == ["AAAAaaaa"] * 3
    assert ranks(2, order_under, "interleaved", 4) == ["AABBbAbAaBaBbbaa", "AABbBbAaAaBbBbaa"]
