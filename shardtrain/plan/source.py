"""Configs from their sources (mapping, DictConfig or YAML file), within limits on their size."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import yaml
from bs4.dammit import UnicodeDammit
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardtrain.errors import ConfigError
from shardtrain.plan.values import suggestion

MAX_FILE_BYTES = 2**20

_MERGE_TAG = "tag:yaml.org,2002:merge"


class Limits:
    """Counts the values of one config, aliases expanded. A few lines can stand for billions."""

    def __init__(self, key: str, source: object, depth: int = 16, values: int = 200_000) -> None:
        self.key, self.source = key, source  # the setting, and the file that it names
        self._depth, self._values, self._seen = depth, values, 0

    def count(self, depth: int) -> None:
        self._seen += 1
        if depth > self._depth:
            raise self.too_deep()
        if self._seen > self._values:
            raise ConfigError(
                f"{self.key}: {self.source} has more than {self._values:,} values, with aliases "
                "expanded. Replace long lists by globs, or by the name of a file that holds them."
            )

    def too_deep(self) -> ConfigError:
        return ConfigError(
            f"{self.key}: {self.source} is nested more than {self._depth} levels deep. "
            "Check for a value or YAML alias that contains itself."
        )


def plain_data(source: object) -> object:
    """A sharding config as plain dicts and lists."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source = read_yaml(path, Limits("sharding", path), yaml.safe_load)
    data = _copied(source, 0, Limits("sharding", "the config"))
    if isinstance(data, dict) and list(data) == ["sharding"]:
        data = data["sharding"]
    return {} if data is None else data


def _copied(value: object, depth: int, limits: Limits) -> object:
    limits.count(depth)
    if OmegaConf.is_config(value):
        value = _resolved(value)
    if isinstance(value, Mapping):
        return {key: _copied(item, depth + 1, limits) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_copied(item, depth + 1, limits) for item in value]
    return value


def _resolved(config: object) -> object:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        key = f"sharding.{error.full_key or ''}".replace("sharding.sharding", "sharding", 1)
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{key.rstrip('.')}: {reason}. Give it a value.") from None


def read_yaml(path: Path, limits: Limits, load: Callable[[str], object]) -> object:
    """`load` gets the file's text, once that is known to be within the limits."""
    key = limits.key
    text = read_text(path, key)
    try:
        if (root := yaml.compose(text, yaml.SafeLoader)) is not None:
            _check_nodes(root, key, 0, limits)
        return load(text)
    except RecursionError:
        raise limits.too_deep() from None
    # ValueError is for a scalar such as 2024-13-01, and OSError is OmegaConf's for a lone one.
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, OSError) as error:
        raise ConfigError(f"{key}: {path} is not valid YAML: {_fault(error, text)}") from None


def read_text(path: Path, key: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        files = path.parent.glob("*.y*ml") if os.path.isdir(path.parent) else ()
        siblings = sorted(map(str, files))
        near = f" {suggestion(str(path), siblings)}" if 0 < len(siblings) <= 20 else ""
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"{key}: cannot read {path}: {reason}. Give a mapping or a YAML file's path.{near}"
        ) from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(
            f"{key}: {path} is larger than {MAX_FILE_BYTES >> 20} MiB. "
            "Check that it is the config, and use globs instead of long lists."
        )
    # YAML has JSON's rule for Unicode. Any bytes are Mac Roman, so nothing is left to guess.
    encodings = [json.detect_encoding(content), "cp1252", "mac_roman"]
    text = UnicodeDammit(content or b"\n", user_encodings=encodings).unicode_markup or ""
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


def _check_nodes(node: yaml.Node, key: str, depth: int, limits: Limits) -> None:
    """Refuse aliases that expand past the limits, and repeated keys: YAML would keep the last."""
    limits.count(depth)
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(item, key, depth + 1, limits)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for name, item in node.value:
            word = name.value if isinstance(name.value, str) else "?"
            line = name.start_mark.line + 1
            inner = key if (depth, word) == (0, key) else f"{key}.{word}"
            if word in lines and name.tag != _MERGE_TAG:
                raise ConfigError(
                    f"{inner}: given twice, on lines {lines[word]} and {line} of "
                    f"{limits.source}. Remove or rename one of them."
                )
            lines[word] = line
            _check_nodes(item, inner, depth + 1, limits)


def _fault(error: Exception, content: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{str(error).splitlines()[0]}. Save it as plain UTF-8 text."
    number = error.problem_mark.line
    line = "".join(content.splitlines()[number : number + 1])
    fix = "Check the brackets, quotes and indentation there."
    if "alias" in f"{error.context} {error.problem}":
        fix = 'Put a glob that begins with * in quotes, as in "*.weight".'
    elif "\t" in line:
        fix = "Use spaces instead of tabs."
    elif "single document" in str(error.context):
        fix = "Keep one document in the file."
    return f"line {number + 1}: {error.problem}. {fix}"
