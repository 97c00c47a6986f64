"""Step time of expert parallelism, beside ZeRO-3 and transformers' own.

    python -m benchmarks.experts [--device cuda]

Times are medians, with quartiles. transformers' runs in a plain loop, with FSDP2 for the rest.
"""

import tempfile
from functools import partial
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

from benchmarks.contenders import BATCH, VOCABULARY, quiet_trainer
from benchmarks.turns import (
    WARM_UP,
    Stopwatch,
    command_line,
    in_turns,
    milliseconds,
    quartiles,
    ratios,
)
from shardtrain import ShardedStrategy

TOKENS, TIMED = 256, 10  # tokens of a rank
CONFIG = transformers.MixtralConfig(
    vocab_size=VOCABULARY,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    num_local_experts=32,
    num_experts_per_tok=2,
    use_cache=False,
)
OURS, ZERO, THEIRS = "expert", "ZeRO-3", "transformers"
NATIVE = {"collectives": "native"}


class Mixtral(pl.LightningModule):
    def __init__(self, folder, **options):
        super().__init__()
        self.net = transformers.MixtralForCausalLM.from_pretrained(folder, **options).train()

    def training_step(self, ids, batch_idx):
        return self.net(input_ids=ids, labels=ids).loss

    def configure_optimizers(self):
        """A fused step cannot take DTensors of two meshes in one list."""
        kinds = {}
        for parameter in self.parameters():
            kinds.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        return torch.optim.AdamW([{"params": own} for own in kinds.values()], lr=1e-4, fused=True)


def time_steps(folder, device, name, turns):
    transformers.utils.logging.disable_progress_bar()
    ranks, watch = dist.get_world_size(), Stopwatch(turns, 1)
    generator = torch.Generator().manual_seed(dist.get_rank())
    shape = WARM_UP + TIMED, BATCH, TOKENS // BATCH
    batches = torch.randint(VOCABULARY, shape, generator=generator)
    if name == THEIRS:
        layout = DistributedConfig(ep_size=ranks, fsdp_size=ranks)
        in_a_plain_loop(Mixtral(folder, distributed_config=layout), batches.to(device), watch)
    else:
        sharding = {"mesh": {"expert": ranks if name.startswith(OURS) else 1}}
        strategy = ShardedStrategy(sharding | (NATIVE if "native" in name else {}))
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        quiet_trainer(strategy, device, [watch]).fit(Mixtral(folder), loader)
    return watch.seconds, watch.losses


def in_a_plain_loop(module, batches, watch):
    optimizer = module.configure_optimizers()
    for number, batch in enumerate(batches):
        optimizer.zero_grad()
        (loss := module.training_step(batch, number)).backward()
        optimizer.step()
        progress = SimpleNamespace(is_last_batch=number == len(batches) - 1)
        watch.on_train_batch_end(progress, loss, {"loss": loss}, batch, number)


def main():
    options = command_line(__doc__)
    names = [OURS, f"{OURS}, native", ZERO, THEIRS]
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        transformers.MixtralForCausalLM(CONFIG).save_pretrained(folder)
        run = partial(time_steps, folder, options.device)
        found = in_turns(run, names, options.ranks, options.device)
    for name, (seconds, losses) in found.items():
        torch.testing.assert_close(losses, found[ZERO][1], rtol=1e-5, atol=0)
        print(f"{name:16} {milliseconds(seconds)}")
    for ours in names[:2]:
        for peer in names[2:]:
            print(f"{ours} over {peer}: {quartiles(ratios(found[peer][0], found[ours][0]), 'x')}")


if __name__ == "__main__":
    main()
