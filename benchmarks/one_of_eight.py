"""A 1B Llama as one rank of 8 on one card, with collectives that move nothing.

    python -m benchmarks.one_of_eight shardtrain|FSDP2|prediction [--small]

It prints JSON: the step's seconds and the allocator's peak, or the dry run's prediction of that.
"""

import argparse
import json
import os
import time
from functools import partial
from statistics import median

import lightning.pytorch as pl
import torch

from benchmarks.contenders import BATCH, VOCABULARY, Llama, Size, fit
from benchmarks.turns import WARM_UP
from shardtrain import dry_run
from shardtrain._torch import init_fake_process_group
from shardtrain.dryrun.in_process import NoCluster

RANKS, STEPS, PRECISION = 8, 8, "bf16-mixed"
FULL, SMALL = Size(2048, 22, 1024), Size(64, 2, 16)  # 1.05B parameters, and a test's


class Meter(pl.Callback):
    def __init__(self):
        self.seconds = []

    def on_train_start(self, trainer, module):
        torch.cuda.reset_peak_memory_stats()
        self._began = time.perf_counter()

    def on_train_batch_end(self, *_):
        torch.cuda.synchronize()
        began, self._began = self._began, time.perf_counter()
        self.seconds.append(self._began - began)
        self.peak = torch.cuda.max_memory_allocated()


def measured(name, size):
    init_fake_process_group(RANKS)
    cluster = {"devices": 1, "num_nodes": RANKS, "plugins": [NoCluster()]}
    fit(name, size, WARM_UP + STEPS, [meter := Meter()], "cuda", precision=PRECISION, **cluster)
    return {"seconds": median(meter.seconds[WARM_UP:]), "peak_bytes": meter.peak}


def predicted(size):
    batches = torch.randint(VOCABULARY, (STEPS, BATCH, size.tokens))
    report = dry_run(
        partial(Llama, size),
        sharding=None,
        world_size=RANKS,
        train_dataloaders=torch.utils.data.DataLoader(batches, batch_size=None),
        check={"stages": ["capacity"]},
        accelerator="cuda",
        precision=PRECISION,
    )
    if not report.ok:
        raise SystemExit("\n".join([*report.problems, *report.unchecked]))
    return {"peak_bytes": report.to_dict()["stages"]["capacity"]["peak_bytes"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["shardtrain", "FSDP2", "prediction"])
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    size = SMALL if options.small else FULL
    found = predicted(size) if options.name == "prediction" else measured(options.name, size)
    print(json.dumps({"model": str(size), **found}), flush=True)
    if options.name == "FSDP2":  # its process can abort in an orderly exit; ours must get through
        os._exit(0)


if __name__ == "__main__":
    main()
