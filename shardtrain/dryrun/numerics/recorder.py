"""Records a run at fixed moments: losses, gradients, weights and logged values.

The unsharded run follows the sharded one's record. At each moment it first records its own values
and then takes over the other's, so every difference is the work of a single step and rounding
never builds up. That is what lets the comparison be sharp under Adam.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from shardtrain import _torch
from shardtrain.comm.world import World
from shardtrain.dryrun.batches import tensors_in
from shardtrain.dryrun.job import seed_all
from shardtrain.dryrun.numerics.values import Whole, of_every_rank, wholes
from shardtrain.tensor.sharded import Sharded

_SAMPLED = 512  # elements of each module's output
OF_EACH_RANK = ("loss", "logged value", "validation result")


class Moment(NamedTuple):
    batch: int  # from 1; 0 is before the first
    what: str
    repeat: int  # a batch may have several optimizer steps


@dataclass
class Record:
    """Values are a `Whole`, or for `OF_EACH_RANK` a list of the ranks' tensors."""

    moments: dict[Moment, dict[str, Any]] = field(default_factory=dict)
    # In the first batch, as forwards end: module name, shape, and each rank's sample.
    outputs: list[tuple[str, str, list[Tensor]]] = field(default_factory=list)
    trainable: set[str] = field(default_factory=set)
    batches: int = 0
    validated: bool = False


class Recorder(Callback):
    def __init__(self, steps: int, leader: Record | None, weigh_losses: Callable[[], bool]) -> None:
        """Ranks that share a batch weigh their losses, so that their gradients still differ."""
        self.record = Record()
        self._steps, self._leader, self._weigh_losses = steps, leader, weigh_losses
        self._repeats: Counter[tuple[int, str]] = Counter()
        self._probes: list[Any] = []
        self._weights: dict[str, Whole] = {}

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        strategy, precision = trainer.strategy, trainer.precision_plugin
        self._world: World = strategy.world
        self._module = pl_module
        strategy.backward = partial(self._backward, strategy.backward)
        strategy.optimizer_step = partial(self._optimizer_step, strategy.optimizer_step)
        # The one place between a complete gradient and the update, with clipping inside it.
        precision._after_closure = partial(self._clip, precision._after_closure)
        self._seed()
        self._keep_weights()

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._keep_state()
        self.record.batches += 1
        self._seed()
        if self.record.batches == 1:
            self._probes = [
                module.register_forward_hook(partial(self._probe, name))
                for name, module in pl_module.named_modules()
                if not isinstance(module, torch.jit.ScriptModule)
            ]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._remove_probes()
        self._keep_of_each_rank("logged value", trainer.callback_metrics)
        if self.record.batches >= self._steps * trainer.accumulate_grad_batches:
            trainer.should_stop = True  # Lightning validates, and then stops
        trainer.should_stop |= trainer.global_step >= trainer.max_steps > 0

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self.record.validated = True
        found = enumerate(tensors_in(outputs))
        self._keep_of_each_rank("validation result", {f"tensor {n}": t for n, t in found})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_of_each_rank("logged value", trainer.callback_metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_state()

    def _seed(self) -> None:
        mesh, start = self._world.mesh, 100_003 * (self.record.batches + 1)
        same = self._weigh_losses()
        seed_all(start)
        self._world.reseed(lambda at: start + (0 if same else mesh.data_rank(at)))

    def _backward(self, backward: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._remove_probes()
        self._keep_of_each_rank("loss", {"": loss})
        if self._weigh_losses():
            mesh, dtype = self._world.mesh, loss.dtype
            share = 1 / (mesh.size("data") + 1)
            loss = loss * self._world.each(
                lambda at: torch.tensor(2 * share * (1 + mesh.data_rank(at)), dtype=dtype)
            )
        return backward(loss, *args, **kwargs)

    def _clip(self, clip: Any, model: Any, optimizer: Any) -> None:
        self._keep_gradients("gradient", optimizer)
        clip(model, optimizer)
        self._keep_gradients("clipped gradient", optimizer)

    def _optimizer_step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        self._keep_weights()
        return result

    def _parameters(self) -> dict[str, Any]:
        return dict(self._module.named_parameters(remove_duplicate=False))

    def _keep_gradients(self, what: str, optimizer: Any) -> None:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        parameters = {name: p for name, p in self._parameters().items() if id(p) in stepped}
        self.record.trainable |= {name for name, p in parameters.items() if p.requires_grad}
        gradients = {name: parameter.grad for name, parameter in parameters.items()}
        self._follow(gradients, self._keep(what, wholes(self._world, gradients)))

    def _keep_weights(self) -> None:
        parameters = self._parameters()
        for name, whole in wholes(self._world, parameters).items():
            earlier = self._weights.get(name)
            with _torch.without_modes():  # an unchanged weight is kept once
                if (
                    earlier
                    and whole.value.shape == earlier.value.shape
                    and whole.value.equal(earlier.value)
                ):
                    whole = whole._replace(value=earlier.value)
            self._weights[name] = whole
        self._follow(parameters, self._keep("weight", dict(self._weights)))

    def _keep_state(self) -> None:
        self._keep_weights()
        self._keep("buffer", wholes(self._world, dict(self._module.named_buffers())))

    def _keep_of_each_rank(self, what: str, tensors: dict[str, Any]) -> None:
        plain = [(name, t.detach().clone()) for name, t in tensors.items() if _is_plain(t)]
        by_rank = [dict(own) for own in of_every_rank(self._world, plain)]
        names = [name for name in by_rank[0] if all(name in own for own in by_rank)]
        self._keep(what, {name: [own[name] for own in by_rank] for name in names})

    def _keep(self, what: str, values: dict[str, Any]) -> Moment:
        key = self.record.batches, what
        self._repeats[key] += 1
        moment = Moment(*key, self._repeats[key])
        self.record.moments[moment] = values
        return moment

    def _follow(self, tensors: dict[str, Tensor | None], moment: Moment) -> None:
        for name, whole in (self._leader.moments.get(moment, {}) if self._leader else {}).items():
            if (own := tensors.get(name)) is not None and own.shape == whole.value.shape:
                own.data.copy_(whole.value)

    def _probe(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        leaves = _torch.tree_flatten(output)[0]
        found = next((t for t in leaves if _is_plain(t) and t.is_floating_point()), None)
        if found is not None:
            own = self._world.split(found.detach())
            with _torch.without_modes():
                samples = [t.flatten()[:: t.numel() // _SAMPLED | 1].clone() for t in own]
            self.record.outputs.append((name, str(list(own[0].shape)), samples))

    def _remove_probes(self) -> None:
        while self._probes:
            self._probes.pop().remove()


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and not isinstance(value, Sharded)
        and value.layout == torch.strided
    )
