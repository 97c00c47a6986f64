"""In half and mixed precision, a pipeline's numbers are those of DDP."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from shardtrain import full_state_dict
from tests.models import vectors
from tests.pipeline.support import INTERLEAVED, TWO, WINDOWS, Stepping, squared
from tests.training import (
    assert_equals_ddp,
    batches,
    ddp_state,
    own_device,
    quiet_trainer,
    train,
)


def in_bf16():
    make = partial(Stepping, squared)
    layouts = TWO, TWO | INTERLEAVED
    assert_equals_ddp(make, vectors, *layouts, precision="bf16-mixed", atol=1e-4, **WINDOWS)


def in_true_half_precision():
    make = partial(Stepping, squared)
    assert_equals_ddp(make, vectors, TWO, precision="16-true", atol=1e-3, **WINDOWS)


def with_a_loss_scaler():
    """The first scale overflows, so that every stage must skip a step."""

    def run(function, *strategy):
        kind = own_device().type
        scaler = torch.amp.GradScaler(kind, init_scale=2.0**19, backoff_factor=2.0**-9)
        plugins = MixedPrecision("16-mixed", kind, scaler)
        make = partial(Stepping, squared)
        result = function(make, vectors, *strategy, tensor=2, plugins=plugins, **WINDOWS)
        assert scaler.get_scale() == 2.0**10
        return result

    expected = run(ddp_state)
    for sharding in (TWO, TWO | INTERLEAVED):
        found = full_state_dict(run(train, sharding))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


class InHalves(Stepping):
    def forward(self, x):
        output = super().forward(x)
        return [(output + x[:, start:][:, :3].half()).half() for start in (0, 3)]

    def predict_step(self, x, batch_idx):
        return self(x)


def with_a_type_that_autocast_would_not_join():
    def predicted(strategy):
        torch.manual_seed(0)
        trainer = quiet_trainer(strategy, precision="bf16-mixed")
        return trainer.predict(InHalves(None), batches(vectors, 2, 0))

    torch.testing.assert_close(predicted(TWO), predicted(DDPStrategy()))


@pytest.mark.parametrize(
    "job",
    [in_bf16, in_true_half_precision, with_a_loss_scaler, with_a_type_that_autocast_would_not_join],
)
def test_mixed_precision(ranks, job):
    ranks(2, job)
