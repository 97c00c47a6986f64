"""The features under the dry run, Fabric and evaluation, and what they save."""

import gc
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch.utils._python_dispatch import TorchDispatchMode

from shardtrain import FabricStrategy, ShardingError, full_state_dict
from shardtrain.errors import ConfigError
from shardtrain.parallel.tensor.regather import Regather
from shardtrain.plan.build import make_plan
from shardtrain.plan.config import load_config
from tests import models
from tests.dryrun import measuring
from tests.dryrun.support import SPLIT_MLP, assert_passes, facts, loader, numerics
from tests.models import labelled_loss, tokens
from tests.pipeline.test_trainer import fit
from tests.sequence.support import CHUNKED, CONTEXT, SELECTIVE, SEQUENCE, WIDE, masked_loss
from tests.training import (
    Task,
    assert_equals_ddp,
    batches,
    ddp_state,
    own_device,
    quiet_trainer,
    sgd,
    train,
    world_of,
)

ON_GLOO = pytest.mark.ranks("gloo")


def llama(**options):
    return Task(models.llama(**WIDE | options), labelled_loss)


def test_the_dry_run_checks_all_of_them_together_with_dropout_in_attention():
    sharding = (
        CHUNKED | SELECTIVE | {"mesh": {"context": 2, "tensor": 2}, "sequence_parallel": True}
    )
    make = partial(llama, attention_dropout=0.2, num_hidden_layers=1)
    assert_passes(report := numerics(make, sharding, 8, train_dataloaders=loader(tokens)))
    assert facts(report)["mesh"]["context"] == 2 and facts(report)["checkpoint_round_trip"]


def long_llama():
    net = models.llama(hidden_size=96, intermediate_size=256, head_dim=8, use_cache=False)
    net.resize_token_embeddings(2000, mean_resizing=False)
    return Task(net, labelled_loss, measuring.adamw)


def long_tokens():
    return torch.randint(models.VOCABULARY, (1, 512))


@ON_GLOO
@pytest.mark.parametrize(
    "sharding", [CONTEXT | CHUNKED, SEQUENCE | CHUNKED | SELECTIVE], ids=["context", "sequence"]
)
def test_the_dry_run_counts_what_they_save(ranks, sharding):
    predicted, real = measuring.predicted_and_real(ranks, long_llama, long_tokens, sharding)
    assert predicted["peak_bytes"] == pytest.approx(real["peak_bytes"], rel=0.05)
    usual = facts(measuring.capacity(long_llama, data=loader(long_tokens)), "capacity")
    assert predicted["peak_bytes"] < 0.6 * usual["peak_bytes"]


class Counting(TorchDispatchMode):
    """Calls of attention's forward, and the most booleans that one storage has held."""

    attentions = largest_mask = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.attentions += "attention" in func.__name__ and "backward" not in func.__name__
        if type(result) is torch.Tensor and result.dtype == torch.bool:
            self.largest_mask = max(self.largest_mask, result.untyped_storage().nbytes())
        return result


def counts(sharding, make=llama, batch=tokens, steps=1):
    calls, before = world_of(sharding).calls, world_of(sharding).calls.copy()
    with Counting() as mode:
        train(make, batch, sharding, tensor=2, steps=steps)
    kinds = ("all_reduce", "tensor"), ("all_to_all", "context")
    return mode.attentions, sum((calls - before)[kind] for kind in kinds), mode.largest_mask


def of_the_second_step(sharding):
    one, two = counts(sharding), counts(sharding, steps=2)
    return two[0] - one[0], two[1] - one[1]


@ON_GLOO
@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"context": 2}], ids=str)
def test_a_selective_recompute_repeats_no_attention_and_no_collective(ranks, mesh):
    options = {}, SELECTIVE, {"activation_checkpointing": True}
    never, selective, always = (
        ranks(2, of_the_second_step, {"mesh": mesh} | own)[0] for own in options
    )
    assert selective == never and all(map(int.__lt__, never, always))


@ON_GLOO
def test_an_attention_makes_two_exchanges_each_way(ranks):
    attentions, exchanges, _ = ranks(2, counts, CONTEXT)[0]
    assert exchanges == 4 * attentions > 0


