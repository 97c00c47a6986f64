"""The manual's YAML and Python work, and its links lead somewhere."""

import re
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import pytorch_lightning
import safetensors.torch
import torch
import transformers
import yaml
from torch import nn

import shardtrain
from tests import models
from tests.cli.jobs import Points, SelfFeeding
from tests.cli.support import train
from tests.docs.pages import FENCED, PAGES, blocks
from tests.dryrun.support import loader
from tests.experts.support import family
from tests.ranks import on_gloo
from tests.training import Task, quiet_trainer


def having(language, words, *, present=True):
    return [block for block in blocks(language) if (words in block.values[0]) == present]


class Everything(nn.Module):
    """Has each name that the manual's rules mention."""

    def __init__(self):
        super().__init__()
        self.llama = models.llama(num_attention_heads=4, num_key_value_heads=4)
        self.items, self.mixer = nn.Embedding(8, 4), nn.Linear(4, 4)

    def forward(self, ids):
        return self.llama(ids, labels=ids).loss + self.mixer(self.items(ids % 8)).square().mean()


@pytest.mark.parametrize("text", having("yaml", "defaults:", present=False))
def test_a_sharding_config_passes_a_dry_run(text):
    def task():
        if "expert" in text:
            return Task(family("mixtral"), models.labelled_loss)
        return Task(Everything(), nn.Module.__call__)

    report = shardtrain.dry_run(
        task,
        sharding=yaml.safe_load(text),
        world_size=2 if "shares" in text else 4,
        train_dataloaders=loader(models.tokens),
        check={"stages": ["numerics"], "steps": 1},
    )
    assert report.ok, report.problems or report.unchecked


@pytest.mark.slow
@pytest.mark.parametrize("text", having("yaml", "# recipes/"))
def test_a_recipe_trains(tmp_path, text):
    file = tmp_path / text.split()[1]
    file.parent.mkdir()
    file.write_text(text)
    assert "tensor 2" in train(tmp_path, f"recipe={file.stem}", "trainer.max_steps=2").stdout


class OfTheOtherPackage(pytorch_lightning.LightningModule):
    training_step = SelfFeeding.training_step
    configure_optimizers = SelfFeeding.configure_optimizers
    train_dataloader = SelfFeeding.train_dataloader

    def __init__(self):
        super().__init__()
        self.net = SelfFeeding().net


def run(text, **more):
    """With what the example leaves to its reader."""
    names = {
        "shardtrain": shardtrain,
        **{name: getattr(shardtrain, name) for name in shardtrain.__all__},
        "torch": torch,
        "safetensors": safetensors,
        "Trainer": lightning.Trainer,
        "ModelCheckpoint": lightning.pytorch.callbacks.ModelCheckpoint,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "model": OfTheOtherPackage() if "pytorch_lightning" in text else SelfFeeding(),
        "MyModule": SelfFeeding,
        "MyNetwork": SelfFeeding,
        "MyData": Points,
        **more,
    }
    exec(re.sub(r"devices=\d+", 'devices=2, accelerator="cpu", max_epochs=1', text), names)


def on_a_sharded_model(text):
    module = Task(models.llama(), models.labelled_loss)
    quiet_trainer(None).fit(module, loader(models.tokens, 1))
    run(text, self=SimpleNamespace(net=module.net), prompt=models.tokens()[:1, :2])
    weight = module.net.lm_head.weight.detach()
    torch.testing.assert_close(torch.trace(weight), weight[...].clone().diagonal().sum())


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(*block.values, id=block.id, marks=[pytest.mark.slow] * ("pretrained" in text))
        for block in having("python", "Fabric(", present=False)  # which tests/launch runs
        for text in block.values
    ],
)
@on_gloo
def test_python_runs(ranks, tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    Path("sharding.yaml").write_text("mesh: {replicate: 2}")
    safetensors.torch.save_file(SelfFeeding().state_dict(), "weights.safetensors")
    if "dry_run(" in text or "pretrained" in text:
        run(text)
    else:
        ranks.alone(2, on_a_sharded_model, text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = FENCED.sub("", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
