"""Host time as one rank of many, and how it grows with ranks and layers.

    python -m benchmarks.host [--device cuda]

The fake backend moves no data, so what remains is the model's arithmetic and each contender's own
work. On CPU the clock is this thread's CPU time.
"""

import argparse
import time
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.contenders import Size, fit
from benchmarks.turns import WARM_UP, Stopwatch, in_turns, milliseconds, quartiles, ratios
from shardtrain._torch import init_fake_process_group
from shardtrain.dryrun.in_process import NoCluster

CASES = [(8, 12), (64, 12), (80, 12), (1024, 12), (8, 120)]  # ranks and layers
STEPS, STEPS_PER_TURN = 40, 4


def run(device, contender, turns):
    name, ranks, layers = contender
    torch.set_flush_denormal(True)  # fake collectives leave any bits at all in their outputs
    clock = time.thread_time if device == "cpu" else time.perf_counter
    watch = Stopwatch(turns, STEPS_PER_TURN, clock)
    dist.destroy_process_group()
    init_fake_process_group(ranks)
    cluster = {"devices": 1, "num_nodes": ranks, "plugins": [NoCluster()]}
    fit(name, Size(128, layers, 32), WARM_UP + STEPS, [watch], device, **cluster)
    return watch.seconds, watch.set_up


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    contenders = [(name, *case) for case in CASES for name in ("FSDP2", "shardtrain")]
    results = in_turns(partial(run, device), contenders, 1, device)
    for (name, ranks, layers), (seconds, set_up) in results.items():
        if name == "FSDP2":
            print(f"\none rank of {ranks}; {Size(128, layers, 32)}")
        share = quartiles(ratios(seconds, results["FSDP2", ranks, layers][0]), " of FSDP2's")
        print(f"  {name:12} {share}  {milliseconds(seconds)}; set-up {set_up:.2f} s", flush=True)


if __name__ == "__main__":
    main()
