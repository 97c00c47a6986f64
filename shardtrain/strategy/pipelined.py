"""A pipeline's schedule, laid over the Trainer's accumulation window."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor
from torch.optim import Optimizer

from shardtrain import trees
from shardtrain.comm.step_exchange import StepExchange
from shardtrain.comm.world import World
from shardtrain.errors import ConfigError, ShardingError
from shardtrain.parallel.pipeline.meeting import Topic, meet
from shardtrain.parallel.pipeline.owner import Pipeline
from shardtrain.patching import patched
from shardtrain.strategy import internals
from shardtrain.strategy.batch_sync import (
    COMPARED,
    digest_of,
    digest_of_state,
    random_state_of,
    set_random_state,
)
from shardtrain.trees import Tree


class PipelinedSteps:
    """Owns what one window's steps have logged, and digests of their batches and generators.

    Stages meet when a window begins and ends, and at each batch of an evaluation.
    """

    def __init__(self, module: pl.LightningModule, pipeline: Pipeline, *, fitting: bool) -> None:
        if fitting and not module.automatic_optimization:
            raise ConfigError(
                "sharding.mesh.pipeline: a pipeline decides when each backward runs, so it cannot"
                " do manual optimization. Set it to 1, or let Lightning optimize."
            )
        self._module, self._pipeline, self._world = module, pipeline, pipeline.world
        self.exchange = StepExchange(self._world)  # of all stages, once for each window
        self._logged: list[tuple[object, Callable[[], object]]] = []
        self._batches = self._draws = 0  # digests, since the stages last met
        self._meet()

    def follow_fit(self, run: ExitStack) -> None:
        """What may cut a window short must not leave backwards and logs waiting."""
        trainer = self._module.trainer
        loop = trainer.fit_loop.epoch_loop
        run.enter_context(patched(loop, "run", partial(_then, loop.run, self.flush)))
        optimization = loop.automatic_optimization
        run.enter_context(
            patched(optimization, "run", partial(_then, optimization.run, self._end_batch))
        )
        # Ahead of validation's callbacks, which may swap the weights.
        validate = partial(_after, self.flush, loop.val_loop.run)
        run.enter_context(patched(loop.val_loop, "run", validate))

    def start_batch(self, batch: object) -> None:
        leaves = list(trees.leaves(batch, COMPARED, trees.records))
        self._batches = self._world.each(digest_of, [self._batches, *leaves])
        if not (self._module.trainer.training and self._pipeline.in_window):
            self._meet()

    def forward(self, step: Callable[[], Tree]) -> Tree:
        trainer = self._module.trainer
        results = internals.training_results.get(trainer)
        log = results.log

        def log_later(hook: str, name: str, value: object, **kwargs: Any) -> None:
            self._pipeline.note_logged(name, value)
            self._logged.append((results.batch, partial(log, hook, name, value, **kwargs)))

        with patched(results, "log", log_later):
            seed, is_last = trainer.fit_loop.total_batch_idx, not internals.is_accumulating(trainer)
            output = self._pipeline.forward(step, _loss_in, seed, is_last=is_last)
        draws = self._world.each(digest_of_state, random_state_of(self._world))
        self._draws = self._world.each(digest_of, [self._draws, draws])
        return output

    def backward(self, loss: Tensor, optimizer: Optimizer | None) -> Tensor:
        precision, module = self._module.trainer.precision_plugin, self._module
        loss = precision.pre_backward(loss, module)
        self._pipeline.set_loss(loss, lambda tied: precision.backward(tied, module, optimizer))
        self.advance()
        return precision.post_backward(loss, module)

    def advance(self) -> None:
        if internals.is_accumulating(self._module.trainer):
            self._pipeline.advance()
            return
        self._pipeline.end_window(self._compare())
        self._log()
        self.exchange.start({}, "ending a window")  # which goes on behind the optimizer

    def flush(self) -> None:
        if not self._pipeline.in_window:
            return
        trainer, has_logged = self._module.trainer, bool(self._logged)
        self._pipeline.flush(self._compare())
        self._log()
        if has_logged:  # too late for their batches' ends, where Lightning reads them
            with patched(trainer.state, "stage", RunningStage.TRAINING):
                internals.end_logged_batch(trainer)

    def _end_batch(self) -> None:
        """Weight averaging's last epoch has steps without a backward."""
        if self._pipeline.in_window and not internals.is_accumulating(self._module.trainer):
            self.advance()
        self.exchange.settle()

    def _log(self) -> None:
        results = internals.training_results.get(self._module.trainer)
        logged, self._logged = self._logged, []
        for batch, log in logged:
            with patched(results, "batch", batch), patched(results, "batch_size", None):
                log()

    def _meet(self) -> None:
        meet(self._world, "comparing batches", self._compare())

    def _compare(self) -> Topic:
        """Compare the digests, and go on from the first stage's generators."""
        world = self._world
        state = random_state_of(world)
        everyones = yield self._batches, self._draws, world.each(digest_of_state, state)
        batches, draws, states = zip(*everyones, strict=True)
        if _differ(batches, world):
            raise ShardingError(
                "The stages of a pipeline got different batches, but they compute one batch"
                " together. Split data by trainer.distributed_sampler_kwargs['rank'] and"
                " ['num_replicas'], not by the global rank."
            )
        if _differ(draws, world):
            raise ShardingError(
                "The stages of a pipeline drew different random numbers within an accumulation"
                " window. Inside a block, draw from torch and not from random or NumPy. In hooks,"
                " draw alike on every rank, or from a generator that the step does not use."
            )
        self._batches = self._draws = 0
        if _differ(states, world):
            first = world.broadcast_object(state, "sharing random generators", 0, "pipeline")
            set_random_state(world, first)


def _differ(digests: tuple[int, ...], world: World) -> bool:
    return any(len(set(own)) > 1 for own in world.split(digests))


def _after(first: Callable[[], None], call: Callable[..., Tree], *args: Any, **kwargs: Any) -> Tree:
    first()
    return call(*args, **kwargs)


def _then(call: Callable[..., Tree], last: Callable[[], None], *args: Any) -> Tree:
    result = call(*args)
    last()
    return result


def _loss_in(output: Tree) -> Tree:
    return output.get("loss") if isinstance(output, Mapping) else output
