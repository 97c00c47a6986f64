"""torchmetrics syncs over all ranks, and so would count a batch once for each that has read it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import data
from torchmetrics.utilities.distributed import gather_all_tensors

from shardtrain.comm.world import World
from shardtrain.strategy import internals

_UNMOVED_BY_COPIES = (data.dim_zero_mean, data.dim_zero_max, data.dim_zero_min)


@contextmanager
def counting_samples_once(holders: Iterable[object], world: World) -> Iterator[None]:
    """For the metrics of these modules and callbacks, also if they are computed afterwards."""
    mesh, counted = world.mesh, world.mesh.groups("metric")[0]
    has_copies = len(counted) < mesh.size()
    metrics = set(filter(_syncs_by_default, _metrics_of(holders)))
    for metric in metrics:
        metric.dist_sync_fn = partial(_gather_from, counted) if has_copies else None
    try:
        yield
    finally:
        for metric in metrics if has_copies else ():
            _restore_sync(metric, is_counted=mesh.rank(world.coords[0]) in counted)


def _metrics_of(holders: Iterable[object]) -> Iterator[Metric]:
    for value in (value for holder in holders for value in (holder, *vars(holder).values())):
        if isinstance(value, nn.Module):
            yield from (module for module in value.modules() if isinstance(module, Metric))


def _syncs_by_default(metric: Metric) -> bool:
    gather = getattr(metric.dist_sync_fn, "func", metric.dist_sync_fn)
    return metric.process_group is None and gather in (None, _gather_from)


def _gather_from(ranks: tuple[int, ...], tensor: Tensor, group: object = None) -> list[Tensor]:
    gathered = gather_all_tensors(tensor, group)
    return [gathered[rank] for rank in ranks]


def _restore_sync(metric: Metric, *, is_counted: bool) -> None:
    """Ranks that hold copies forget their samples, so that syncing over all ranks is right."""
    emptied: dict[str, object] = {}
    can_forget = metric.sync_on_compute  # else each rank's result comes from its own samples
    for name, reduction in internals.metric_reductions.get(metric).items():
        state = getattr(metric, name)
        if reduction is data.dim_zero_sum and isinstance(state, Tensor):
            emptied[name] = torch.zeros_like(state)
        elif reduction is data.dim_zero_cat and isinstance(state, list):
            # An empty list would be gathered as floats in one dimension, whatever the others hold.
            emptied[name] = [torch.atleast_1d(part)[:0] for part in state[:1]]
        elif reduction not in _UNMOVED_BY_COPIES:
            can_forget = False
    if can_forget and not is_counted:
        vars(metric).update(emptied)
    if can_forget or not metric.update_called:
        metric.dist_sync_fn = None
