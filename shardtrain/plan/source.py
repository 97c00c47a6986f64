"""A config's source (mapping, DictConfig or YAML file) as plain dicts and lists."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardtrain.errors import ConfigError
from shardtrain.plan.values import suggestion

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 200_000  # counted after YAML aliases are expanded

_MERGE_TAG = "tag:yaml.org,2002:merge"


def plain_data(source: object) -> Any:
    if isinstance(source, str | os.PathLike):
        source = _read_yaml(Path(source).expanduser())
    data = _copied(source, 0, iter(range(MAX_VALUES)))
    if isinstance(data, dict) and list(data) == ["sharding"]:
        data = data["sharding"]
    return {} if data is None else data


def _copied(value: Any, depth: int, budget: Iterator[int]) -> Any:
    if depth > MAX_DEPTH:
        raise _too_deep()
    if next(budget, None) is None:
        raise _too_many()
    if OmegaConf.is_config(value):
        value = _resolved(value)
    if isinstance(value, Mapping):
        return {key: _copied(item, depth + 1, budget) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_copied(item, depth + 1, budget) for item in value]
    return value


def _resolved(config: Any) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        key = f"sharding.{error.full_key or ''}".replace("sharding.sharding", "sharding", 1)
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{key.rstrip('.')}: {reason}. Give it a value.") from None


def _read_yaml(path: Path) -> Any:
    content = decoded(_read_bytes(path))
    try:
        loader = _Loader(content)
        if (root := loader.get_single_node()) is None:
            return None
        _check_nodes(root, "", 0, iter(range(MAX_VALUES)))
        return loader.construct_document(root)
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a scalar such as 2024-13-01
        raise ConfigError(f"sharding: {path} is not valid YAML: {_fault(error, content)}") from None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        siblings = (
            sorted(map(str, path.parent.glob("*.y*ml"))) if os.path.isdir(path.parent) else []
        )
        near = f" {suggestion(str(path), siblings)}" if 0 < len(siblings) <= 20 else ""
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"sharding: cannot read {path}: {reason}. Give a mapping or a YAML file's path.{near}"
        ) from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(
            f"sharding: {path} is larger than {MAX_FILE_BYTES >> 20} MiB. "
            "Check that it is the sharding config, and use globs instead of long lists."
        )
    return content


def decoded(content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content))  # YAML has JSON's rule
    except UnicodeDecodeError:  # an old Windows editor
        text = content.decode("cp1252", errors="replace")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


class _Loader(yaml.SafeLoader):
    """Stops at the depth limit while parsing, before Python's own stack does."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > MAX_DEPTH:
            raise _too_deep()
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _check_nodes(node: yaml.Node, key: str, depth: int, budget: Iterator[int]) -> None:
    """Refuse aliases that expand past the limits, and repeated keys: YAML would keep the last."""
    if depth > MAX_DEPTH:
        raise _too_deep()
    if next(budget, None) is None:
        raise _too_many()
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(item, key, depth + 1, budget)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for name, item in node.value:
            word, line = (
                name.value if isinstance(name.value, str) else "?",
                name.start_mark.line + 1,
            )
            inner = key if (depth, word) == (0, "sharding") else f"{key}.{word}"
            if word in lines and name.tag != _MERGE_TAG:
                raise ConfigError(
                    f"sharding{inner}: given twice, on lines {lines[word]} and {line}. "
                    "Remove or rename one of them."
                )
            lines[word] = line
            _check_nodes(item, inner, depth + 1, budget)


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


def _too_deep() -> ConfigError:
    return ConfigError(
        f"sharding: nested more than {MAX_DEPTH} levels deep. "
        "Check for a value or YAML alias that contains itself."
    )


def _too_many() -> ConfigError:
    return ConfigError(
        f"sharding: more than {MAX_VALUES:,} values, with aliases expanded. "
        "Use globs instead of long lists."
    )