def gathers_begun_around_a_column_splits_backward():
    """A graph that outlives its backward keeps none of those inputs."""
    calls, found, products = world_of(SEQUENCE).calls, [], []

    def note(*gradients):
        found.append(calls["all_gather", "tensor"])

    class Noting(models.Block):
        def forward(self, x):
            hidden = self.up(self.norm(x))
            product = hidden._base.grad_fn
            product.register_prehook(note)
            product.register_hook(note)
            products.append(self.down(hidden.tanh()))
            return x + products[-1]

    def regathers_alive():
        gc.collect()
        return sum(type(one) is Regather for one in gc.get_objects())

    earlier = regathers_alive()
    make = lambda: Task(models.Stack(Noting, depth=1), models.squared)  # noqa: E731
    train(make, partial(torch.randn, 2, 4, 6), SPLIT_MLP | SEQUENCE, tensor=2, steps=1)
    assert products and regathers_alive() <= earlier
    return found


@ON_GLOO
def test_a_column_splits_input_is_gathered_again_behind_the_row_splits_backward(ranks):
    before, after = ranks(2, gathers_begun_around_a_column_splits_backward)[0]
    assert before == after


def test_the_first_selective_step_is_not_the_peak():
    """It has no optimizer state. The sum that ends a block is of no use to its recompute."""
    make = lambda: Task(models.Stack(depth=32), models.squared, measuring.adamw)  # noqa: E731
    data = loader(partial(torch.randn, 4096, 6))
    found = facts(measuring.capacity(make, SPLIT_MLP | SELECTIVE, data=data), "capacity")
    assert found["peak_parts"]["optimizer_state"] > 0


def windowed():
    return Task(models.causal("mistral", sliding_window=9), masked_loss)


def padded():
    return F.pad(torch.randint(3, models.VOCABULARY, (1, 60)), (0, 4))


@ON_GLOO
def test_no_rank_holds_a_whole_mask(ranks):
    assert ranks(2, counts, {"mesh": {"tensor": 2}}, windowed, padded)[0][2] == 64**2
    assert ranks(2, counts, CONTEXT, windowed, padded)[0][2] == 64**2 // 4


def dropped_by_head():
    def loss(net, ids):
        with net.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
            lambda _, inputs: seen.append(inputs[0].detach()[0, 0, ::4] == 0)
        ):
            return labelled_loss(net, ids)

    seen = []
    make = lambda: Task(models.llama(attention_dropout=0.5), loss)  # noqa: E731
    train(make, tokens, CONTEXT, tensor=2, steps=3)
    return torch.stack(seen).chunk(2, -1)


@ON_GLOO
def test_context_peers_drop_other_elements_of_their_heads(ranks):
    first_heads, last_heads = ranks(2, dropped_by_head)[0]
    assert 0.2 < first_heads.float().mean() < 0.8 and not first_heads.equal(last_heads)


MIXING = {
    "self_attn mixes positions with matmul": lambda: models.llama(attn_implementation="eager"),
    "mixer mixes positions with": lambda: models.causal("mamba"),
    r"conv mixes positions with conv1d": lambda: models.causal("lfm2", full_attn_idxs=[1]),
}


def mixes_positions():
    for words, net in MIXING.items():
        with pytest.raises(ShardingError, match=rf"layers\.0\.(conv\.)?{words}"):
            train(lambda net=net: Task(net(), labelled_loss), tokens, CONTEXT, tensor=2)
    # Its attention scales queries by their positions, which it counts from their number.
    options = {
        "no_rope_layers": [0, 0],
        "floor_scale": 2,
        "moe_layers": [],
        "intermediate_size_mlp": 36,
    }
    llama4 = partial(models.causal, "llama4_text", attn_scale=1.0, **options, **WIDE)
    assert_equals_ddp(lambda: Task(llama4(), labelled_loss), tokens, CONTEXT, steps=2)


@ON_GLOO
def test_a_model_that_mixes_positions_outside_attention_is_refused_or_exact(ranks):
    ranks(2, mixes_positions)


