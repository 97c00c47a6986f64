"""Fabric scripts as their users start them, from the first rank to the program's end."""

import sys

import pytest
import safetensors.torch

from tests.cli.support import execute
from tests.docs.pages import blocks

pytestmark = pytest.mark.slow

(MANUALS,) = [block.values[0] for block in blocks("python") if "Fabric(" in block.values[0]]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
# Longer than a rank outlives one that it takes for failed.
LINGERING = """
if fabric.is_global_zero:
    __import__("time").sleep(7)
    print("rank 0 ends last")
"""


def script(folder, text, launcher=()):
    (folder / "loop.py").write_text(text)
    return [sys.executable, *launcher, "loop.py"]


def loss_in(output):
    return float(output.split("loss ")[1].split()[0])


def test_the_manuals_loop_learns_and_rank_0_may_outlast_the_others(tmp_path):
    printed = execute(script(tmp_path, MANUALS + LINGERING), tmp_path).stdout
    assert loss_in(printed) < 0.3  # it starts near 1
    assert "rank 0 ends last" in printed
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["2.weight"].shape == (8, 64)


def test_a_rank_that_raises_ends_one_that_is_busy_elsewhere(tmp_path):
    """Rank 0 is the one to raise, since Lightning itself watches the ranks that it has started."""
    fault = "    assert not fabric.is_global_zero, 'bad batch'\n    __import__('time').sleep(999)\n"
    text = MANUALS.replace("    if step % 2 == 0:", f"{fault}    if step % 2 == 0:")
    errors = execute(script(tmp_path, text), tmp_path, status=1).stderr
    assert "Rank 1 stops. Rank 0 failed with AssertionError: bad batch" in errors


def test_under_torchrun_a_last_save_that_fails_in_the_background_fails_the_job(tmp_path):
    text = MANUALS.partition("fabric.save")[0].replace("Strategy()", "Strategy(async_save=True)")
    text += "fabric.save('loop.py/last.ckpt', {'model': model})\n"
    ended = execute(script(tmp_path, text, TORCHRUN), tmp_path, status=1)
    assert loss_in(ended.stdout) < 0.3
    assert "Saving loop.py/last.ckpt failed" in ended.stderr
