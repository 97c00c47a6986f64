"""The `shardtrain` command: arguments in, exit status out."""

import argparse
import gc
import os
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist
import yaml
from omegaconf import DictConfig, OmegaConf

from shardtrain.cli import ranks, run_dir
from shardtrain.cli.compose import compose, config_errors, resolved
from shardtrain.cli.overrides import normalise, quoted
from shardtrain.cli.quiet import quieten_libraries
from shardtrain.cli.sources import Folders, use_folders
from shardtrain.cli.sweep import sweep
from shardtrain.cli.train import train
from shardtrain.cli.usage import parser, usage
from shardtrain.errors import ConfigError, ShardingError

_SECONDS_FOR_FIRST_RANK = 10


def main() -> NoReturn:
    gc.freeze()  # what is imported stays, so no collection need walk it, not even the one at exit
    status = run(sys.argv[1:])
    if status and dist.is_initialized() and dist.get_world_size() > 1:
        # Shutting a process group down in order would wait for ranks that are stuck or gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def run(argv: list[str]) -> int:
    try:
        return _dispatch(argv)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except ShardingError as error:
        if not ranks.is_first_rank():
            # Rank 0 usually has the same error, and its exit ends this process: one message.
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1


def _dispatch(argv: list[str]) -> int:
    args = parser().parse_intermixed_args(argv)
    folders = use_folders(args.config_dir)
    if args.help:
        print(usage(folders))
        return 0
    quieten_libraries()
    overrides = normalise(args.overrides, folders)
    if args.cfg:
        _show_config(args, overrides)
        return 0
    if args.multirun:
        return sweep(overrides, args.config_dir, check_first=not args.skip_check, run=run)
    overrides = _with_run_dir(overrides)
    cfg = _settled(overrides)
    if cfg.dry_run:
        return _check(cfg, overrides, folders)
    sys.argv[1:] = [*argv, overrides[-1]]  # Lightning starts the other ranks with these
    train(cfg)
    return 0


def _with_run_dir(overrides: list[str]) -> list[str]:
    folder = run_dir.choose(_settled(overrides), overrides)
    return [*overrides, f"++run_dir={quoted(str(folder))}"]


def _settled(overrides: list[str]) -> DictConfig:
    cfg = compose(overrides)
    with config_errors():
        ranks.settle_ranks(cfg)
    resolved(cfg)  # so that a broken interpolation is reported here, wherever it is
    return cfg


def _check(cfg: DictConfig, overrides: list[str], folders: Folders) -> int:
    from shardtrain.cli.dry import check_job

    folder = Path(cfg.run_dir)
    run_dir.create(folder)
    if not (folder / "config.yaml").exists():
        run_dir.write_config(cfg)
    return check_job(cfg, lambda extra: _settled([*overrides, *normalise(extra, folders)]), folder)


def _show_config(args: argparse.Namespace, overrides: list[str]) -> None:
    cfg = _settled(_with_run_dir(overrides)) if args.resolve else compose(overrides)
    with config_errors():
        node = OmegaConf.select(cfg, args.package or "", default=ConfigError)
    if node is ConfigError:
        raise ConfigError(f"--package: the config has no key {args.package}.")
    if OmegaConf.is_config(node):
        node = resolved(node) if args.resolve else OmegaConf.to_container(node)
    print(yaml.safe_dump(node, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")
