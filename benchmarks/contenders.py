"""One transformers Llama, trained through Lightning's Trainer by each contender."""

from dataclasses import dataclass
from itertools import pairwise

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from shardtrain import ShardedStrategy

VOCABULARY, BATCH = 4096, 2
COLUMNS = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
]
ONE_BATCH = ("TP", "SP", "CP")  # in the names of contenders whose ranks read the same
ROWS = ["self_attn.o_proj", "mlp.down_proj"]


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    tokens: int
    words: int = VOCABULARY

    def __str__(self):
        return f"width {self.width}, {self.layers} layers, {self.tokens} tokens"


LARGE = Size(1024, 16, 64)  # 197M parameters


class Llama(pl.LightningModule):
    def __init__(self, size):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=size.words,
            hidden_size=size.width,
            intermediate_size=int(2.75 * size.width),
            num_hidden_layers=size.layers,
            num_attention_heads=8,
            num_key_value_heads=4,
            max_position_embeddings=max(size.tokens, 2048),
            use_cache=False,
        )
        self.net = transformers.LlamaForCausalLM(config)

    def training_step(self, ids, batch_idx):
        return self.net(input_ids=ids, labels=ids).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


class FullySharded(Llama):
    """As torchtitan sets it up: the last block and the root stay whole for their backward."""

    prefetch = False

    def configure_model(self):
        mesh, blocks = self.device_mesh["data_parallel"], list(self.net.model.layers)
        options = {"mesh": mesh}
        if self.trainer.precision == "bf16-mixed":
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for block in blocks:
            fully_shard(block, **options, reshard_after_forward=block is not blocks[-1])
        fully_shard(self.net, **options, reshard_after_forward=False)
        for block, following in pairwise(blocks) if self.prefetch else ():
            block.set_modules_to_forward_prefetch([following])
            following.set_modules_to_backward_prefetch([block])


class FullyShardedPrefetching(FullySharded):
    prefetch = True


class FullyShardedCompiled(FullySharded):
    def configure_model(self):
        for block in self.net.model.layers:
            block.compile()
        super().configure_model()


class ContextParallel(FullySharded):
    def __init__(self, size):
        from benchmarks.ring import loss_in_a_ring

        super().__init__(size)
        self.net.set_attn_implementation("ring")
        self._loss = loss_in_a_ring

    def training_step(self, ids, batch_idx):
        """It returns the value of the whole loss, with the gradient of this rank's share."""
        own = self._loss(self.net, ids)
        return own - own.detach() + self.trainer.strategy.reduce(own.detach().clone())


class TensorParallel(Llama):
    def configure_model(self):
        styles = {name: ColwiseParallel() for name in COLUMNS} | {
            name: RowwiseParallel() for name in ROWS
        }
        for block in self.net.model.layers:
            parallelize_module(block, self.device_mesh["tensor_parallel"], styles)

    def configure_optimizers(self):
        """A fused step cannot take DTensors and plain tensors in one list."""
        kinds = {}
        for parameter in self.parameters():
            kinds.setdefault(type(parameter), []).append(parameter)
        return torch.optim.AdamW(
            [{"params": group} for group in kinds.values()], lr=1e-4, fused=True
        )


class SequenceAndLossParallel(TensorParallel):
    """As torchtitan sets it up."""

    def configure_model(self):
        mesh, split, whole = self.device_mesh["tensor_parallel"], Shard(1), Replicate()
        styles = {name: ColwiseParallel() for name in COLUMNS}
        styles |= {name: RowwiseParallel(output_layouts=split) for name in ROWS}
        styles |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], SequenceParallel())
        styles["mlp"] = PrepareModuleInput(input_layouts=split, desired_input_layouts=whole)
        styles["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": split},
            desired_input_kwarg_layouts={"hidden_states": whole},
        )
        for block in self.net.model.layers:
            parallelize_module(block, mesh, styles)
        outside = {
            "model.embed_tokens": RowwiseParallel(input_layouts=whole, output_layouts=split),
            "model.norm": SequenceParallel(),
            "lm_head": ColwiseParallel(input_layouts=split, use_local_output=False),
        }
        parallelize_module(self.net, mesh, outside)

    def on_train_start(self):
        self._context = loss_parallel()
        self._context.__enter__()

    def training_step(self, ids, batch_idx):
        """By hand, since transformers would take a rank's part of the positions for all."""
        model = self.net.model
        x = model.embed_tokens(ids)
        tables = model.rotary_emb(x, torch.arange(ids.shape[1], device=ids.device)[None])
        for block in model.layers:
            x = block(x, position_embeddings=tables)
        return self.net.loss_function(
            self.net.lm_head(model.norm(x)), ids, self.net.vocab_size
        ).to_local()


