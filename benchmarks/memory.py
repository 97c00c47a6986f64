"""Peak memory and checkpoint time beside FSDP2, and memory over a long run. Linux only.

    python -m benchmarks.footprint [--device cuda] [--only large|long]

Memory is the fullest rank's resident peak during training (on CUDA, the allocator's), with each
contender in processes of its own.
"""

import argparse
import re
import time
from pathlib import Path
from statistics import median

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from benchmarks.contenders import Size, fit, on_ranks

MIB = 2**20
LARGE, SMALL = Size(1024, 16, 64), Size(128, 4, 32)


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def highest(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


class Peak(pl.Callback):
    def on_train_start(self, trainer, module):
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak of building the model
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def on_train_end(self, trainer, module):
        on_gpu = module.device.type == "cuda"
        self.bytes = highest(torch.cuda.max_memory_allocated() if on_gpu else memory("VmHWM"))


class LoadTime(pl.Callback):
    """Sharding and loading together: the contenders do them in different hooks."""

    def setup(self, trainer, module, stage):
        dist.barrier()
        self._began = time.perf_counter()

    def on_train_start(self, trainer, module):
        self.seconds = highest(time.perf_counter() - self._began)
        trainer.should_stop = True


def large(name, device):
    idle, peak = highest(memory("VmRSS")), Peak()
    trainer = fit(name, LARGE, 4, [peak], device, max_steps=3)
    saves, loads = [], []
    for number in range(3):
        dist.barrier()
        began = time.perf_counter()
        trainer.save_checkpoint(f"{number}.ckpt")
        saves.append(highest(time.perf_counter() - began))
    parameters = sum(parameter.numel() for parameter in trainer.lightning_module.parameters())
    for number in range(3):
        timer = LoadTime()
        fit(name, LARGE, 4, [timer], device, ckpt_path=f"{number}.ckpt")
        loads.append(timer.seconds)
    return {
        "parameters": parameters,
        "idle": idle,
        "peak": peak.bytes,
        "save": median(saves),
        "load": median(loads),
    }


class Drift(pl.Callback):
    def __init__(self):
        self.bytes = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step in (200, 1000, 2000):
            on_gpu = module.device.type == "cuda"
            self.bytes[trainer.global_step] = highest(
                torch.cuda.memory_allocated() if on_gpu else memory("VmRSS")
            )


def long(device):
    drift = Drift()
    fit("shardtrain", SMALL, 2000, [drift], device)
    return drift.bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", choices=["large", "long"])
    options = parser.parse_args()
    device = options.device
    ranks = torch.cuda.device_count() if device == "cuda" else 2
    if options.only != "long":
        results = {
            name: on_ranks(ranks, device, large, name, device) for name in ("FSDP2", "shardtrain")
        }
        peer = results["FSDP2"]
        state = 16 * peer["parameters"] / ranks / MIB
        print(
            f"\n{LARGE}: {peer['parameters'] / 1e6:.0f}M parameters,"
            f" {state:.0f} MiB of state per rank"
        )
        for name, own in results.items():
            print(
                f"  {name:12} peak {own['peak'] / MIB:.0f} MiB"
                f" ({own['peak'] / peer['peak']:.2f} of FSDP2's;"
                f" {own['idle'] / MIB:.0f} before the model)",
                *(
                    f"{key} {own[key]:.2f} s ({own[key] / peer[key]:.2f})"
                    for key in ("save", "load")
                ),
                sep="; ",
                flush=True,
            )
    if options.only != "large":
        readings = on_ranks(ranks, device, long, device).items()
        print(
            f"\n{SMALL}:",
            ", ".join(f"{size / MIB:.1f} MiB at step {step}" for step, size in readings),
        )


if __name__ == "__main__":
    main()
