"""Peak private memory of a rank while a large model starts, against its share plus one unit.

    python -m benchmarks.startup [--ranks 4] [--layers 22] [--width 2048]

Linux only. Private memory is the kernel's RssAnon: pages of mapped weight files are left out,
since ranks share them and the kernel drops them at will.
"""

import argparse
import json
import logging
import os
import socket
import tempfile
import threading
import time
import warnings
from pathlib import Path

import lightning as L
import torch
import transformers
from safetensors.torch import save_file

from shardtrain import ShardedStrategy, deferred_init
from shardtrain.init import materialize

MIB = 2**20
WAYS = ("random", "pretrained")


class Job(L.LightningModule):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def private_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024


class Peak(threading.Thread):
    """The kernel keeps a high-water mark only of all resident pages, so we sample."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.before = self.highest = private_bytes()

    def run(self) -> None:
        while True:
            self.highest = max(self.highest, private_bytes())
            time.sleep(0.005)


def start(rank: int, ranks: int, port: int, way: str, folder: Path) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    model_class = transformers.LlamaForCausalLM  # imported before the baseline is taken
    trainer = L.Trainer(
        strategy=ShardedStrategy(),
        accelerator="cpu",
        devices=ranks,
        max_steps=0,
        barebones=True,
    )
    (peak := Peak()).start()
    began = time.perf_counter()
    with deferred_init():
        if way == "random":
            net = model_class(transformers.AutoConfig.from_pretrained(folder))
        else:
            net = model_class.from_pretrained(folder, dtype=torch.float32)
    trainer.fit(Job(net), [torch.zeros(1, 8, dtype=torch.long)])
    result = {
        "peak": peak.highest - peak.before,
        "kept": private_bytes() - peak.before,
        "seconds": time.perf_counter() - began,
    }
    (folder / f"{way}-{rank}.json").write_text(json.dumps(result))


def write_model(folder: Path, layers: int, width: int) -> tuple[int, int]:
    """Save a Llama in bfloat16. Returns its parameter count and that of its largest unit."""
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    config.save_pretrained(folder)
    with deferred_init():
        net = transformers.LlamaForCausalLM(config).bfloat16()
    state = {name: materialize(tensor) for name, tensor in net.state_dict().items()}
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    total = sum(parameter.numel() for parameter in net.parameters())
    block = sum(parameter.numel() for parameter in net.model.layers[0].parameters())
    return total, max(block, total - layers * block)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--width", type=int, default=2048)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, ranks = Path(name), options.ranks
        total, unit = write_model(folder, options.layers, options.width)
        whole, share, largest = (4 * count / MIB for count in (total, total / ranks, unit))
        print(f"{total / 1e9:.2f}B parameters in float32 on {ranks} ranks: whole {whole:.0f} MiB,")
        print(f"share {share:.0f} MiB, share plus the largest unit {share + largest:.0f} MiB")
        for way in WAYS:
            torch.multiprocessing.spawn(start, (ranks, free_port(), way, folder), nprocs=ranks)
            results = [json.loads(file.read_text()) for file in folder.glob(f"{way}-*.json")]
            worst = {key: max(result[key] for result in results) for key in results[0]}
            print(
                f"{way}: the worst rank peaks at {worst['peak'] / MIB:.0f} MiB, keeps "
                f"{worst['kept'] / MIB:.0f} MiB, and takes {worst['seconds']:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