def contender(name, ranks):
    """Its module class and its strategy."""
    rules = {
        "columns": {"match": [f"*.{name}" for name in COLUMNS], "parallel": "colwise"},
        "rows": {"match": [f"*.{name}" for name in ROWS], "parallel": "rowwise"},
    }
    tensor_parallel = {"mesh": {"tensor": ranks}, "rules": rules, "tp_plan": False}
    native, chunked = {"collectives": "native"}, {"chunked_loss": True}
    words = {"words": {"match": ["*.embed_tokens", "*.lm_head"], "parallel": "vocab"}}
    context = chunked | {"mesh": {"context": ranks}}
    # So that no gathered weights are taken for activations.
    whole = {"rules": {"all": {"match": "*", "spec": "replicate"}}}
    split_words = tensor_parallel | chunked | {"rules": rules | words}
    sequence = split_words | {"sequence_parallel": True}
    return {
        "FSDP2": lambda: (FullySharded, ModelParallelStrategy(ranks, 1)),
        "FSDP2, prefetching": lambda: (FullyShardedPrefetching, ModelParallelStrategy(ranks, 1)),
        "FSDP2, compiled": lambda: (FullyShardedCompiled, ModelParallelStrategy(ranks, 1)),
        "unsharded": lambda: (Llama, SingleDeviceStrategy()),
        "DDP": lambda: (Llama, DDPStrategy(gradient_as_bucket_view=True)),
        "shardtrain": lambda: (Llama, ShardedStrategy()),
        "shardtrain, native": lambda: (Llama, ShardedStrategy(native)),
        "shardtrain, compiled": lambda: (Llama, ShardedStrategy(native | {"compile": True})),
        "DTensor TP": lambda: (TensorParallel, ModelParallelStrategy(1, ranks)),
        "shardtrain TP": lambda: (Llama, ShardedStrategy(tensor_parallel)),
        "shardtrain, native TP": lambda: (Llama, ShardedStrategy(tensor_parallel | native)),
        "DTensor SP": lambda: (SequenceAndLossParallel, ModelParallelStrategy(1, ranks)),
        "shardtrain, chunked": lambda: (Llama, ShardedStrategy(chunked)),
        "shardtrain TP, chunked": lambda: (Llama, ShardedStrategy(split_words)),
        "shardtrain SP": lambda: (Llama, ShardedStrategy(sequence)),
        "shardtrain, native SP": lambda: (Llama, ShardedStrategy(sequence | native)),
        "shardtrain CP, whole weights": lambda: (Llama, ShardedStrategy(context | whole)),
        "FSDP2 with ring CP": lambda: (ContextParallel, ModelParallelStrategy(ranks, 1)),
        "shardtrain CP": lambda: (Llama, ShardedStrategy(context)),
        "shardtrain, native CP": lambda: (Llama, ShardedStrategy(context | native)),
    }[name]()


def highest(value):
    """Among the ranks."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


def quiet_trainer(strategy, device, callbacks, **arguments):
    return pl.Trainer(
        strategy=strategy,
        accelerator=device,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **{"devices": dist.get_world_size(), "max_epochs": 1, **arguments},
    )


def fit(name, size, steps, callbacks, device="cpu", ckpt_path=None, **arguments):
    ranks = dist.get_world_size()
    module, strategy = contender(name, ranks)
    generator = torch.Generator().manual_seed(
        0 if any(kind in name for kind in ONE_BATCH) else dist.get_rank()
    )
    batches = torch.randint(size.words, (steps, BATCH, size.tokens), generator=generator)
    trainer = quiet_trainer(strategy, device, callbacks, **arguments)
    trainer.fit(
        module(size), torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=ckpt_path
    )
    return trainer
