"""Applies `sharding.offload` to one model."""

from shardtrain.comm.world import World
from shardtrain.engine.saved_inputs import SavedInputs
from shardtrain.parallel.data.scheduler import UnshardScheduler
from shardtrain.plan.plan import Options
from shardtrain.tensor.host import Host
from shardtrain.tensor.sharded import Sharded


class Offload:
    """Owns the model's way to the host. All else follows from where each shard rests."""

    def __init__(self, options: Options, world: World, scheduler: UnshardScheduler) -> None:
        self._host, self._moves_weights = Host(world), options.offload == "all"
        self.inputs = SavedInputs(self._host) if self._moves_weights else None
        if self.inputs is not None:
            scheduler.after_forward.append(self.inputs.end_forward)

    def place(self, parameter: Sharded) -> None:
        parameter.shard.host = self._host
        parameter.shard.move(to_host=self._moves_weights)
