import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    pools = Ranks()
    yield pools
    pools.close()
