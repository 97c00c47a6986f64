"""Records a run at fixed moments: losses, gradients, weights and logged values.

The unsharded run follows the sharded one's record. At each moment it first records its own values
and then takes over the other's, so every difference is the work of a single step and rounding
never builds up. That is what lets the comparison be sharp under Adam.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from shardtrain import _torch, generators
from shardtrain.dryrun.batches import tensors_in
from shardtrain.dryrun.job import seed_all, world_of
from shardtrain.dryrun.modules import ModuleTracker
from shardtrain.dryrun.numerics.values import FullTensor, full_tensors, of_every_rank
from shardtrain.plan.mesh import MeshCoord
from shardtrain.strategy import internals
from shardtrain.tensor.sharded import Sharded
from shardtrain.trees import Tree, leaves, records

_SAMPLED = 512  # elements of each module's output
OF_EACH_RANK = ("loss", "logged value", "validation result")
Hook = Callable[..., object]


class Moment(NamedTuple):
    """A point in a run at which values are kept."""

    batch: int  # from 1; 0 is before the first
    what: str
    repeat: int  # a batch may have several optimizer steps


@dataclass
class Record:
    """Values are a `FullTensor`, or for `OF_EACH_RANK` a list of the ranks' tensors."""

    moments: dict[Moment, dict[str, Any]] = field(default_factory=dict)
    # In the first batch, as forwards end: module name, shape, and each rank's sample.
    outputs: list[tuple[str, str, list[Tensor]]] = field(default_factory=list)
    traces: list[list[str]] = field(default_factory=list)  # by batch and rank: what ran
    drew_in_python: bool = False  # from the generators of `random` or NumPy
    trainable: set[str] = field(default_factory=set)
    batches: int = 0
    validated: bool = False


