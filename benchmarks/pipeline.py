"""Step time and idle share of two stages, beside torch.distributed.pipelining's 1F1B.

    python -m benchmarks.pipeline [--device cuda]

Figures are medians, with the first and third quartile.
"""

import time
from dataclasses import replace
from functools import partial
from math import prod

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader

from benchmarks.contenders import BATCH, VOCABULARY, Llama, Size
from benchmarks.turns import WARM_UP, command_line, in_turns, milliseconds, quartiles, ratios
from shardtrain import ShardedStrategy, dry_run

STAGES, MICRO_BATCHES, STEPS = 2, 8, 12
SIZES = [Size(128, 12, 32), Size(512, 8, 64), Size(512, 8, 256)]


class Clock:
    """Times optimizer steps, one in each turn, and how much of each this rank computes."""

    def __init__(self, turns, device):
        self._turns, self._device = turns, device
        self.seconds, self.idle, self.losses = [], [], []

    def tick(self, loss):
        if self._device == "cuda":
            torch.cuda.synchronize()
        self.losses.append(loss)
        timed = len(self.losses) - WARM_UP
        if timed > 0:
            busy = time.thread_time() - self._busy
            dist.barrier()  # the step lasts until its last stage has finished
            self.seconds.append(time.perf_counter() - self._began)
            self.idle.append(100 * (1 - busy / self.seconds[-1]))
            self._turns.end()
        if timed in (0, STEPS):
            self._turns.meet()
        if 0 <= timed < STEPS:
            self._turns.begin()
        self._began, self._busy = time.perf_counter(), time.thread_time()


class Half(nn.Module):
    """The Llama, split by hand as torch's pipeline needs it."""

    def __init__(self, net, stage):
        super().__init__()
        model, half = net.model, len(net.model.layers) // 2
        self.rotary, self.layers = model.rotary_emb, model.layers[stage * half :][:half]
        self.before = nn.Identity() if stage else model.embed_tokens
        self.after = nn.Sequential(model.norm, net.lm_head) if stage else nn.Identity()

    def forward(self, x):
        x = self.before(x)
        tables = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=tables)
        return self.after(x)


def with_torch(size, batches, clock, device):
    stage, net = dist.get_rank(), Llama(size).net
    device = torch.device(device, stage) if device == "cuda" else torch.device(device)
    half = Half(net, stage).to(device)
    optimizer = torch.optim.AdamW(half.parameters(), lr=1e-4, fused=True)
    loss = partial(net.loss_function, vocab_size=VOCABULARY)
    schedule = Schedule1F1B(PipelineStage(half, stage, STAGES, device), MICRO_BATCHES, loss)
    for window in batches.to(device).view(-1, MICRO_BATCHES * BATCH, size.tokens):
        optimizer.zero_grad()
        losses = []
        if stage:
            schedule.step(target=window, losses=losses, return_outputs=False)
        else:
            schedule.step(window)
        optimizer.step()
        clock.tick(losses[-1].item() if stage else None)


class Ticking(pl.Callback):
    def __init__(self, clock):
        self._clock = clock

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % MICRO_BATCHES == 0:
            self._clock.tick(outputs["loss"].item() * MICRO_BATCHES)


def halves(size):
    return {"mesh": {"pipeline": STAGES}, "pipeline": {"split": f"*.layers.{size.layers // 2}"}}


def idle_by_the_schedule(size):
    """As the dry run reports it."""
    options = {"check": {"stages": ["plan"]}, "accumulate_grad_batches": MICRO_BATCHES}
    report = dry_run(partial(Llama, size), sharding=halves(size), world_size=STAGES, **options)
    return report.to_dict()["stages"]["plan"]["schedule"]["idle_share_by_stage"]


def trainer_with(strategy, clock, device, devices):
    return pl.Trainer(
        strategy=strategy,
        accelerator=device,
        devices=devices,
        accumulate_grad_batches=MICRO_BATCHES,
        max_epochs=1,
        callbacks=[Ticking(clock)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )


class LastStage(Llama):
    """Half the layers and the head. Its input needs a gradient, and its embedding none."""

    def __init__(self, size):
        super().__init__(replace(size, layers=size.layers // 2))
        embedding = self.net.model.embed_tokens.requires_grad_(False)
        embedding.register_forward_hook(lambda module, ids, output: output.requires_grad_())


def last_stage_alone(size, batches, clock, device):
    """What Lightning takes for the busier stage's work, with nothing to send or wait for."""
    own = torch.device(device, dist.get_rank()) if device == "cuda" else torch.device(device)
    trainer = trainer_with(SingleDeviceStrategy(own), clock, device, devices=1)
    trainer.fit(LastStage(size), DataLoader(batches, batch_size=None))


def with_shardtrain(size, batches, clock, device):
    trainer = trainer_with(ShardedStrategy(halves(size)), clock, device, devices=STAGES)
    trainer.fit(module := Llama(size), DataLoader(batches, batch_size=None))
    shards = [parameter.shard for parameter in module.parameters()]
    memory = {shard.local.untyped_storage().data_ptr(): shard.local for shard in shards}
    held = sum(local.untyped_storage().nbytes() for local in memory.values())
    states = [state.values() for state in trainer.optimizers[0].state.values()]
    held += sum(t.shard.local.nbytes for own in states for t in own if t.ndim)
    own = (shard for shard in shards if dist.get_rank() in shard.layout.stages)
    return held / (3 * 4 * sum(prod(shard.layout.shape) for shard in own))


CONTENDERS = {"torch": with_torch, "shardtrain": with_shardtrain, "last stage": last_stage_alone}


def run(size, device, name, turns):
    shape = (MICRO_BATCHES * (WARM_UP + STEPS), BATCH, size.tokens)
    batches = torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
    clock = Clock(turns, device)
    held = CONTENDERS[name](size, batches, clock, device)
    by_rank = [None] * STAGES
    dist.all_gather_object(by_rank, (clock.idle, clock.losses, held))
    return clock.seconds, by_rank


def main():
    device = command_line(__doc__).device
    for size in SIZES:
        results = in_turns(partial(run, size, device), list(CONTENDERS), STAGES, device)
        peer, (_, (_, expected, _)) = results["torch"]
        ideal = " and ".join(f"{share:.0%}" for share in idle_by_the_schedule(size))
        print(f"\n{size}; {MICRO_BATCHES} micro-batches; the schedule idles {ideal}")
        for name, (seconds, by_rank) in results.items():
            speed = quartiles(ratios(peer, seconds), "x")
            print(f"  {name:12} {speed}  {milliseconds(seconds)}", flush=True)
            if CONTENDERS[name] is last_stage_alone:  # of another model
                continue
            torch.testing.assert_close(by_rank[-1][1], expected, rtol=1e-5, atol=0)
            for stage, (idle, _, held) in enumerate(by_rank):
                state = f"; holds {held:.3f} of its weights and state" if held else ""
                print(f"    stage {stage} idles {quartiles(idle, '%', 0)}{state}")


if __name__ == "__main__":
    main()
