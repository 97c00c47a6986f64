"""Peak memory beside FSDP2, and memory over a long run. Linux only.

    python -m benchmarks.memory [--device cuda]

Memory is the fullest rank's resident size during training, and on CUDA the allocator's.
"""

import re
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch

from benchmarks.contenders import LARGE, Size, fit, highest
from benchmarks.turns import command_line, in_turns, quartiles, ratios

SMALL = Size(128, 4, 32)
RUNS = 5  # in fresh processes, since the holes in a heap differ from run to run


def mebibytes(device, *, peak=False):
    if device == "cuda":
        size = torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    else:
        status = Path("/proc/self/status").read_text()
        size = 1024 * int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", status)[1])
    return highest(size) / 2**20


class ForgetTheStart(pl.Callback):
    def on_train_start(self, trainer, module):
        Path("/proc/self/clear_refs").write_text("5")
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()


def peak(device, name, turns):
    idle = mebibytes(device)
    fit(name, LARGE, 10, [ForgetTheStart()], device)
    return idle, mebibytes(device, peak=True)


class Drift(pl.Callback):
    def __init__(self):
        self.readings = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (step := trainer.global_step) in (200, 500, 1000, 2000):
            self.readings.append(f"{mebibytes(module.device.type):.1f} MiB at step {step}")


def long_run(device, name, turns):
    fit(name, SMALL, 2000, [drift := Drift()], device)
    return drift.readings


def main():
    options = command_line(__doc__)
    device, ranks = options.device, options.ranks
    names = ["FSDP2", "shardtrain"]
    runs = [in_turns(partial(peak, device), names, ranks, device) for _ in range(RUNS)]
    peaks = {name: [run[name][1] for run in runs] for name in names}
    print(f"\n{LARGE}; {ranks} ranks; {RUNS} runs of 10 steps")
    for name in names:
        idle = runs[0][name][0]
        print(f"  {name:12} {quartiles(peaks[name], ' MiB', 0)}; {idle:.0f} before the model")
    print(f"  {'ratio':12} {quartiles(ratios(peaks['shardtrain'], peaks['FSDP2']))}")
    [readings] = in_turns(partial(long_run, device), ["shardtrain"], ranks, device).values()
    print(f"\n{SMALL}: {', '.join(readings)}")


if __name__ == "__main__":
    main()
