"""Every view operation of torch's, through forward, release and backward."""

import pytest
import torch
from torch import nn

from tests.models import Stack
from tests.simulation import shard
from tests.tensor.support import assert_same, plain
from tests.training import noting, own_device, world_of

aten = torch.ops.aten
# Of a weight of shape (4, 6, 2).
VIEWS = {
    "_conj": lambda w: aten._conj(w.view(4, 6, 2)) if w.is_complex() else w[...],
    "_neg_view": torch._neg_view,
    "_reshape_alias": lambda w: aten._reshape_alias(w, (24, 2), (2, 1)),
    "adjoint": torch.adjoint,
    "alias": aten.alias,
    "as_strided": lambda w: w.as_strided((3, 3), (5, 1)),
    "broadcast_to": lambda w: w[:1].broadcast_to(3, 6, 2),
    "chunk": lambda w: w.chunk(2, 1)[1],
    "conj": torch.conj,
    "contiguous": lambda w: w[1:].contiguous(),
    "detach": lambda w: w[1:].detach(),
    "diagonal": lambda w: w.diagonal(1),
    "dsplit": lambda w: w.dsplit(2)[1],
    "expand": lambda w: w[:, 2:3].expand(4, 5, 2),
    "expand_as": lambda w: w[1].expand_as(w) + w.expand_as(w),
    "flatten": torch.flatten,
    "hsplit": lambda w: w.hsplit(3)[2],
    "imag": lambda w: _complex(w).imag + _complex(w).conj().imag,
    "linalg_diagonal": torch.linalg.diagonal,
    "mH": lambda w: _complex(w).mH,
    "mT": lambda w: w.mT,
    "matrix_H": lambda w: _complex(w)[1:].flatten(1).H,
    "moveaxis": lambda w: w.moveaxis(0, 2),
    "movedim": lambda w: w.movedim(2, 0),
    "narrow": lambda w: w.narrow(1, 2, 3),
    "numpy_T": lambda w: w[1].T,
    "permute": lambda w: w.permute(2, 0, 1),
    "positive": lambda w: +w[2],
    "ravel": torch.ravel,
    "real": lambda w: _complex(w)[1:].real,
    "reshape": lambda w: w.reshape(8, 6),
    "reshape_as": lambda w: w.reshape_as(torch.empty(3, 16)),
    "resolve_conj": lambda w: w[1].resolve_conj(),
    "resolve_neg": lambda w: w[1].resolve_neg(),
    "select": lambda w: w.select(1, 3),
    "slice": lambda w: w[1:, ::2],
    "slice_inverse": lambda w: aten.slice_inverse(w.detach()[1:3], w.detach()[...], 0, 1, 3),
    "split": lambda w: w.split(3)[1],
    "split_with_sizes": lambda w: w.split_with_sizes([1, 5], 1)[1],
    "squeeze": lambda w: w[1:2].squeeze(),
    "swapaxes": lambda w: w.swapaxes(0, 2),
    "swapdims": lambda w: w.swapdims(0, 1),
    "t": lambda w: w[2].t(),
    "tensor_split": lambda w: w.tensor_split(4, 1)[2],
    "to": lambda w: w[1].to(w.dtype),
    "transpose": lambda w: w.transpose(1, 2),
    "unbind": lambda w: w.unbind(2)[1],
    "unflatten": lambda w: w.unflatten(1, (2, 3)),
    "unfold": lambda w: w.unfold(1, 3, 2),
    "unsqueeze": lambda w: w.unsqueeze(1),
    "view": lambda w: w[1:].view(-1, 3),
    "view.dtype": lambda w: w[1:].view(torch.float32 if w.is_complex() else torch.complex64),
    "view_as": lambda w: w.view_as(w),
    "view_as_complex": lambda w: _complex(w)[1:],
    "view_as_real": lambda w: torch.view_as_real(_complex(w))[1:],
    "vsplit": lambda w: w.vsplit(2)[1],
    "imag of conj": lambda w: _complex(w).conj().imag,
    "imag alone": lambda w: _complex(w).imag,
}
# For sparse, nested or pinned tensors, forward-mode gradients, or torch's own use.
NOT_FOR_WEIGHTS = ("_autocast_", "_fw_", "_make_dual", "_unpack_dual", "_nested_", "_sparse_")
NOT_FOR_WEIGHTS += ("_test_", "indices", "values", "coalesce", "lift_fresh", "pin_memory")


def _complex(weight):
    return weight if weight.is_complex() else torch.view_as_complex(weight)


def test_the_list_is_torchs_whole_list():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    parts = ([*name.split("."), "default"] for space, _, name in names if space == "aten")
    views = {name for name, form, *_ in parts if getattr(getattr(aten, name), form).is_view}
    assert {name for name in views if not any(n in name for n in NOT_FOR_WEIGHTS)} <= VIEWS.keys()


class Viewing(nn.Module):
    def __init__(self, view, dtype):
        super().__init__()
        self.before = nn.Parameter(plain(1, 3))  # so that the weight lies at an offset
        values = torch.complex(plain(2, (4, 6, 2)), plain(3, (4, 6, 2)))
        self.weight = nn.Parameter(values if dtype.is_complex else values.real.clone())
        self.view = view

    def forward(self, x):
        # Saved for the gradient of x, which is wrong if the view comes back as anything else.
        product = self.view(self.weight) * (x * self.before.sum() * (1 + 2j))
        return (product.real + 2 * product.imag).sin().mean()


def views_give_the_plain_gradients(dtype, outside_unit):
    for name, view in VIEWS.items():
        results = []
        for is_sharded in (False, True):
            net = Stack(lambda view=view: Viewing(view, dtype)).blocks
            if is_sharded:
                shard(nn.Sequential(net), {"units": "0.*"}, world_of())
            x = start = torch.tensor(0.7, device=own_device(), requires_grad=True)
            with noting(name):
                for block in net:
                    x = block.forward(x) if outside_unit else block(x)
                x.backward()
            results.append([start.grad, *(p.grad for p in net.parameters())])
        for expected, found in zip(*results, strict=True):
            with noting(name):
                assert_same(found, expected)


@pytest.mark.parametrize("outside_unit", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_saved_view_comes_back_with_its_type_and_flags(ranks, dtype, outside_unit):
    ranks(2, views_give_the_plain_gradients, dtype, outside_unit)
