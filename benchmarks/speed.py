"""Step time beside FSDP2, DDP and DTensor's tensor parallel.

    python -m benchmarks.speed [--device cuda --ranks 8] [--rounds 3] [--only sharded|tensor]

Contenders take turns in the same processes. The spread is from the first to the third quartile.
"""

import argparse
import gc
from statistics import median

import torch

from benchmarks.contenders import Size, Stopwatch, fit, median_and_spread, on_ranks

STEPS = {Size(128, 12, 32): 20, Size(512, 8, 64): 9, Size(512, 8, 256): 7}
GPU_STEPS = {Size(2048, 16, 2048): 12}
# The peer, of which the fastest setting counts, and the others.
RACES = {
    "sharded": (["FSDP2", "FSDP2, prefetching"], ["shardtrain", "shardtrain, native", "DDP"]),
    "tensor": (["DTensor TP"], ["shardtrain TP"]),
}


def race(names, size, steps, rounds, device):
    seconds, losses = {name: [] for name in names}, {}
    for _ in range(rounds):
        for name in names:
            gc.collect()
            watch = Stopwatch()
            fit(name, size, steps, [watch], device)
            seconds[name] += watch.seconds
            losses[name] = watch.losses
            torch.testing.assert_close(losses[name], losses[names[0]], rtol=1e-5, atol=0)
    return seconds


def races(names, sizes, rounds, device):
    return {size: race(names, size, steps, rounds, device) for size, steps in sizes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, help="default: 2 on CPU, or every card")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(RACES))
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    ranks = options.ranks or (torch.cuda.device_count() if on_gpu else 2)
    sizes = STEPS | GPU_STEPS if on_gpu else STEPS
    for kind, (peers, others) in RACES.items():
        # Four key-value heads allow 2 or 4 tensor ranks.
        if options.only not in (None, kind) or (kind == "tensor" and ranks not in (2, 4)):
            continue
        results = on_ranks(
            ranks, options.device, races, peers + others, sizes, options.rounds, options.device
        )
        for size, seconds in results.items():
            print(f"\n{size}; {ranks} ranks; equal losses")
            best_peer = min(median(seconds[name]) for name in peers)
            for name, own in seconds.items():
                print(
                    f"  {name:20} {best_peer / median(own):5.2f}x  {median_and_spread(own)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
