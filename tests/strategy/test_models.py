import pytest

from tests.models import CASES
from tests.training import assert_equals_ddp


def trains_like_ddp(name):
    case = CASES[name]
    shardings = [
        {"units": units, "collectives": collectives}
        for units in ("auto", case.units)
        for collectives in ("auto", "native")
    ]
    assert_equals_ddp(case.module, case.batch, *shardings)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("size", [2, 3])
def test_unchanged_models_train_to_ddps_weights(ranks, size, name):
    ranks(size, trains_like_ddp, name)
