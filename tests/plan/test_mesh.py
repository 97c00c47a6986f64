"""What must still hold once an axis has been added."""

from dataclasses import fields
from typing import get_args

import pytest

from shardtrain.plan.config import load_config
from shardtrain.plan.mesh import AXES, SPANS, Axis, MeshSizes


def test_coordinates_sizes_and_roles_name_the_same_axes():
    assert tuple(field.name for field in fields(MeshSizes)) == (*AXES, "expert")
    assert set(get_args(Axis)) == set(SPANS)


@pytest.mark.parametrize("axis", AXES)
def test_each_axis_is_a_key_of_the_config_and_can_take_the_ranks_left(axis):
    others = {other: 2 for other in AXES if other != axis}
    sizes = {axis: -1, **others, "expert": 2}
    mesh = load_config({"mesh": sizes}).resolve_mesh(3 * 2 ** len(others))
    assert mesh.to_dict() == {**sizes, axis: 3}
    for role in SPANS:  # `Mesh.index` counts in the span's order, and a process group in the ranks'
        assert sorted(sum(mesh.groups(role), ())) == list(range(mesh.size()))
        for group in mesh.groups(role):
            assert [mesh.index(mesh.coord(rank), role) for rank in group] == list(range(len(group)))
