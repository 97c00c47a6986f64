"""A checkpoint from any layout goes on in any other, to the unsharded model's numbers."""

import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard

from shardtrain import ShardedEMA, ShardingError, deferred_init, export, full_state_dict
from shardtrain.checkpoint.find import misfits, newest_checkpoint
from shardtrain.checkpoint.load import load
from shardtrain.checkpoint.save import save
from shardtrain.checkpoint.snapshot import take_snapshot
from shardtrain.comm.simulated import simulate
from shardtrain.plan.config import load_config
from shardtrain.tensor.sharded import Sharded
from tests import models
from tests.checkpoint.support import Job, assert_close, fit, stored_weights, unsharded
from tests.ranks import on_cpu_ranks
from tests.simulation import shard
from tests.training import Task, batches, quiet_trainer

BOXES = [
    {"offsets": [0, 0], "sizes": [5, 2], "rank": 0},
    {"offsets": [0, 2], "sizes": [5, 4], "rank": 2},
    {"offsets": [5, 0], "sizes": [7, 6], "rank": 0},
]
SPLIT = {
    "up": {"match": "*.up", "parallel": "colwise"},
    "down": {"match": "*.down", "parallel": "rowwise"},
    "words": {"match": "*.embed", "parallel": "vocab"},
}
PLACED = {
    "columns": {"match": "*.down.weight", "spec": "chunk", "dim": 1, "shares": [3, 1, 2]},
    "boxes": {"match": "*.up.weight", "spec": "enumerable", "shards": BOXES},
    "copies": {"match": "*.norm", "spec": "replicate"},
    "whole": {"match": ["*.late", "*.scale"], "spec": "whole", "ranks": [1]},
}
LAYOUTS = {
    "one rank": (1, None),
    "even": (2, None),
    "placed": (3, {"rules": PLACED}),
    "tensor and shard": (4, {"mesh": {"tensor": 2}, "rules": SPLIT}),
    "hybrid": (4, {"mesh": {"replicate": 2}}),
    "tensor": (3, {"mesh": {"tensor": 3}, "rules": SPLIT}),
}
NAMES = list(LAYOUTS)


@pytest.mark.parametrize(("first", "second"), list(pairwise([*NAMES, NAMES[0]])))
def test_one_layout_resumes_as_another(ranks, tmp_path, first, second):
    (size, sharding), path = LAYOUTS[first], tmp_path / "a.ckpt"
    ranks(size, fit, 2, sharding, save_to=path)
    size, sharding = LAYOUTS[second]
    expected = unsharded(6)
    for weights in ranks(size, fit, 6, sharding, ckpt_path=path, job={"seed": 1}):
        assert_close(weights, expected)


def test_default_checkpointing_resumes_on_more_ranks(ranks, tmp_path):
    ranks(2, fit, 2, enable_checkpointing=True, default_root_dir=tmp_path)
    path = newest_checkpoint(tmp_path / "checkpoints")
    assert path.endswith("epoch=0-step=2.ckpt")
    assert_close(ranks(3, fit, 6, ckpt_path=path, job={"seed": 1})[0], unsharded(6))


@pytest.mark.parametrize("optimizer", ["SGD", "NAdam", "Adafactor"])
def test_state_passes_from_one_process_through_shards_and_back(ranks, tmp_path, optimizer):
    plain, sharded, back = (tmp_path / f"{name}.ckpt" for name in ("plain", "sharded", "back"))
    job = {"optimizer": optimizer, "seed": 1}
    unsharded(2, Job(optimizer), save_to=plain)
    ranks(3, fit, 4, ckpt_path=plain, save_to=sharded, job=job)
    ranks(2, fit, 6, ckpt_path=sharded, save_to=sharded, job=job)
    export(sharded, back)
    assert_close(unsharded(8, Job(**job), ckpt_path=back), unsharded(8, Job(optimizer)))