class Recorder(Callback):
    """Fills one record, seeds every batch, and stops the run after `steps` optimizer steps."""

    def __init__(
        self,
        steps: int,
        leader: Record | None,
        modules: ModuleTracker,
        weigh_losses: Callable[[], bool],
        seed_of: Callable[[int], int],
    ) -> None:
        """Ranks that share a batch weigh their losses, so that their gradients still differ."""
        self.record = Record()
        self._steps, self._leader, self._modules = steps, leader, modules
        self._weigh_losses, self._seed_of = weigh_losses, seed_of
        self._repeats: Counter[tuple[int, str]] = Counter()
        self._probes: list[RemovableHandle] = []
        self._weights: dict[str, FullTensor] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._world, self._module, strategy = world_of(trainer), pl_module, trainer.strategy
        vars(strategy)["backward"] = partial(self._backward, strategy.backward)
        vars(strategy)["optimizer_step"] = partial(self._optimizer_step, strategy.optimizer_step)
        # The one place between a complete gradient and the update, with clipping inside it.
        clip = internals.after_closure.get(trainer)
        internals.after_closure.set(trainer, partial(self._clip, clip))
        self._seed()
        self._keep_weights()

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._keep_state()
        self.record.batches += 1
        self._seed()
        if self.record.batches == 1:
            self._probes = [
                module.register_forward_hook(partial(self._probe, name))
                for name, module in self._module.named_modules()
                if not isinstance(module, torch.jit.ScriptModule)
            ]

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._remove_probes()
        self._keep_trace()
        self._keep_of_each_rank("logged value", trainer.callback_metrics)
        if self.record.batches >= self._steps * trainer.accumulate_grad_batches:
            trainer.should_stop = True  # Lightning validates, and then stops
        trainer.should_stop |= trainer.global_step >= trainer.max_steps > 0

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: object, outputs: Tree, *_: object, **__: object
    ) -> None:
        self.record.validated = True
        self._keep_trace()
        found = enumerate(tensors_in(outputs))
        self._keep_of_each_rank("validation result", {f"tensor {n}": t for n, t in found})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_of_each_rank("logged value", trainer.callback_metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_state()

    def _seed(self) -> None:
        def seed(at: MeshCoord) -> int:
            own = 0 if self._weigh_losses() else self._seed_of(self._world.mesh.data_rank(at))
            return 100_003 * (self.record.batches + 1) + own

        seed_all(seed(self._world.coords[0]))
        self._world.reseed(seed)
        self._seeded = _python_states()
        self._modules.trace.clear()

    def _keep_trace(self) -> None:
        self.record.traces.append(of_every_rank(self._world, " ".join(self._modules.trace)))
        self.record.drew_in_python |= _python_states() != self._seeded
        self._modules.trace.clear()

    def _backward(self, backward: Hook, loss: Tensor, *args: object, **kwargs: object) -> object:
        self._remove_probes()
        unweighed = loss
        if self._weigh_losses():
            mesh, dtype = self._world.mesh, loss.dtype
            share = 1 / (mesh.size("data") + 1)
            loss = loss * self._world.each(
                lambda at: torch.tensor(2 * share * (1 + mesh.data_rank(at)), dtype=dtype)
            )
        result = backward(loss, *args, **kwargs)
        # Not earlier: a rank that waited here could not serve the units that others still run.
        self._keep_of_each_rank("loss", {"": unweighed})
        return result

    def _clip(self, clip: Hook, model: object, optimizer: Optimizer) -> None:
        self._keep_gradients("gradient", optimizer)
        clip(model, optimizer)
        self._keep_gradients("clipped gradient", optimizer)

    def _optimizer_step(self, step: Hook, *args: object, **kwargs: object) -> object:
        result = step(*args, **kwargs)
        self._keep_weights()
        return result

    def _parameters(self) -> dict[str, Tensor]:
        return dict(self._module.named_parameters(remove_duplicate=False))

    def _keep_gradients(self, what: str, optimizer: Optimizer) -> None:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        parameters = {name: p for name, p in self._parameters().items() if id(p) in stepped}
        self.record.trainable |= {name for name, p in parameters.items() if p.requires_grad}
        gradients = {name: parameter.grad for name, parameter in parameters.items()}
        self._follow(gradients, self._keep(what, full_tensors(self._world, gradients)))

    def _keep_weights(self) -> None:
        parameters = self._parameters()
        for name, whole in full_tensors(self._world, parameters).items():
            earlier = self._weights.get(name)
            with _torch.without_modes():  # an unchanged weight is kept once
                if earlier and whole.value.equal(earlier.value):
                    whole = whole._replace(value=earlier.value)
            self._weights[name] = whole
        self._follow(parameters, self._keep("weight", dict(self._weights)))

    def _keep_state(self) -> None:
        self._keep_weights()
        self._keep("buffer", full_tensors(self._world, dict(self._module.named_buffers())))

    def _keep_of_each_rank(self, what: str, tensors: dict[str, Tensor]) -> None:
        given = ((name, t) for name, t in tensors.items() if isinstance(t, Tensor))
        plain = [(name, t.detach().clone()) for name, t in given if _is_plain(t)]
        by_rank = [dict(own) for own in of_every_rank(self._world, plain)]
        names = [name for name in by_rank[0] if all(name in own for own in by_rank)]
        self._keep(what, {name: [own[name] for own in by_rank] for name in names})

    def _keep(self, what: str, values: dict[str, Any]) -> Moment:
        key = self.record.batches, what
        self._repeats[key] += 1
        moment = Moment(*key, self._repeats[key])
        self.record.moments[moment] = values
        return moment

    def _follow(self, tensors: Mapping[str, Tensor | None], moment: Moment) -> None:
        for name, whole in (self._leader.moments.get(moment, {}) if self._leader else {}).items():
            if (own := tensors.get(name)) is not None and own.shape == whole.value.shape:
                own.data.copy_(whole.value)

    def _probe(self, name: str, module: nn.Module, args: object, output: Tree) -> None:
        tensors = leaves(output, Tensor, records)
        found = next((t for t in tensors if _is_plain(t) and t.is_floating_point()), None)
        if found is not None:
            own = self._world.split(found.detach())
            with _torch.without_modes():
                samples = [t.flatten()[:: t.numel() // _SAMPLED | 1].clone() for t in own]
            self.record.outputs.append((name, str(list(own[0].shape)), samples))

    def _remove_probes(self) -> None:
        while self._probes:
            self._probes.pop().remove()


def _python_states() -> list[generators.State]:
    return list(map(generators.plain, generators.states_of(generators.BESIDE_TORCH)))


def _is_plain(tensor: Tensor) -> bool:
    return not isinstance(tensor, Sharded) and tensor.layout == torch.strided
