"""Host time as one rank of many, and how it grows with ranks and layers.

    python -m benchmarks.host [--device cuda]

The fake backend moves no data, so what remains is the model's arithmetic and each contender's own
work. On CPU the clock is this thread's CPU time.
"""

import argparse
import gc
import time
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.contenders import Size, Stopwatch, fit, median_and_spread, quieten
from shardtrain._torch import init_fake_process_group
from shardtrain.comm.real import leave_worlds
from shardtrain.dryrun.playing import NoCluster

CASES = [(8, 12), (64, 12), (1024, 12), (80, 12), (8, 120)]  # ranks and layers


class SetUpToo(Stopwatch):
    def setup(self, trainer, module, stage):
        self._began = self._clock()

    def on_train_start(self, trainer, module):
        self.set_up = self._clock() - self._began


def measure(name, ranks, layers, device):
    gc.collect()
    watch = SetUpToo(time.thread_time if device == "cpu" else time.perf_counter)
    init_fake_process_group(ranks)
    try:
        arguments = {"devices": 1, "num_nodes": ranks, "plugins": [NoCluster()]}
        fit(name, Size(128, layers, 32), 3 + 120 // layers + 2, [watch], device, **arguments)
    finally:
        leave_worlds()
    assert not dist.is_initialized()
    return watch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    quieten()
    torch.set_flush_denormal(True)  # fake collectives leave any bits at all in their outputs
    for ranks, layers in CASES:
        watches = {name: [] for name in ("FSDP2", "shardtrain")}
        for _ in range(2):
            for name, own in watches.items():
                own.append(measure(name, ranks, layers, device))
        seconds = {
            name: [s for watch in own for s in watch.seconds] for name, own in watches.items()
        }
        print(f"\none rank of {ranks}; width 128, {layers} layers, 32 tokens")
        for name, own in seconds.items():
            ratio, set_up = (
                median(own) / median(seconds["FSDP2"]),
                min(w.set_up for w in watches[name]),
            )
            print(
                f"  {name:12} {ratio:4.2f} of FSDP2's  {median_and_spread(own)};"
                f" set-up {set_up:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
