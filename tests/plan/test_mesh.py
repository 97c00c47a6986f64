"""What must still hold once an axis has been added."""

from dataclasses import fields
from typing import get_args

import pytest

from shardtrain.plan.config import load_config
from shardtrain.plan.mesh import AXES, SPANS, Axis, MeshSizes


def test_coordinates_sizes_and_roles_name_the_same_axes():
    assert tuple(field.name for field in fields(MeshSizes)) == AXES
    assert set(get_args(Axis)) == set(SPANS)
    # `Mesh.index` counts in the span's order, and a process group in the ranks'.
    assert all(span == tuple(axis for axis in AXES if axis in span) for span in SPANS.values())


@pytest.mark.parametrize("axis", AXES)
def test_each_axis_is_a_key_of_the_config_and_can_take_the_ranks_left(axis):
    others = {other: 2 for other in AXES if other != axis}
    mesh = load_config({"mesh": {axis: -1, **others}}).resolve_mesh(3 * 2 ** len(others))
    assert mesh.to_dict() == {axis: 3, **others}
    for role in SPANS:
        for group in mesh.groups(role):
            assert [mesh.index(mesh.coord(rank), role) for rank in group] == list(range(len(group)))
