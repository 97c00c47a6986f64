"""Every route of the registry against plain torch, on three ranks and in every awkward layout."""

import copy
import operator
import pickle
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor

from shardtrain import ShardingError, gathered, replicated
from shardtrain.tensor.sharded import Sharded, whole_value
from tests.tensor.support import LAYOUTS, SHAPE, Silence, assert_same, like, parameter, plain
from tests.training import noting


def parameters_are_sharded_tensors_with_true_metadata(layout):
    p = parameter(layout)
    assert isinstance(p, ShardedTensor) and isinstance(p, nn.Parameter)
    covered = torch.zeros(SHAPE)
    for shard in p.metadata().shards_metadata:
        (row, column), (rows, columns) = shard.shard_offsets, shard.shard_sizes
        covered[row : row + rows, column : column + columns] += 1
    assert covered.eq(1).all()
    mine = [s for s in p.metadata().shards_metadata if s.placement.rank() == dist.get_rank()]
    assert [shard.metadata for shard in p.local_shards()] == mine
    for shard in p.local_shards():
        (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        assert torch.equal(shard.tensor, plain()[row : row + rows, column : column + columns])
    out = torch.empty_like(plain()) if dist.get_rank() == 0 else None
    p.gather(0, out)
    assert out is None or torch.equal(out, plain())


def properties_are_the_whole_tensors_and_need_no_other_rank(layout):
    p, expected = parameter(layout), nn.Parameter(plain())
    with Silence(), warnings.catch_warnings():
        warnings.simplefilter("error")
        for name in [
            "shape",
            "dtype",
            "device",
            "layout",
            "ndim",
            "is_meta",
            "is_cuda",
            "is_leaf",
            "requires_grad",
            "grad",
            "nbytes",
        ]:
            assert getattr(p, name) == getattr(expected, name), name
        for name in [
            "size",
            "dim",
            "numel",
            "stride",
            "element_size",
            "is_contiguous",
            "is_floating_point",
            "type",
            "__len__",
        ]:
            assert getattr(p, name)() == getattr(expected, name)(), name
        assert (
            torch.numel(p) == 35 and p.size(-1) == 7 and "[5, 7]" in repr(p) and f"{p}" == repr(p)
        )
        assert p.new_zeros(2).tolist() == [0, 0] and torch.randn_like(p).shape == SHAPE
        assert (
            torch.ones(2).double().type_as(p).dtype == torch.ones(2).double().to(p).dtype == p.dtype
        )
        assert p.data_ptr() == p.data.data_ptr() != p.detach().clone().data_ptr()
        assert p.requires_grad_(False) is p and not p.requires_grad
        assert p.to("meta").is_meta


ARITHMETIC = {
    "add": (operator.add, operator.iadd),
    "sub": (operator.sub, operator.isub),
    "mul": (operator.mul, operator.imul),
    "div": (operator.truediv, operator.itruediv),
}


def arithmetic_stays_on_the_shards(layout):
    p = parameter(layout).detach()
    operands = [(1.5, 1.5), (like(p, plain(1)), plain(1))]
    operands += [(replicated(plain(2, s)), plain(2, s)) for s in (SHAPE, (7,), (5, 1), ())]
    for name, (infix, in_place) in ARITHMETIC.items():
        options = {"add": {"alpha": 3}, "sub": {"alpha": 3}, "div": {"rounding_mode": "floor"}}.get(
            name, {}
        )
        forms = [
            infix,
            lambda a, b: infix(b, a),  # noqa: B023
            lambda a, b: getattr(torch, name)(a, b, **options),  # noqa: B023
            lambda a, b: getattr(torch, name)(input=a, other=b),  # noqa: B023
            lambda a, b: getattr(a, name)(b),  # noqa: B023
            lambda a, b: getattr(a.clone(), f"{name}_")(b, **options),  # noqa: B023
            lambda a, b: in_place(a.clone(), b),  # noqa: B023
        ]
        for operand, plain_operand in operands:
            with Silence():
                results = [form(p, operand) for form in forms]
            assert all(type(result) is Sharded for result in results)
            for form, result in zip(forms, results, strict=True):
                assert_same(result, form(plain(), plain_operand))


def a_plain_operand_may_differ_between_ranks(layout):
    p, own = parameter(layout).detach(), plain(10 + dist.get_rank())
    for other in (own, own[0], own[0, 0]):
        assert type(p * other) is torch.Tensor
        assert_same(p * other, plain() * other)
    assert_same(p + replicated(plain(3, (2, 5, 7))), plain() + plain(3, (2, 5, 7)))
    assert_same(p + parameter("uneven", 1).detach(), plain() + plain(1))
    with pytest.raises(RuntimeError, match="size"):
        p + replicated(plain(0, 3))


def comparisons_give_one_answer_on_all_ranks(layout):
    p = parameter(layout)
    nudged, with_nan = plain(), plain()
    nudged[4, 6] += 1e-3
    with_nan[0, 0] = torch.nan
    for make in (lambda t: like(p, t), lambda t: like(parameter("uneven"), t), lambda t: t):
        assert torch.equal(p, make(plain())) is True and make(plain()).equal(p) is True
        assert torch.equal(p, make(nudged)) is False
        assert torch.allclose(p, make(nudged)) is False
        assert torch.allclose(p, make(nudged), atol=1e-2) is True
        assert p.allclose(other=make(nudged), rtol=1e-2, atol=0) is True
        assert torch.allclose(input=p, other=make(nudged), rtol=1e-5) is False
        assert torch.allclose(like(p, with_nan), make(with_nan)) is False
        assert torch.allclose(like(p, with_nan), make(with_nan), 1e-5, 1e-8, True) is True
    assert torch.equal(p, nudged if dist.get_rank() == 1 else plain()) is False
    assert torch.equal(p, plain().T) is False


@torch.no_grad()
def reductions_count_each_element_once(layout):
    p = parameter(layout)
    for reduce in (
        torch.sum, torch.mean, torch.max, torch.min, torch.norm, torch.count_nonzero, torch.std,
        lambda t: t.norm(1), lambda t: t.norm(p=torch.inf), lambda t: t.norm(dim=0),
        lambda t: torch.linalg.vector_norm(t, ord=-torch.inf), lambda t: t.norm("nuc"),
        lambda t: (t > 1).sum(), lambda t: (t > 1.4).any(), lambda t: (t > 0.6).all(),
        lambda t: t.sum(1), lambda t: (-t).max(), lambda t: t.bfloat16().sum(), lambda t: t.norm(0),
    ):  # fmt: skip
        assert_same(reduce(p), reduce(plain()))


def copies_and_casts_stay_sharded(layout):
    p = parameter(layout)
    with torch.no_grad(), Silence():
        assert (
            p.to(torch.float32) is p
            and p.to(p.device) is p
            and p.contiguous() is p
            and p.type_as(p) is p
        )
        casts = [
            lambda t: t.to(torch.float64), lambda t: t.to(p.device, torch.half),
            lambda t: t.to(dtype=torch.bfloat16), lambda t: t.type_as(torch.ones(1).double()),
            lambda t: t.to(torch.ones(1).half()), lambda t: t.to(copy=True), lambda t: t.clone(),
            lambda t: t.type_as(t.double()), torch.clone, copy.deepcopy, lambda t: t.double(),
            lambda t: t.to(plain(), False, True),
        ]  # fmt: skip
        results, aliases = [cast(p) for cast in casts], [p.data, p.detach()]
        p.mul_(2)
    for cast, result in zip(casts, results, strict=True):
        assert type(result) is Sharded
        assert_same(result, cast(plain()))
    for alias in aliases:
        assert type(alias) is Sharded and not alias.requires_grad
        assert_same(alias, plain() * 2)
    twin, same_twin = copy.deepcopy([p, p])
    assert twin is same_twin and isinstance(twin, nn.Parameter) and twin.requires_grad
    with pytest.raises(ShardingError, match="full_state_dict"):
        pickle.dumps(p)


def _assign(t):
    t.data = plain(4)


def _swap_back(t):
    old = t.data
    t.data = t.data * 3
    t.data = old + t.data


def _kept_view(t):
    row = t.data[1]
    t.data.add_(1)
    row.mul_(2)
    t.data[0].copy_(row)


WRITES = [
    lambda t: t.data.mul_(2), lambda t: t.copy_(plain(3)), lambda t: t.copy_(plain(3)[0]),
    lambda t: t.__setitem__(3, 0), lambda t: t.data.__setitem__(plain() > 1, -1),
    lambda t: t[0].mul_(2), lambda t: t.T[2:4].zero_(), lambda t: t.view(-1)[9:].data.fill_(3),
    lambda t: t.fill_diagonal_(9), lambda t: t.clamp_(max=1), lambda t: t.chunk(2)[1].neg_(),
    lambda t: torch.add(plain(1), plain(2), out=t.data), lambda t: t.lerp_(plain(2), 0.3),
    lambda t: t.addmm_(plain(1, (5, 5)), plain(2)), lambda t: torch._foreach_mul_([t], 0.5),
    _assign, _swap_back, _kept_view,
]  # fmt: skip


@torch.no_grad()
def writes_land_in_the_shards(layout):
    p, expected = parameter(layout), nn.Parameter(plain())
    for number, write in enumerate(WRITES):
        write(p), write(expected)
        with noting(f"write {number}"):
            assert_same(p, expected.data)
            assert_same(torch.empty_like(plain()).copy_(p), expected.data)
        p.copy_(plain()), expected.copy_(plain())
    with torch.enable_grad(), pytest.raises(RuntimeError, match="leaf Variable"):
        p.mul_(2)
    with pytest.raises(ShardingError, match="shape"):
        p.t_()
    if p.is_cpu:
        with pytest.raises(ValueError, match="read-only"):
            p.numpy()[0] = 1
    p.data = plain(dist.get_rank(), 3)
    assert_same(p, plain(0, 3))


def initialisers_equal_one_draw_of_the_whole_tensor(layout):
    p, init = parameter(layout), nn.init
    for initialise in (
        init.uniform_, init.normal_, init.trunc_normal_, init.xavier_uniform_, init.xavier_normal_,
        init.kaiming_uniform_, init.kaiming_normal_, init.orthogonal_, init.eye_, init.ones_,
        init.zeros_, lambda t: init.constant_(t, 0.3), lambda t: init.sparse_(t, 0.5),
    ):  # fmt: skip
        torch.manual_seed(0)
        expected = initialise(torch.empty_like(plain()))
        for context in (nullcontext(), gathered(nn.ParameterList([p]))):
            torch.manual_seed(dist.get_rank())
            with context:
                assert initialise(p) is p
            with noting(f"{initialise} in {context}"):
                assert_same(p, expected)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, gradient * x


USES = [
    lambda t, x: t * x, lambda t, x: F.linear(x, weight=t), lambda t, x: torch.cat([x, t, t]),
    lambda t, x: torch.stack(tensors=(t, x)), lambda t, x: x @ t.T, lambda t, x: t[1:3] * x[0],
    lambda t, x: (t * 2).clone().double() * x, lambda t, x: torch.einsum("ab,cb->ac", t, x),
    lambda t, x: Scale.apply(x, t), lambda t, x: Scale.apply(x.T, t.T) + t.T.square(),
    lambda t, x: t.gather(1, x.argsort(1)) * x, lambda t, x: t * t.detach() * x,
    lambda t, x: torch.autograd.grad((t * x).sin().sum(), t, create_graph=True)[0],
]  # fmt: skip


def gradients_are_the_average_of_the_ranks_own(layout):
    p = parameter(layout)
    for number, use in enumerate(USES):
        expected, p.grad = plain().requires_grad_(), None
        for _ in range(2):
            use(p, plain(10 + dist.get_rank())).sin().sum().backward()
            for rank in range(3):
                (use(expected, plain(10 + rank)).sin().sum() / 3).backward()
        with noting(f"use {number}"):
            assert type(p.grad) is Sharded
            assert_same(p.grad, expected.grad, rtol=1e-4, atol=1e-4)


def gradients_can_be_read_and_assigned(layout):
    p = parameter(layout)
    for gradient in (plain(1), like(p, plain(1)), like(parameter("uneven"), plain(1))):
        p.grad = gradient
        p.sum().backward()
        assert_same(p.grad, plain(1) + 1)
        p.grad = None
        assert p.grad is None
    with pytest.raises(ShardingError, match="shape"):
        p.grad = torch.ones(2)
    with pytest.raises(RuntimeError, match="float64"):
        p.grad = plain().double()


def a_gradient_is_never_lost_in_silence(layout):
    p = parameter(layout)
    total = p.detach().clone().add_(p)
    with pytest.raises(ShardingError, match="cannot flow"):
        total * plain()
    assert_same(whole_value(total), plain() * 2)


CLAIMS = [
    parameters_are_sharded_tensors_with_true_metadata,
    properties_are_the_whole_tensors_and_need_no_other_rank,
    arithmetic_stays_on_the_shards,
    a_plain_operand_may_differ_between_ranks,
    comparisons_give_one_answer_on_all_ranks,
    reductions_count_each_element_once,
    copies_and_casts_stay_sharded,
    writes_land_in_the_shards,
    initialisers_equal_one_draw_of_the_whole_tensor,
    gradients_are_the_average_of_the_ranks_own,
    gradients_can_be_read_and_assigned,
    a_gradient_is_never_lost_in_silence,
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: claim.__name__)
def test_operations(ranks, claim, layout):
    ranks(3, claim, layout)
