"""Lightning's own averaging callbacks."""

from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    StochasticWeightAveraging,
    WeightAveraging,
)

from shardtrain import deferred_init, full_state_dict
from shardtrain.tensor.sharded import Sharded
from tests.checkpoint.support import stored_weights
from tests.models import classifier_loss, conv_net, images
from tests.strategy.test_lifecycle import Evaluated
from tests.training import batches, quiet_trainer

CALLBACKS = {
    "mean": lambda: WeightAveraging(use_buffers=False),
    "ema": lambda: EMAWeightAveraging(decay=0.6),
    "ema on the host": lambda: EMAWeightAveraging(device="cpu", decay=0.6),
    "stochastic": lambda: StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1),
}


def fit(name, strategy, epochs, ckpt_path=None, save_to=None):
    torch.manual_seed(0)
    with nullcontext() if strategy == "ddp" else deferred_init():
        module = Evaluated(conv_net(), classifier_loss)
    callback, data = CALLBACKS[name](), batches(images, 2)
    if save_to:
        module.on_train_epoch_end = lambda: module.trainer.save_checkpoint(save_to)
    trainer = quiet_trainer(strategy, max_epochs=epochs, callbacks=[callback])
    trainer.fit(module, data, data, ckpt_path=ckpt_path)
    averages = list(callback._average_model.parameters())
    assert strategy == "ddp" or all(isinstance(average, Sharded) for average in averages)
    return full_state_dict(module), trainer.callback_metrics["loss"]


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("sharding", [None, {"gather_for_eval": True}])
def test_the_average_is_sharded_and_equals_ddps(ranks, name, sharding):
    expected, found = (ranks(2, fit, name, strategy, 3)[0] for strategy in ("ddp", sharding))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_checkpoint_holds_the_average_and_resumes_both_models(ranks, tmp_path):
    average, _ = ranks(2, fit, "ema", None, 1, save_to=tmp_path / "a.ckpt")[0]
    torch.testing.assert_close(stored_weights(tmp_path / "a.ckpt")[1], average, rtol=0, atol=0)
    resumed = ranks(2, fit, "ema", {"units": "net.2"}, 3, ckpt_path=tmp_path / "a.ckpt")[0]
    torch.testing.assert_close(resumed, ranks(2, fit, "ema", "ddp", 3)[0], rtol=0, atol=1e-5)
