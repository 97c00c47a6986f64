"""A rank's position in its training data: the loaders' own state, and what that leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]

from shardtrain import generators
from shardtrain.strategy import internals
from shardtrain.strategy.internals import DataFetcher
from shardtrain.strategy.packages import is_a
from shardtrain.strategy.worker_generators import KeepsGenerators
from shardtrain.trees import rebuild

DataPosition = dict[str, Any]
_GLOBAL = dict(zip(("torch", "python", "numpy"), generators.GLOBAL, strict=True))


class _Shuffler:
    """Draws an epoch's order for a sampler that Lightning has wrapped, and can draw it again.

    Lightning wraps that of `StatefulDataLoader(shuffle=True)` too, which hides its state.
    """

    def __init__(self, wrapper: DistributedSamplerWrapper) -> None:
        self._generators = _generators_of(internals.wrapped_sampler.get(wrapper))
        self._indices: Any = wrapper.dataset
        self.drawn_from: generators.State = None
        self.repeats = False

    def __call__(self) -> None:
        if self.repeats:
            generators.set_states(_GLOBAL.values(), map(self.drawn_from[0].get, _GLOBAL))
            generators.set_states(self._generators, self.drawn_from[1])
        by_name = dict(zip(_GLOBAL, generators.states_of(_GLOBAL.values()), strict=True))
        self.drawn_from = by_name, generators.states_of(self._generators)
        type(self._indices).reset(self._indices)


def watch(loader: object) -> None:
    """Call this before the loader is first opened."""
    if not isinstance(loader, StatefulDataLoader):
        return
    if loader.num_workers and not isinstance(loader.worker_init_fn, KeepsGenerators):
        loader.worker_init_fn = KeepsGenerators(loader.worker_init_fn)
    if is_a(sampler := _sampler(loader), DistributedSamplerWrapper):
        vars(sampler.dataset)["reset"] = _Shuffler(sampler)


def take(fetcher: DataFetcher) -> DataPosition:
    loaders = fetcher.combined_loader
    states = internals.loader_states(loaders)
    # Lightning reads one batch ahead of a loader without a length, so its state is past that one.
    ahead = getattr(fetcher, "batches", []) if len(states) == len(loaders.flattened) else None
    return {
        "states": states,
        "lasting_workers": any(
            getattr(loader, "persistent_workers", False)
            and not isinstance(loader, StatefulDataLoader)
            for loader in loaders.flattened
        ),
        "ahead": rebuild(ahead, lambda v, path: v.clone() if isinstance(v, Tensor) else v),
        "seeds": [sampler.seed for sampler in _distributed_samplers(loaders)],
        "orders": [shuffler.drawn_from for shuffler in _shufflers(loaders)],
        "generators": generators.states_of(_loose_generators(loaders)),
    }


def reopen(fetcher: DataFetcher, position: DataPosition | None) -> None:
    """Open the loaders inside an epoch. Lightning did so before the samplers knew which."""
    with _returning(fetcher.combined_loader, position):
        if position and position["ahead"]:
            DataFetcher.__iter__(fetcher)  # without reading ahead
            fetcher.batches = list(position["ahead"])  # type: ignore[attr-defined]
        elif (position and position["states"]) or fetcher.length is not None:
            iter(fetcher)


def close_epoch(fetcher: DataFetcher, position: DataPosition | None) -> None:
    """Bring the loaders to the end of the saved epoch, from where the next one shuffles."""
    with _returning(fetcher.combined_loader, position):
        for loader in fetcher.combined_loader.flattened:
            if isinstance(loader, StatefulDataLoader) and loader.next_iter_state:
                # The state goes to its next iterator, which it would replace if finished.
                loader.next_iter_state = {**loader.next_iter_state, "_iterator_finished": False}
                iterator = iter(loader)
                if not isinstance(loader.dataset, IterableDataset):
                    next(iterator, None)  # samplers are lazy


@contextmanager
def _returning(loaders: CombinedLoader, position: DataPosition | None) -> Iterator[None]:
    if position is None:
        yield
        return
    internals.load_loader_states(loaders, position["states"])
    for sampler, seed in zip(_distributed_samplers(loaders), position["seeds"], strict=False):
        sampler.seed = seed
    for shuffler, drawn_from in zip(_shufflers(loaders), position["orders"], strict=False):
        shuffler.drawn_from, shuffler.repeats = drawn_from, drawn_from is not None
    yield
    for shuffler in _shufflers(loaders):
        shuffler.repeats = False
    generators.set_states(_loose_generators(loaders), position["generators"])


def _sampler(loader: object) -> object:
    if not isinstance(loader, DataLoader):
        return None
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _distributed_samplers(loaders: CombinedLoader) -> list[DistributedSampler]:
    stateful = (one for one in loaders.flattened if isinstance(one, StatefulDataLoader))
    return [one for one in map(_sampler, stateful) if isinstance(one, DistributedSampler)]


def _shufflers(loaders: CombinedLoader) -> list[_Shuffler]:
    resets = (getattr(one.dataset, "reset", None) for one in _distributed_samplers(loaders))
    return [reset for reset in resets if isinstance(reset, _Shuffler)]


def _loose_generators(loaders: CombinedLoader) -> list[torch.Generator]:
    """Those that shuffle a loader which keeps no state."""
    found = []
    for loader in loaders.flattened:
        if isinstance(loader, DataLoader) and not isinstance(loader, StatefulDataLoader):
            sampler = _sampler(loader)
            if is_a(sampler, DistributedSamplerWrapper):
                sampler = internals.wrapped_sampler.get(sampler)
            found += _generators_of(loader) + _generators_of(sampler)
    return found


def _generators_of(owner: object) -> list[torch.Generator]:
    generator = getattr(owner, "generator", None)
    return [generator] if isinstance(generator, torch.Generator) else []
