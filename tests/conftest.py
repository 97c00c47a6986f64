import gc
import os
import tempfile
from contextlib import closing

import pytest
import torch

from tests.ranks import KINDS, ON_CUDA, Ranks
from tests.stand_in import build

torch.set_num_threads(1)  # as on the test ranks: kernels round differently with more


def pytest_addoption(parser):
    parser.addoption(
        "--ranks",
        choices=KINDS,
        default="gloo",
        help="what real ranks run on; any but gloo leaves out the tests that have none",
    )


def pytest_configure(config):
    if config.getoption("--ranks") == "stand-in":
        folder = tempfile.TemporaryDirectory(prefix="stand-in-")
        config.add_cleanup(folder.cleanup)
        os.environ.update(build.variables(folder.name, cards=16))


def pytest_collection_modifyitems(config, items):
    kind = config.getoption("--ranks")
    config.hook.pytest_deselected(items=[item for item in items if kind not in _kinds(item)])
    items[:] = [item for item in items if kind in _kinds(item)]


def pytest_collection_finish():
    gc.freeze()  # a collection that walks all that is imported takes longer than most tests


def _kinds(item):
    """Unless it is marked, a test with real ranks meets native collectives on CUDA ranks alone."""
    if mark := item.get_closest_marker("ranks"):
        return mark.args
    return ("gloo", *ON_CUDA) if "pools" in item.fixturenames else ("gloo",)


@pytest.fixture(scope="session")
def pools(pytestconfig):
    with closing(Ranks(pytestconfig.getoption("--ranks"))) as pools:
        yield pools


@pytest.fixture
def ranks(pools):
    yield pools
    pools.retire_crowded_pools()
