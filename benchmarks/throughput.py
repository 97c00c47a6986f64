"""How well `check.hardware` predicts the published runs in published_throughput.csv.

    python -m benchmarks.throughput [CACHE]

Each publisher's 16-bit rows are predicted with rates that were fitted to the others'. A row is
traced by the dry run with one and two layers, and extended to its depth. CACHE keeps the traces.
"""

import csv
import pickle
import sys
from collections import Counter
from dataclasses import replace
from itertools import product
from math import log
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from shardtrain import dry_run
from shardtrain.dryrun.timing.cost import FITTED, Rates, step_seconds
from shardtrain.dryrun.timing.hardware import read_hardware
from shardtrain.dryrun.timing.work import RECOMPUTED
from shardtrain.plan.mesh import Mesh
from shardtrain.tasks.causal_lm import CausalLM

CARDS = {"A100-40GB": "a100-40gb", "A100-80GB": "a100-80gb", "H100-80GB": "h100"}
SLOWER_H100 = {"memory_gb_per_s": 2400, "tflops": 910}  # assumed for torchtitan's, of 500 W
EFFICIENCIES = [n / 100 for n in range(46, 96, 2)]
RATES = [Rates(*own) for own in product((0.4, 0.6, 0.8), (0.7, 0.9), (0.2, 0.4, 0.6, 0.8))]


def rows():
    with Path(__file__).with_name("published_throughput.csv").open(newline="") as file:
        found = [row for row in csv.DictReader(file) if row["precision"] == "bf16"]
    return [{key: int(v) if v.isdigit() else v for key, v in row.items()} for row in found]


def mesh_of(row):
    sizes = {"replicate": "replicate", "shard": "shard", "context": "cp", "tensor": "tp"}
    return {axis: row[column] for axis, column in sizes.items()}


def trace(row, layers):
    config = {
        "model_type": "llama" if row["mlp_matrices"] == 3 else "starcoder2",
        "num_hidden_layers": layers,
        "hidden_size": row["hidden"],
        "intermediate_size": row["ffn"],
        "num_attention_heads": row["heads"],
        "num_key_value_heads": row["kv_heads"],
        "vocab_size": row["vocab"],
        "tie_word_embeddings": bool(row["tied"]),
        "max_position_embeddings": row["seq"],
    }
    sharding = {
        "mesh": mesh_of(row),
        "units": "*.layers.*",
        "activation_checkpointing": row["ac"] != "none",
        "sequence_parallel": True,
        "reshard_after_forward": row["zero"] == 3,
        "defer_reduce": row["zero"] < 3,
    }
    batch = torch.zeros(row["micro_batch"], row["seq"] + 1, dtype=torch.long)
    batches = torch.utils.data.DataLoader([batch] * 3 * row["micro_batches"], batch_size=None)
    with patch("shardtrain.dryrun.capacity.stage.describe_time") as describing:
        report = dry_run(
            lambda: CausalLM(config=config),
            sharding=sharding,
            world_size=row["gpus"] // row["pp"],
            train_dataloaders=batches,
            check={"stages": "capacity", "hardware": "h100", "memory": "1000TiB"},
            precision="bf16-mixed",
            accumulate_grad_batches=row["micro_batches"],
            use_distributed_sampler=False,
        )
    assert report.ok, report.problems or report.unchecked
    return describing.call_args.args[0][0]


def counts_of(row, one, two):
    """Of an average stage, with what the publisher does differently."""
    counts = Counter()
    for key in two:
        total = one[key] + (two[key] - one[key]) * (row["layers"] - 1)
        if key[0] == RECOMPUTED and row["ac"] == "op":  # keeps attention and every other product
            total *= {"attention": 0, "product": 0.5, "traffic": 1}[key[1]]
        if key[1:] == ("all_gather", "shard") and row["zero"] < 3:  # once a step
            total /= row["micro_batches"]
        if key[2] != "tensor" or row["tp_overlap"] != "yes":
            counts[key] = total / row["pp"]
    return counts


def published_seconds(row):
    tokens = row["seq"] * row["micro_batch"] * row["micro_batches"]
    tokens /= row["tp"] * row["cp"] * row["pp"]  # of a card
    if row["tokens_per_s_per_gpu"]:
        return tokens / float(row["tokens_per_s_per_gpu"])
    width, layers = row["hidden"], row["layers"]
    layer = 2 * width**2 * (1 + row["kv_heads"] / row["heads"])
    layer += row["mlp_matrices"] * width * row["ffn"]
    flops = 6 * (layers * layer + width * row["vocab"]) + 6 * layers * width * row["seq"]
    return tokens * flops / (1e12 * float(row["tflops_per_gpu"]))


def hardware_of(row):
    hardware = read_hardware("", CARDS.get(row["gpu"], "h100"))
    if row["net_gbps_per_gpu"]:
        hardware = replace(hardware, network_gb_per_s=row["net_gbps_per_gpu"] / 8)
    return hardware if row["gpu"] in CARDS else replace(hardware, **SLOWER_H100)


def ratio(row, rates, efficiency):
    """Of the predicted time to the published one."""
    bubbles = row["pp"] - 1
    parts = step_seconds(
        row["counts"],
        row["mesh"],
        replace(row["hardware"], efficiency=efficiency),
        units=row["layers"] // row["pp"],
        idle_share=bubbles / (bubbles + row["micro_batches"] * row["virtual_stages"]),
        compiled=row["compile"] != "no",
        rates=rates,
    )
    return sum(parts) / published_seconds(row)


def fitted(rows):
    """The rates, and an efficiency for each generation of card, with the least error."""

    def error(rates, card, efficiency):
        return sum(abs(log(ratio(r, rates, efficiency))) for r in rows if r["gpu"][:4] == card)

    def best(rates):
        found = {c: min((error(rates, c, e), e) for e in EFFICIENCIES) for c in ("A100", "H100")}
        return sum(e for e, _ in found.values()), rates, {c: e for c, (_, e) in found.items()}

    return min(map(best, RATES), key=lambda own: own[0])[1:]


def summary(label, ratios):
    errors = [abs(ratio - 1) for ratio in ratios]
    within = sum(error <= 0.2 for error in errors)
    print(f"{label}: median error {median(errors):.1%}, {within} of {len(errors)} within 20%")


def main():
    found, cache = rows(), Path(sys.argv[1]) if sys.argv[1:] else None
    traces = pickle.loads(cache.read_bytes()) if cache and cache.exists() else []
    for row in found[len(traces) :]:
        traces.append((trace(row, 1), trace(row, 2)))
        if cache:
            cache.write_bytes(pickle.dumps(traces))
    for row, own in zip(found, traces, strict=True):
        row |= {"counts": counts_of(row, *own), "publisher": row["source"].split("/")[0][:16]}
        row |= {"mesh": Mesh(**mesh_of(row)), "hardware": hardware_of(row)}
    left_out = []
    for publisher in dict.fromkeys(row["publisher"] for row in found):
        rates, efficiencies = fitted([row for row in found if row["publisher"] != publisher])
        for row in (row for row in found if row["publisher"] == publisher):
            left_out.append(ratio(row, rates, efficiencies[row["gpu"][:4]]))
            job = f"{row['model']} on {row['gpus']} {row['gpu'][:9]} at {row['seq']}"
            print(f"{publisher:17} {job:46} {left_out[-1] - 1:+.0%}")
    summary("With its publisher left out", left_out)
    summary("As shipped", [ratio(row, FITTED, row["hardware"].efficiency) for row in found])
    print("Fitted to all rows:", *fitted(found))


if __name__ == "__main__":
    main()