def fit_fused(steps, sharding, **arguments):
    net = partial(models.gpt2, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    return _fit_task(net, models.labelled_loss, steps, sharding, **arguments)


def fit_table(steps, sharding, **arguments):
    return _fit_task(models.Recurrent, models.next_token_loss, steps, sharding, **arguments)


def _fit_task(net, loss, steps, sharding, ckpt_path=None, save_to=None):
    torch.manual_seed(ckpt_path is not None)
    module, trainer = Task(net(), loss), quiet_trainer(sharding, max_epochs=steps)
    trainer.fit(module, batches(models.tokens, 1, data_rank=0), ckpt_path=ckpt_path)
    if save_to:
        trainer.save_checkpoint(save_to)
    return full_state_dict(module)


def test_fused_weights_and_lookup_tables_resume_in_other_layouts(ranks, tmp_path):
    fused = yaml.safe_load((Path(__file__).parents[2] / "configs/sharding/gpt2.yaml").read_text())
    table = {"rules": {"table": {"match": "*.embed", "spec": "chunk", "lookup": True}}}
    for run, sharding in ((fit_fused, fused), (fit_table, table)):
        ranks(4, run, 1, sharding, save_to=tmp_path / "a.ckpt")
        ranks(3, run, 2, None, ckpt_path=tmp_path / "a.ckpt", save_to=tmp_path / "b.ckpt")
        resumed = ranks(2, run, 3, sharding, ckpt_path=tmp_path / "b.ckpt")[0]
        assert_close(resumed, ranks(1, run, 3, None)[0])


class Reordered(Job):
    def parameters(self):
        return reversed(list(super().parameters()))


class Regrouped(Job):
    def parameters(self):
        return (p for name, p in self.named_parameters() if name != "net.late.weight")


def resume_as(kind, path):
    module = kind(seed=1)
    try:
        quiet_trainer(None, max_epochs=3).fit(module, ckpt_path=path)
    except ShardingError as error:
        return str(error)
    return full_state_dict(module)


def test_optimizer_state_follows_names_and_not_coords(ranks, tmp_path):
    ranks(2, fit, 4, save_to=tmp_path / "a.ckpt")
    assert_close(ranks(2, resume_as, Reordered, tmp_path / "a.ckpt")[0], unsharded(6))
    for error in ranks(2, resume_as, Regrouped, tmp_path / "a.ckpt"):
        assert "They differ in net.late.weight" in error


class WithExtras(Job):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["extras"] = [("twice", {3: self.net.embed.weight.detach() * 2})]

    def on_load_checkpoint(self, checkpoint):
        self.extra = checkpoint["extras"][0][1][3]


def fit_with_extras(steps, **arguments):
    module, ema = WithExtras(), ShardedEMA(0.5)
    trainer = quiet_trainer(None, max_epochs=steps // 2, callbacks=[ema])
    trainer.fit(module, ckpt_path=arguments.get("ckpt_path"))
    trainer.save_checkpoint(arguments["save_to"])
    averages = {name: value[...] for name, value in ema.state_dict()["weights"].items()}
    extra = getattr(module, "extra", None)
    return averages, isinstance(extra, Sharded) and extra[...]


def test_sharded_tensors_anywhere_in_the_checkpoint_are_resharded(ranks, tmp_path):
    first, second = tmp_path / "a.ckpt", tmp_path / "b.ckpt"
    ranks(2, fit_with_extras, 2, save_to=first)
    averages, extra = ranks(3, fit_with_extras, 4, ckpt_path=first, save_to=second)[0]
    assert_close(extra, unsharded(2)["net.embed.weight"] * 2)
    expected = dict(Job().named_parameters())
    for step in range(1, 5):
        weights = unsharded(step)
        expected = {name: (value + weights[name]) / 2 for name, value in expected.items()}
    assert_close(averages, {name: expected[name] for name in averages})

    export(second, tmp_path / "ema.ckpt", ema=True)
    exported = torch.load(tmp_path / "ema.ckpt")["state_dict"]
    tied = {"net.head.weight": expected["net.embed.weight"], "net.calls": torch.tensor(4)}
    assert_close(dict(exported), {**expected, **tied})


def test_simulated_ranks_write_and_read_what_real_ones_do(ranks, tmp_path):
    expected = ranks(2, fit, 2, save_to=tmp_path / "real.ckpt")[0]
    sharding = {"mesh": {"replicate": 2, "tensor": 2}, "rules": SPLIT}
    module = Job(seed=1)
    with simulate(load_config(sharding).resolve_mesh(8)) as world:
        shard(module, sharding, world)
        module.load_state_dict(
            load(str(tmp_path / "real.ckpt"), module, world).checkpoint["state_dict"]
        )
        snapshot = take_snapshot(
            {"state_dict": module.state_dict(), "global_step": 2}, world, {}, {}
        )
        save(snapshot, str(tmp_path / "simulated.ckpt"), 0, world)
    torch.testing.assert_close(
        stored_weights(tmp_path / "simulated.ckpt")[1], expected, rtol=0, atol=0
    )


def load_into_fsdp2(path):
    module = Job(seed=1)
    del module.net.scale  # FSDP2 takes no scalar parameter
    fully_shard(module)
    state = {"state_dict": module.state_dict()}
    dcp.load(state, checkpoint_id=path)
    return {n: v.full_tensor() if v.ndim else v for n, v in state["state_dict"].items()}


@on_cpu_ranks
def test_plain_dcp_and_fsdp2_read_the_weights(ranks, tmp_path):
    path = tmp_path / "a.ckpt"
    expected = ranks(3, fit, 2, {"rules": PLACED}, save_to=path)[0]
    state = {"state_dict": Job(seed=1).state_dict()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=path)
    dcp_to_torch_save(path, tmp_path / "converted.pt")
    for weights in (state["state_dict"], torch.load(tmp_path / "converted.pt")["state_dict"]):
        torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=0)
    del expected["net.scale"]
    torch.testing.assert_close(ranks(2, load_into_fsdp2, path)[1], dict(expected), rtol=0, atol=0)


def test_no_file_names_this_package_as_code_and_copies_are_written_once(ranks, tmp_path):
    ranks(2, fit, 2, save_to=tmp_path / "a.ckpt")
    ranks(4, fit, 2, {"mesh": {"replicate": 2}}, save_to=tmp_path / "b.ckpt")
    metadata = [dcp.FileSystemReader(tmp_path / f"{n}.ckpt").read_metadata() for n in "ab"]
    places = [
        {(at.relative_path, at.offset) for key, at in one.storage_data.items() if key.offset}
        for one in metadata
    ]
    assert len(places[0]) == len(places[1])
    assert {name[:3] for name, _ in places[1]} == {"__0", "__1"}
    for file in (tmp_path / "b.ckpt").iterdir():
        assert b"cshardtrain" not in file.read_bytes()  # how pickle's protocol 2 imports


def predict_then_save(path, save_to):
    with torch.device("meta"):
        module = Predicting()
    trainer = quiet_trainer(None)
    trainer.predict(module, batches(lambda: torch.tensor([1, 2])), ckpt_path=path)
    trainer.save_checkpoint(save_to)
    return full_state_dict(module)


class Predicting(Job):
    def forward(self, ids):
        return self.net(ids)


def test_a_checkpoint_fills_a_meta_model_outside_of_fit(ranks, tmp_path):
    expected = ranks(2, fit, 2, save_to=tmp_path / "a.ckpt")[0]
    weights = ranks(3, predict_then_save, tmp_path / "a.ckpt", tmp_path / "b.ckpt")[0]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert misfits(tmp_path / "b.ckpt", Job()) == []


class Different(Job):
    def __init__(self, seed=0):
        super().__init__()
        self.net.unused = torch.nn.Linear(4, 3)


class Renamed(Job):
    def __init__(self, seed=0):
        super().__init__()
        self.net.spare = self.net._modules.pop("unused")


def test_a_checkpoint_that_does_not_fit_is_told_from_its_metadata(ranks, tmp_path):
    sharded, plain = tmp_path / "a.ckpt", tmp_path / "plain.ckpt"
    ranks(2, fit, 2, save_to=sharded)
    unsharded(2, save_to=plain)
    with deferred_init():
        fitting, different, renamed = Job(), Different(), Renamed()
    shape = "Of another shape: net.unused.weight is [3, 4], saved as [3, 2]."
    names = [
        "Missing from the checkpoint: net.spare.weight; net.spare.bias.",
        "Not in the model: net.unused.weight; net.unused.bias.",
    ]
    for path in (sharded, plain):
        assert [misfits(path, m) for m in (fitting, different, renamed)] == [[], [shape], names]
    assert "does not exist" in misfits(tmp_path / "none.ckpt", fitting)[0]
    assert all(shape in error for error in ranks(2, resume_as, Different, sharded))
    assert all(names[0] in error for error in ranks(2, resume_as, Renamed, sharded))


def test_the_checkpoint_of_the_first_release_still_resumes(ranks, tmp_path):
    """Two ranks saved `Job()` after two steps. Never write this folder anew."""
    path = shutil.copytree(Path(__file__).parent / "format-1.ckpt", tmp_path / "a.ckpt")
    export(path, tmp_path / "plain.ckpt")
    checkpoint = torch.load(tmp_path / "plain.ckpt")
    assert checkpoint["global_step"] == 2
    assert checkpoint["state_dict"]["net.scale"].item() == pytest.approx(1.4, abs=0.02)
    expected = unsharded(6, ckpt_path=tmp_path / "plain.ckpt")
    for size in (2, 3):
        assert_close(ranks(size, fit, 6, ckpt_path=path)[0], expected)
