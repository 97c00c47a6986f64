"""The users' collectives that LocalTensorMode lacks, built from one that it has."""

from collections.abc import Callable

from torch import Tensor

from shardtrain import _torch
from shardtrain._torch import LocalTensor
from shardtrain.dryrun.operators import Op, c10d
from shardtrain.trees import Tree


def _all_reduced(tensor: LocalTensor, group: object, op: object) -> tuple[list[Tensor], object]:
    copies = {rank: own.clone() for rank, own in enumerate(_torch.tensors_by_rank(tensor))}
    _, work = _torch.local_all_reduce([LocalTensor(copies)], group, op, None)
    return list(copies.values()), work


def _reduce(tensors: list[LocalTensor], group: object, op: object, *_: object) -> object:
    """Every member gets the result: what the others hold afterwards is unspecified."""
    totals, work = _all_reduced(tensors[0], group, op)
    for own, total in zip(_torch.tensors_by_rank(tensors[0]), totals, strict=True):
        own.copy_(total)
    return work


def _reduce_scatter(
    outputs: list[LocalTensor], inputs: Tree, group: object, op: object, *_: object
) -> object:
    results = _torch.tensors_by_rank(outputs[0])
    for member, part in enumerate(inputs[0]):
        totals, work = _all_reduced(part, group, op)
        for ranks in _torch.groups_like(group):
            results[ranks[member]].copy_(totals[ranks[member]])
    return outputs, work


MISSING: dict[Op, Callable[..., object]] = {
    c10d.reduce_.default: _reduce,
    c10d.reduce_scatter_.default: _reduce_scatter,
}
