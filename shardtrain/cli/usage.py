"""The command's flags, and its --help."""

import argparse
import itertools
import textwrap

from shardtrain.cli.sources import Folders
from shardtrain.plan.source import read_text

_INTRODUCTION = """\
Train a LightningModule, sharded as a YAML config says.

  shardtrain strategy=sharded                    a small GPT on two ranks
  shardtrain recipe=NAME trainer.devices=8       a recipe, with any key changed
  shardtrain recipe=NAME dry_run=true            check the job here, without its hardware
  shardtrain model._target_=my_module.Model data._target_=my_module.Data

keys: model, data, trainer, strategy, sharding, callbacks, logger, seed, run_dir,
  ckpt_path, dry_run, check. `--cfg job` shows their values.
exit status: 0 success, 1 the job or a check failed, 2 the config is wrong,
  3 a check could not run, 128 + N signal N stopped the job after a checkpoint."""


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        prog="shardtrain",
        usage="shardtrain [flags] [key=value ...]",
        description=_INTRODUCTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    add = flags.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("-h", "--help", action="store_true", help="show this help")
    add("-m", "--multirun", action="store_true", help="one job per setting, as in seed=1,2,3")
    add("--skip-check", action="store_true", help="submit a sweep without its dry runs")
    add("-c", "--cfg", choices=["job"], help="show the config instead of running")
    add("-p", "--package", metavar="KEY", help="with --cfg: show only this key")
    add("--resolve", action="store_true", help="with --cfg: resolve ${...} and auto")
    add("-cd", "--config-dir", metavar="DIR", help="look for GROUP/NAME.yaml here first")
    return flags


def usage(folders: Folders) -> str:
    sections = [parser().format_help()]
    for group, title in (("recipe", "recipes"), ("sharding", "sharding presets")):
        lines = [_line(name, _purpose(folders, group, name)) for name in folders.options(group)]
        sections.append("\n".join([f"{title} ({group}=NAME, or a YAML file's path):", *lines, ""]))
    groups = ("strategy", "model", "data", "logger")
    choices = [_line(f"{group}=", ", ".join(folders.options(group))) for group in groups]
    return "\n".join([*sections, "other choices:", *choices])


def _purpose(folders: Folders, group: str, name: str) -> str:
    """The first sentence of the file's opening comment."""
    file = folders.find(f"{group}/{name}")
    lines = read_text(file, group).splitlines() if file else []
    comment = itertools.takewhile(lambda line: line.startswith("#"), lines)
    text = " ".join(line.lstrip("# ") for line in comment if "@package" not in line)
    return text.partition(". ")[0].removesuffix(".")


def _line(name: str, text: str) -> str:
    return textwrap.fill(f"  {name:<15} {text}", 80, subsequent_indent=" " * 18)
