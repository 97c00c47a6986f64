import pytest

from tests.cli.support import train
from tests.launch.support import JOB


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The run folder of JOB under DDP, with nothing in its way."""
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, *JOB, "strategy=ddp", "trainer.devices=2", "run_dir=run")
    return folder / "run"
