"""How soon a dry run gives its verdict, and how close its predicted peak is.

python -m benchmarks.dry_run [llama] [experts] [numerics] [peaks]
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]


def timed(label: str, overrides: str, status: int = 0) -> tuple[float, float]:
    """One whole command, imports included. CPU time and memory are of all its processes."""
    cpu: dict[int, float] = {}
    memory, start = 0, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, ROOT / "train.py", "dry_run=true", f"run_dir={folder}"]
        process = psutil.Popen([*command, *overrides.split()], stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                cpu |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
                memory = max(memory, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        if process.returncode != status:
            log.seek(0)
            sys.exit(f"{label}: exit status {process.returncode}\n{log.read()}")
    wall, total = time.perf_counter() - start, sum(cpu.values())
    print(f"{label:<44} {wall:6.1f} s {total:6.1f} s of CPU {memory / 2**30:5.2f} GiB", flush=True)
    return wall, total


def llama() -> None:
    job = "recipe=llama_70b check.memory=80GiB"
    timed("70B on 64 nodes fits", f"{job} check.stages=[plan,capacity]")
    timed("70B on 1 node is refused", f"{job} check.stages=[plan,capacity] trainer.num_nodes=1", 1)
    timed("70B on 64 nodes, with numerics", job)
    timed("405B on 2,048 nodes, with numerics", "recipe=llama_405b")


def experts() -> None:
    timed("Mixtral 8x7B on 8 nodes, with numerics", "recipe=mixtral")
    timed("DeepSeek-V3 on 256 nodes, with numerics", f"recipe={ROOT}/benchmarks/deepseek_v3.yaml")


def numerics() -> None:
    job = "trainer.devices=8 check.processes=8 check.timeout=300"
    simulated = timed("Default recipe on 8 simulated ranks", f"{job} check.stages=[numerics]")
    real = timed("Default recipe on 8 processes", f"{job} check.stages=[processes]")
    wall, cpu = (slow / fast for slow, fast in zip(real, simulated, strict=True))
    print(f"{wall:.1f} times sooner, with {cpu:.1f} times less CPU")


def peaks() -> None:
    """Against torch's profiler on two Gloo ranks."""
    import torch

    from tests import models
    from tests.dryrun import measuring
    from tests.ranks import Ranks

    images = partial(torch.randn, 16, 3, 32, 32)
    jobs = {
        "GPT": (measuring.gpt, measuring.tokens),
        "GPT, bf16-mixed": (measuring.gpt, measuring.tokens),
        "Llama": (measuring.llama, measuring.tokens),
        "BERT": (measuring.bert, measuring.tokens),
        "Convolutional net": (measuring.conv_net, images),
        "LSTM": (models.CASES["lstm"].module, measuring.tokens),
    }
    ranks = Ranks()
    try:
        for name, (make_module, make_batch) in jobs.items():
            precision = name.partition(", ")[2] or "32-true"
            predicted, real = measuring.predicted_and_real(
                ranks, make_module, make_batch, None, precision=precision
            )
            error = predicted["peak_bytes"] / real["peak_bytes"] - 1
            print(f"{name:<20} predicted peak is off by {error:+.1%}", flush=True)
    finally:
        ranks.close()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (llama, experts, numerics, peaks)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    for name in sys.argv[1:] or parts:
        parts[name]()