class Evaluating(Task):
    def validation_step(self, ids, batch_idx):
        logits = self.net(ids).logits
        self.log("accuracy", (logits.argmax(-1) == ids).float().mean())
        self.log("loss", F.cross_entropy(logits.mT, ids))

    def predict_step(self, ids, batch_idx):
        return self.net(ids).logits


def evaluates():
    def outcome(strategy):
        torch.manual_seed(0)
        module, trainer = Evaluating(llama().net, None), quiet_trainer(strategy)
        data, options = batches(tokens, 2, 0), {"max_new_tokens": 3, "do_sample": False}
        found = trainer.validate(module, data, verbose=False), trainer.predict(module, data)
        assert type(found[1][0]) is torch.Tensor
        prompt = torch.tensor([[5, 9, 4]], device=own_device())
        return *found, module.to(own_device()).net.generate(prompt, **options)

    expected = outcome(DDPStrategy())
    for sharding in (CONTEXT | CHUNKED, SEQUENCE | CHUNKED):
        torch.testing.assert_close(outcome(sharding), expected, rtol=1e-4, atol=1e-5)


def test_validation_prediction_and_generation(ranks):
    ranks(2, evaluates)


def with_fabric():
    def frozen_outside_blocks():
        module = llama()
        module.net.requires_grad_(False).model.layers.requires_grad_(True)
        return module

    for make in (llama, frozen_outside_blocks):
        expected = ddp_state(make, tokens, tensor=2)
        strategy = FabricStrategy(CONTEXT | CHUNKED)
        fabric = L.Fabric(accelerator=own_device().type, devices=2, strategy=strategy)
        fabric.launch()
        torch.manual_seed(dist.get_rank())
        module = make()
        net, optimizer = fabric.setup(module.net, sgd(module.parameters()))
        for ids in map(fabric.to_device, batches(tokens, 3, 0)):
            optimizer.zero_grad()
            logits = net(ids).logits
            fabric.backward(F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]))
            optimizer.step()
            assert not logits.state.family.is_whole
        torch.testing.assert_close(full_state_dict(module), expected, rtol=0, atol=1e-5)


@ON_GLOO
def test_a_fabric_loop(ranks):
    ranks(2, with_fabric)


def resumes_in_other_layouts(folder):
    expected = full_state_dict(fit(None, 3)[1])
    fit(CONTEXT | CHUNKED, 1)[0].save_checkpoint(folder / "context")
    fit(None, 2, folder / "context")[0].save_checkpoint(folder / "sharded")
    found = full_state_dict(fit(CONTEXT, 3, folder / "sharded")[1])
    for name in (name for name in expected if "c_attn.bias" not in name):  # noise, under Adam
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-5)


@ON_GLOO
def test_checkpoints_pass_between_context_and_shards(ranks, tmp_path):
    ranks(2, resumes_in_other_layouts, tmp_path)


@pytest.mark.parametrize(
    ("sharding", "words"), [(CONTEXT, "has no blocks"), (CHUNKED, "has no head")]
)
def test_a_model_with_nothing_to_split_is_told(sharding, words):
    config = load_config(sharding)
    with pytest.raises(ConfigError, match=words):
        make_plan(torch.nn.Conv1d(2, 2, 1), config, config.resolve_mesh(2))


class _Littering(Task):
    """Leaves its logits in a reference cycle, which only every other rank collects in time."""

    def training_step(self, ids, batch_idx):
        cycle = [output := self.net(input_ids=ids, labels=ids)]
        cycle.append(cycle)
        return output.loss

    def on_before_backward(self, loss):
        if self.global_rank % 2:
            gc.collect()


def _train_with_garbage():
    sharding = SEQUENCE | CHUNKED | {"mesh": {"pipeline": 2, "tensor": 2}}
    gc.disable()
    try:
        assert_equals_ddp(lambda: _Littering(models.llama(**WIDE), None), tokens, sharding)
    finally:
        gc.enable()


@ON_GLOO
def test_a_pipelines_peers_need_not_collect_their_garbage_at_the_same_time(ranks):
    ranks(4, _train_with_garbage)
