import pytest

from shardtrain.dryrun import processes


@pytest.fixture
def simulator_only(monkeypatch):
    """For tests of the simulator's own findings, which real processes would replace."""

    def keep(job, check, divergence, simulated):
        assert "largest_errors" in simulated.facts, "the simulator compared nothing"
        return simulated

    monkeypatch.setattr(processes, "_take_over", keep)
