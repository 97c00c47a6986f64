"""`make gpu-check`'s own logic."""

import re

import pytest

from benchmarks import gpu_check
from tests.cli.support import ROOT, environment, execute
from tests.ranks import on_stand_in
from tests.stand_in import build


@on_stand_in
@pytest.mark.timeout(600)
def test_it_fills_every_row_and_says_what_it_ran_on(tmp_path):
    env = environment(tmp_path, **{build.CARDS: "2"})
    execute(["make", "gpu-check", f"ARGS=--small --out {tmp_path}/report.md"], ROOT, env=env)
    rows = dict(re.findall(r"^\| (.*?) \| (.*) \|$", (tmp_path / "report.md").read_text(), re.M))
    assert rows["Cards"] == "2 x stand-in"
    assert rows["The GPU tests"].startswith("1 passed")
    assert rows["The demo on NCCL, in bf16-mixed"].endswith("in 20 steps")
    for name in ("Step", "Peak memory", "The dry run's peak", "FSDP2's step", "FSDP2's peak"):
        assert float(rows[name].split()[0]) > 0


def test_a_check_that_crashes_or_hangs_is_reported_and_the_rest_go_on(tmp_path):
    def crashes(bench):
        yield "First", "kept"
        bench.python("-c", "raise KeyError('the cause')")

    def hangs(bench):
        bench.python("-c", "import time; time.sleep(600)")

    def works(bench):
        return [("Last", bench.python("-c", "print(6 * 7)").strip())]

    assert not gpu_check.check({crashes: 60, hangs: 0.5, works: 60}, [], tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    for words in ("| First | kept |", "KeyError: 'the cause'", "out of time", "| Last | 42 |"):
        assert words in report
    assert sum(gpu_check.CHECKS.values()) < 600
