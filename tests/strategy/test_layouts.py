"""Every spec and style gives the unsharded model's weights."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf
import yaml
from torch import nn

from tests import models
from tests.models import Stack, labelled_loss, squared, tokens, vectors
from tests.ranks import on_cpu_ranks, on_every_kind
from tests.simulation import assert_simulation_equals_unsharded, shard
from tests.training import Task, assert_equals_ddp, own_device, train, world_of

pytestmark = on_every_kind

MLP = {
    "in": {"match": "*.up", "parallel": "colwise"},
    "out": {"match": "*.down", "parallel": "rowwise"},
}


def preset(name, **mesh):
    path = Path(__file__).parents[2] / "configs" / "sharding" / f"{name}.yaml"
    return {**yaml.safe_load(path.read_text()), "mesh": mesh}


def stack():
    return Task(Stack(partial(models.Block, hidden=12)), squared)


def placements(shard_ranks):
    last = shard_ranks - 1
    boxes = [
        {"offsets": [0, 0], "sizes": [2, 4], "rank": last},
        {"offsets": [0, 4], "sizes": [2, 2], "rank": 0},
        {"offsets": [2, 0], "sizes": [4, 6], "rank": last},
    ]
    return {
        "rows": {"match": "*.blocks.0", "spec": "chunk", "shares": [3, *[1] * last]},
        "columns": {
            "match": "*.blocks.1",
            "spec": "chunk",
            "dim": -1,
            "ranks": [*range(last, -1, -1)][:2],
        },
        "whole": {"match": "*.blocks.2", "spec": "whole"},
        "boxes": {"match": "*.first.weight", "spec": "enumerable", "shards": boxes},
        "norms": {"match": "*.norm", "spec": "replicate"},
    }


def mixed(mesh):
    return {"mesh": mesh, "rules": {**placements(mesh["shard"]), **MLP}}


def every_spec_equals_ddp(mesh):
    shardings = [{**mixed(mesh), "collectives": kind} for kind in ("auto", "native")]
    assert_equals_ddp(
        stack, vectors, {"mesh": mesh, "rules": MLP}, *shardings, gradient_clip_val=0.3
    )


MESHES = [
    {"shard": 2},
    {"shard": 3},
    {"shard": 1, "tensor": 3},
    {"replicate": 2, "shard": 2},
    {"shard": 2, "tensor": 2},
    {"replicate": 2, "shard": 1, "tensor": 2},
]


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_every_spec_and_the_clipping_norm_equal_ddp_on_every_mesh(ranks, mesh):
    ranks(torch.tensor(list(mesh.values())).prod().item(), every_spec_equals_ddp, mesh)


def test_every_spec_equals_the_unsharded_model_on_three_simulated_axes():
    mesh = {"replicate": 2, "shard": 2, "tensor": 2}
    assert_simulation_equals_unsharded(stack, vectors, mixed(mesh), 8)


TRANSFORMERS = {
    "gpt2": (partial(models.gpt2, attn_pdrop=0), "gpt2"),
    "bert": (partial(models.bert, attention_probs_dropout_prob=0), "bert"),
    "llama": (partial(models.llama, attention_bias=True, mlp_bias=True), "llama"),
    "llama, tied": (partial(models.llama, tie_word_embeddings=True), "llama"),
    "llama's own plan": (models.llama, None),
    "llama's own plan, tied": (partial(models.llama, tie_word_embeddings=True), None),
    "qwen3's own plan, with per-head norms": (partial(models.causal, "qwen3"), None),
    "phi3's own plan, with fused weights": (partial(models.causal, "phi3"), None),
    "olmo2's own plan, with gathered heads": (partial(models.causal, "olmo2"), None),
}


def transformer(name, tensor):
    make, preset_name = TRANSFORMERS[name]
    sharding = preset(preset_name, tensor=tensor) if preset_name else {"mesh": {"tensor": tensor}}
    return lambda: Task(make(), labelled_loss), tokens, sharding


def transformer_equals_ddp(name, tensor):
    assert_equals_ddp(*transformer(name, tensor))


@pytest.mark.parametrize(
    ("name", "size", "tensor"),
    [
        *((name, 2, 2) for name in TRANSFORMERS),
        ("gpt2", 3, 3),
        ("bert", 3, 3),
        ("llama, tied", 4, 2),
    ],
)
def test_tensor_parallel_transformers_equal_ddp(ranks, name, size, tensor):
    ranks(size, transformer_equals_ddp, name, tensor)


def test_a_per_head_norm_equals_the_unsharded_one_on_simulated_ranks():
    assert_simulation_equals_unsharded(*transformer("qwen3's own plan, with per-head norms", 2), 4)


def adapters_equal_ddp():
    import peft

    def module():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return Task(peft.get_peft_model(models.llama(), config), labelled_loss)

    assert_equals_ddp(module, tokens, {"mesh": {"tensor": 2}})


def test_lora_adapters_on_tensor_parallel_layers_equal_ddp(ranks):
    ranks(2, adapters_equal_ddp)


def all_reduces_per_step(layers):
    sharding = preset("llama", tensor=2)
    world, net = world_of(sharding), models.llama(num_hidden_layers=layers)
    shard(net, sharding, world)
    torch.manual_seed(0)
    counts = [world.calls["all_reduce", "tensor"]]
    loss = labelled_loss(net, tokens().to(own_device()))
    counts.append(world.calls["all_reduce", "tensor"])
    loss.backward()
    return counts[1] - counts[0], world.calls["all_reduce", "tensor"] - counts[1]


def test_a_block_costs_two_all_reduces_each_way(ranks):
    one, two = (ranks(2, all_reduces_per_step, layers)[0] for layers in (2, 3))
    assert (two[0] - one[0], two[1] - one[1]) == (2, 2)


def bytes_held():
    rules = {"unequal": {"match": "*", "spec": "chunk", "shares": [3, 1]}}
    module = train(
        lambda: Task(Stack(partial(models.Block, hidden=400)), squared), vectors, {"rules": rules}
    )
    optimizer = module.trainer.optimizers[0]
    tensors = [t for p in module.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
    storages = [t.shard.local.untyped_storage() for t in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_memory_follows_the_shares(ranks):
    large, small = ranks(2, bytes_held)
    assert small / (large + small) == pytest.approx(0.25, abs=0.05)


class Recommender(nn.Module):
    def __init__(self, rows=23):
        super().__init__()
        self.items = nn.Embedding(rows, 6, padding_idx=2)
        self.history = nn.EmbeddingBag(rows, 6, mode="mean", padding_idx=1)
        self.weighted = nn.EmbeddingBag(rows, 6, mode="sum", include_last_offset=True)
        self.attention = nn.Linear(6, 1)
        self.tower = Stack(partial(models.Block, hidden=12), depth=2)

    def forward(self, ids):
        items = self.items(ids)
        weights = self.attention(items).flatten()
        bags = self.weighted(ids.flatten(), ids.new_tensor([0, 3, 3, 11, 20]), weights)
        return self.tower(items.sum(1) + self.history(ids) + bags + self.items(ids[:, 0]))


def recommender(mesh, rows=23):
    rules = {
        **MLP,
        "rows": {
            "match": "*.items",
            "spec": "chunk",
            "ranks": [1, 0],
            "shares": [1, 2],
            "lookup": True,
        },
        "even": {"match": "*.history", "spec": "chunk", "lookup": True},
        "whole": {"match": "*.weighted", "spec": "whole", "lookup": True},
    }
    return (
        lambda: Task(Recommender(rows), lambda net, ids: squared(net, ids) / 10),
        lambda: torch.randint(23, (4, 5)),
        {"mesh": mesh, "rules": rules},
    )


def lookups_equal_ddp(mesh):
    assert_equals_ddp(*recommender(mesh), gradient_clip_val=1.0)


@pytest.mark.parametrize(
    ("size", "mesh"), [(2, {}), (3, {}), (4, {"replicate": 2}), (4, {"tensor": 2})]
)
def test_lookup_tables_equal_ddp(ranks, size, mesh):
    ranks(size, lookups_equal_ddp, mesh)


def test_lookup_tables_equal_the_unsharded_ones_on_simulated_ranks():
    assert_simulation_equals_unsharded(*recommender({"replicate": 2, "tensor": 2}), 8)


def lookup_traffic(rows):
    module, batch, sharding = recommender({"replicate": 2}, rows)
    world, module = world_of(sharding), module()
    shard(module, sharding, world)
    before = world.bytes.total()
    module.training_step(batch().to(own_device()), 0).backward()
    with pytest.raises(IndexError, match=f"has {rows} rows"):
        module.net.items(torch.tensor([rows], device=own_device()))
    return world.bytes.total() - before


def test_lookup_traffic_does_not_grow_with_the_table(ranks):
    small, large = (max(ranks(4, lookup_traffic, rows)) for rows in (23, 230_000))
    assert large < 2 * small


def logits_differ_by(name, sharding):
    net = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    ids = torch.tensor([[15, 4000, 287, 262, 49000, 11, 30000]])
    with torch.no_grad():
        expected = net(ids).logits
        shard(Task(net, None), sharding, world_of(sharding))
        held = sum(shard.tensor.numel() for p in net.parameters() for shard in p.local_shards())
        assert held < 1.05 * net.num_parameters() / dist.get_world_size()
        return ((net(ids).logits - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sharding"),
    [
        ("distilbert/distilgpt2", preset("gpt2", tensor=2)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"mesh": {"tensor": 3}}),
    ],
)
@on_cpu_ranks
def test_pretrained_models_give_their_unsharded_logits(ranks, name, sharding):
    hf.AutoModelForCausalLM.from_pretrained(name)  # one download, not one per rank
    assert (
        max(ranks.alone(sharding["mesh"]["tensor"], logits_differ_by, name, sharding, timeout=240))
        < 1e-5
    )
