"""What people do with a module once it has been trained."""

import argparse
import copy
import io

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from shardtrain import ShardingError, export, full_state_dict
from tests import models
from tests.models import Stack, labelled_loss, squared, tokens, vectors
from tests.strategy.test_layouts import preset
from tests.training import Task, batches, own_device, quiet_trainer, train

DDP = "ddp_find_unused_parameters_true"


def stack():
    net = Stack()
    parametrize.register_parametrization(net.first, "weight", nn.Tanh())
    parametrizations.weight_norm(net.blocks[2].up)
    return Task(net, squared)


def parametrized(net):
    parametrize.remove_parametrizations(net.first, "weight")
    parametrize.remove_parametrizations(net.blocks[2].up, "weight")
    parametrize.register_parametrization(net.blocks[0].up, "weight", nn.Tanh())
    parametrizations.weight_norm(net.blocks[1].down)
    parametrizations.spectral_norm(net.head)


def resized(net):
    for p in net.head.parameters():
        p.data = torch.cat([p.data, p.new_full((2, *p.shape[1:]), 0.3)])
    net.head.zero_grad()


def with_more_tokens(net):
    net.resize_token_embeddings(models.VOCABULARY + 3, mean_resizing=False)
    net.zero_grad()


def changed_between_fits(change):
    make, batch, sharding, tensor = stack, vectors, None, 1
    if change is with_more_tokens:
        make, batch = lambda: Task(models.llama(tie_word_embeddings=True), labelled_loss), tokens
        sharding, tensor = preset("llama", tensor=2), 2
    results = []
    for strategy in (DDP, sharding):
        module = train(make, batch, strategy, tensor=tensor).to(own_device())
        torch.manual_seed(3)
        change(module.net)
        data = batches(batch, 2, dist.get_rank() // tensor)
        with torch.no_grad():
            loss = module.training_step(next(iter(data)).to(own_device()), 0)
        quiet_trainer(strategy).fit(module, data)
        results.append((loss, full_state_dict(module)))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("change", [parametrized, resized, with_more_tokens])
def test_a_model_can_be_changed_between_fits(ranks, change):
    ranks(2, changed_between_fits, change)


def whole_modules_are_refused_with_a_cure():
    module = train(lambda: Task(Stack(), squared), vectors, {"activation_checkpointing": True})
    net, x = module.net, vectors().to(own_device())
    acts = [
        lambda part: torch.save(part, io.BytesIO()),
        lambda part: torch.export.export(part, (x,)),
    ]
    if hasattr(torch.jit, "script"):
        acts += [lambda part: torch.jit.trace(part, x)]
        with pytest.raises(ShardingError, match="full_state_dict"):
            torch.jit.script(net)
    for act in acts:
        for part in (net, net.blocks[0], net.blocks[0].up, copy.deepcopy(net)):
            with pytest.raises(ShardingError, match="full_state_dict"):
                act(part)
    whole = Stack()
    whole.load_state_dict(full_state_dict(net))
    torch.testing.assert_close(
        torch.export.export(whole, (x.cpu(),)).module()(x.cpu()), net(x).cpu()
    )


def test_pickling_and_tracing_say_what_to_do_and_that_works(ranks):
    ranks(2, whole_modules_are_refused_with_a_cure)


class Configured(Task):
    def __init__(self, cfg, args):
        super().__init__(Stack(depth=cfg.net.depth + cfg.net.extra[0].depth + args.depth), squared)
        self.save_hyperparameters()


def fit_configured(path):
    root = OmegaConf.create({"depth": 1, "cfg": {"net": {"depth": "${depth}", "items": 2}}})
    root.cfg.net.extra = [{"depth": 1}]
    module = train(lambda: Configured(root.cfg, argparse.Namespace(depth=1)), vectors, None)
    module.trainer.save_checkpoint(path)
    return full_state_dict(module)


def test_load_from_checkpoint_takes_the_folder_or_its_export_with_configs(ranks, tmp_path):
    expected = ranks(2, fit_configured, tmp_path / "a.ckpt")[0]
    export(tmp_path / "a.ckpt", tmp_path / "plain.ckpt")
    for name in ("plain.ckpt", "a.ckpt"):
        module = Configured.load_from_checkpoint(tmp_path / name, weights_only=True)
        torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
        assert dict(module.hparams.cfg["net"].items())["items"] == 2
    assert OmegaConf.is_dict(module.hparams.cfg)
    with pytest.raises(ShardingError, match="folder of checkpoints"):
        Configured.load_from_checkpoint(tmp_path)
