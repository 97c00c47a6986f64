"""What equals DDP on real ranks raises no alarm in a dry run."""

import pytest

from tests.dryrun.support import SPLIT_MLP, assert_passes, doubts, loader, numerics
from tests.habits import HABITS, reading, training


def checked(name, stages=("numerics",)):
    make, batch, arguments = HABITS[name]
    arguments = {key: value for key, value in arguments.items() if key != "steps"}
    return numerics(make, train_dataloaders=loader(batch), check={"stages": stages}, **arguments)


@pytest.mark.parametrize("name", [name for name in HABITS if name != "FunctionTransforms"])
def test_a_habit_passes(name):
    report = checked(name, ["capacity", "numerics"])
    assert (report.problems, report.ok) == ([], True), report.unchecked


@pytest.mark.parametrize(
    "make", [reading.PenaltyOverAllParameters, reading.GradientPenaltyOnInputs, training.Teacher]
)
def test_a_habit_passes_with_a_tensor_axis(make):
    assert_passes(numerics(make, SPLIT_MLP, 4))


def test_function_transforms_are_left_to_the_processes_stage():
    report = checked("FunctionTransforms")
    assert (report.problems, report.exit_status) == ([], 3)
    assert "The processes stage" in doubts(report)[0]


def test_a_parameter_group_that_no_new_start_has_is_pointed_out():
    assert "changes its optimizer's parameter groups" in doubts(checked("Unfreezing"))[0]
