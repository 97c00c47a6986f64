"""How many cores each rank of a job needs. As a program, it prints that for launch/slurm.sh."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from omegaconf import DictConfig, OmegaConf

from shardtrain.cli import targets
from shardtrain.cli.compose import compose, config_errors
from shardtrain.cli.overrides import normalise
from shardtrain.cli.sources import use_folders
from shardtrain.cli.usage import parser
from shardtrain.errors import ConfigError
from shardtrain.plan import values

_WORKERS = "num_workers"


def cores_per_rank(cfg: DictConfig) -> int:
    """One for the rank, one for each loader worker, and on a GPU one for NCCL's threads."""
    with config_errors():
        workers = [count for section in ("data", "model") for count in _workers(cfg[section])]
    return 1 + max(workers, default=0) + (cfg.trainer.accelerator != "cpu")


def _workers(node: object) -> Iterator[int]:
    """At any depth, given or as the default of a `_target_`."""
    if not isinstance(node, DictConfig):
        return
    if node.get(_WORKERS) is not None:
        yield values.natural(_WORKERS, node[_WORKERS])
    elif "_target_" in node:
        with suppress(ConfigError):  # only the job's nodes may be able to import it
            parameter = targets.parameters_of(targets.locate("data", node)).get(_WORKERS)
            if parameter is not None and isinstance(parameter.default, int):
                yield parameter.default
    for key in map(str, node):
        if not OmegaConf.is_interpolation(node, key) and not OmegaConf.is_missing(node, key):
            yield from _workers(node[key])


if __name__ == "__main__":
    args = parser().parse_intermixed_args()
    try:
        print(cores_per_rank(compose(normalise(args.overrides, use_folders(args.config_dir)))))
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
