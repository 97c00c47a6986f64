"""The capacity stage's prediction, and the same figures from two real ranks."""

import gc
from collections import Counter
from itertools import accumulate

import lightning.pytorch as pl
import torch
from torch.profiler import ProfilerActivity, profile

from shardtrain import dry_run
from shardtrain.tasks.gpt import GPT
from tests import models
from tests.dryrun.support import facts, loader
from tests.memory import without_late_workers
from tests.training import Task, quiet_trainer


def capacity(make_module, sharding=None, world_size=2, data=None, memory=None, **arguments):
    return dry_run(
        make_module,
        sharding=sharding,
        world_size=world_size,
        train_dataloaders=data or loader(),
        check={"stages": ["capacity"], "memory": memory},
        **{"accelerator": "cpu", **arguments},
    )


def adamw(parameters):
    return torch.optim.AdamW(parameters)


def gpt():
    net = GPT(vocab_size=models.VOCABULARY, context=64, width=96, layers=2, heads=6)
    return Task(net, models.next_token_loss, adamw)


def llama():
    net = models.llama(hidden_size=192, intermediate_size=512, head_dim=16, use_cache=False)
    return Task(net, models.labelled_loss, adamw)


def bert():
    net = models.bert()
    net.config.update({"hidden_size": 96, "intermediate_size": 256, "max_position_embeddings": 64})
    return Task(type(net)(net.config), models.labelled_loss, adamw)


def conv_net():
    return Task(models.conv_net(), models.squared, adamw)


def tokens():
    return torch.randint(models.VOCABULARY, (4, 64))


class Measure(pl.Callback):
    """Torch's profiler sees what is allocated from the start of training."""

    def on_train_start(self, trainer, module):
        self.before = sum(t.untyped_storage().nbytes() for t in module.buffers())
        self.before += held(module.parameters())
        gc.collect()  # or it would subtract what an earlier test left behind
        self.profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self.profiler.start()

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == trainer.accumulate_grad_batches:
            self.counts = (
                Counter(trainer.strategy.world.calls),
                Counter(trainer.strategy.world.bytes),
            )

    def on_train_end(self, trainer, module):
        self.profiler.stop()
        events = [
            e for e in self.profiler.profiler.kineto_results.events() if e.name() == "[memory]"
        ]
        changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
        world, states = trainer.strategy.world, trainer.optimizers[0].state.values()
        calls, sizes = world.calls - self.counts[0], world.bytes - self.counts[1]
        self.found = {
            "peak_bytes": self.before + max(accumulate(changes)),
            "state_bytes": {
                "weights": held(module.parameters()),
                "gradients": held(p.grad for p in module.parameters() if p.grad is not None),
                "optimizer_state": held(value for state in states for value in state.values()),
            },
            "collectives": [
                {"kind": kind, "axis": axis, "calls": count, "bytes": sizes[kind, axis]}
                for (kind, axis), count in sorted(calls.items())
            ],
        }


def held(tensors):
    total = 0
    for tensor in tensors:
        sharded = hasattr(tensor, "local_shards")
        parts = [shard.tensor for shard in tensor.local_shards()] if sharded else [tensor]
        total += sum(part.numel() * part.element_size() for part in parts)
    return total


def measured(make_module, make_batch, sharding, arguments, onednn):
    measure = Measure()
    trainer = quiet_trainer(sharding, callbacks=[measure], max_steps=2, **arguments)
    with (
        without_late_workers(),  # the profiler misses what Gloo's threads free
        torch.backends.mkldnn.flags(onednn, allow_tf32=None),
    ):
        trainer.fit(make_module(), loader(make_batch))
    return measure.found


def predicted_and_real(ranks, make_module, make_batch, sharding, *, onednn=True, **arguments):
    report = capacity(make_module, sharding, data=loader(make_batch), **arguments)
    assert report.ok, report.problems
    found = facts(report, "capacity")
    real = ranks(2, measured, make_module, make_batch, sharding, arguments, onednn)
    return found, real[found["rank"]]
