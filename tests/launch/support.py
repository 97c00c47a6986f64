import pytest
import torch

from tests.cli.support import ROOT, SGD, TINY, column, weights

LAUNCH = ROOT / "launch"
JOB = [*TINY, *SGD, "trainer.max_steps=8"]
AWKWARD = """it's a "run" [1] $HOME;*"""


def assert_ends_like(run_dir, unbroken):
    torch.testing.assert_close(weights(run_dir), weights(unbroken), rtol=0, atol=1e-5)
    steps, losses = zip(*column(run_dir, "train/loss"), strict=True)
    assert steps == tuple(range(8))
    assert losses == pytest.approx([loss for _, loss in column(unbroken, "train/loss")], abs=1e-5)
