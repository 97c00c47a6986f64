import pytest
import torch

from tests.ranks import Ranks

torch.set_num_threads(1)  # as on the test ranks: kernels round differently with more


@pytest.fixture(scope="session")
def ranks():
    pools = Ranks()
    yield pools
    pools.close()
