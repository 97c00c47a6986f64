"""What `torch.nn.init` writes may differ between ranks. What the user writes may not."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.init import constant_, orthogonal_, sparse_, trunc_normal_, uniform_, zeros_

from shardtrain.errors import OutOfStepError
from shardtrain.tensor import write_check
from tests.tensor.support import Silence, assert_same, parameter, plain
from tests.training import world_of

INITIALISERS = [
    orthogonal_,
    lambda t: orthogonal_(t[1:4]),
    lambda t: sparse_(t, 0.5),
    lambda t: trunc_normal_(t, a=-0.5, b=0.5),
    lambda t: constant_(t, dist.get_rank()),
]


def initialisers_leave_nothing_to_check():
    p = parameter("uneven")
    for initialise in INITIALISERS:
        torch.manual_seed(dist.get_rank())
        initialise(p)
        with Silence():
            write_check.check(world_of())


def test_initialisers_that_were_imported_by_name_may_draw_differently_on_each_rank(ranks):
    ranks(3, initialisers_leave_nothing_to_check)


def the_same_write_by_hand_is_checked():
    p = parameter("uneven")
    with pytest.raises(RuntimeError, match="std"):
        sparse_(p, 0.5, std=-1)
    with torch.no_grad():
        p.view_as(plain()).copy_(orthogonal_(plain(dist.get_rank())) + dist.get_rank())
    with pytest.raises(OutOfStepError, match="different values into weight"):
        write_check.check(world_of())


def test_the_users_own_writes_are_checked_even_after_an_initialiser_has_failed(ranks):
    ranks(3, the_same_write_by_hand_is_checked)


def plain_tensors_are_initialised_as_before():
    def initialise(tensor: torch.Tensor):
        return constant_(zeros_(uniform_(tensor)), 2.0)

    parameter("uneven")
    compiled = torch.compile(initialise, backend="eager", fullgraph=True)
    for function in (initialise, compiled, torch.jit.script(initialise)):
        assert_same(function(torch.ones(3)), torch.full((3,), 2.0))


def test_initialisers_still_compile_and_script_beside_a_sharded_model(ranks):
    ranks(3, plain_tensors_are_initialised_as_before)
