"""`save_pretrained` on every rank writes what it would for the unsharded model."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardtrain import ShardingError, full_state_dict, gathered
from tests import models
from tests.models import labelled_loss, tokens
from tests.ranks import on_cpu_ranks
from tests.training import Task, train


def adapted(kind, **options):
    import peft

    config = getattr(peft, kind)(task_type="CAUSAL_LM", **options)
    return Task(peft.get_peft_model(models.llama(), config), labelled_loss)


def adapted_without_embeddings():
    import peft
    import transformers

    config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[4], depths=[1])
    base = transformers.ConvNextForImageClassification(config)
    net = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["pwconv1"]))
    return Task(net, lambda net, x: net(x).logits.square().mean())


def unet():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    net = diffusers.UNet2DModel(4, **blocks, block_out_channels=[8], norm_num_groups=2)
    return Task(net, lambda net, x: net(x, 1).sample.square().mean())


JOBS = {
    "transformers": (lambda: Task(models.llama(tie_word_embeddings=True), labelled_loss), tokens),
    "experts": (models.CASES["mixtral"].module, tokens),
    "lora": (lambda: adapted("LoraConfig", r=2, modules_to_save=["lm_head"]), tokens),
    "prompt": (lambda: adapted("PromptTuningConfig", num_virtual_tokens=2), tokens),
    "lora on images": (adapted_without_embeddings, lambda: torch.randn(1, 3, 8, 8)),
    "diffusers": (unet, lambda: torch.randn(1, 3, 4, 4)),
}


def files_in(folder):
    return {
        file.name: load_file(file) if file.suffix == ".safetensors" else file.read_bytes()
        for file in folder.iterdir()
    }


def assert_same_files(found, expected):
    found, expected = files_in(found), files_in(expected)
    assert found.keys() == expected.keys() and any(isinstance(v, dict) for v in found.values())
    for name, content in expected.items():
        if isinstance(content, dict):
            torch.testing.assert_close(found[name], content, rtol=0, atol=0)
        else:
            assert found[name] == content, name


def saves_like_the_unsharded_model(name, folder):
    tensor = 2 if name == "transformers" else 1
    net = train(*JOBS[name], {"mesh": {"tensor": tensor}}, tensor=tensor, steps=1).net
    net.save_pretrained(folder / "found")
    assert list((folder / "found").glob("*.safetensors")), "they are there on return"
    whole = JOBS[name][0]().net
    whole.load_state_dict(full_state_dict(net))
    if dist.get_rank() == 0:
        whole.save_pretrained(folder / "expected")


@pytest.mark.parametrize("name", JOBS)
def test_the_files_are_the_unsharded_models(ranks, name, tmp_path):
    ranks(2, saves_like_the_unsharded_model, name, tmp_path)
    assert_same_files(tmp_path / "found", tmp_path / "expected")


def saves_in_other_ways(folder):
    net, first = train(*JOBS["transformers"], None, steps=1).net, dist.get_rank() == 0
    net.save_pretrained(folder / "flagged", is_main_process=first, state_dict=net.state_dict())
    state = full_state_dict(net)
    if first:
        net.save_pretrained(folder / "given", state_dict=state)
    with gathered(net):
        if first:
            net.save_pretrained(folder / "gathered")
    with pytest.raises(NotADirectoryError if first else ShardingError):
        net.save_pretrained(folder / "given" / "config.json" / "inside")


def saves_on_one_rank(folder):
    net, first = train(*JOBS["transformers"], None, steps=1).net, dist.get_rank() == 0
    with pytest.raises(ShardingError, match="Call save_pretrained on every rank"):
        net.save_pretrained(folder / "alone") if first else full_state_dict(net)


def test_one_rank_saves_alone_only_from_whole_weights(ranks, tmp_path):
    ranks(2, saves_in_other_ways, tmp_path)
    for name in ("flagged", "gathered"):
        assert_same_files(tmp_path / name, tmp_path / "given")


@on_cpu_ranks  # on a card the other rank is stuck behind its gather, until its launcher ends it
def test_from_shards_that_is_an_error_with_the_cure(ranks, tmp_path):
    ranks.alone(2, saves_on_one_rank, tmp_path)
    assert not (tmp_path / "alone").exists()
