"""Where Hydra finds configs: by their path, in the user's folders, then in the package."""

import io
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardtrain.errors import ConfigError
from shardtrain.plan.source import MAX_FILE_BYTES, decoded, plain_data

_SUFFIXES = (".yaml", ".yml")
_MAX_DEPTH, _MAX_VALUES = 32, 50_000
_PACKAGE = Path(__file__).parent.parent
# A wheel has the two folders inside the package, a checkout beside it.
_HOME = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent


class Folders(ConfigSource):
    """`path` is the folder of `--config-dir`, if there is one."""

    @staticmethod
    def scheme() -> str:
        return "shardtrain"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any(folder.is_dir() for folder in self._folders(config_path))

    def is_config(self, config_path: str) -> bool:
        return self.find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file, group = self.find(config_path), config_path.partition("/")[0]
        if file is None:
            raise ConfigError(f"{group}: {config_path} does not exist.")
        package = None
        if group == "sharding":
            config = OmegaConf.create(_mapping(plain_data(file), group, file))
        elif group == "recipe":
            config, package = _as_recipe(_read(file, group)), "_global_"
        else:
            config = _read(file, group)
            package = self._get_header_dict(decoded(file.read_bytes()))["package"]
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def find(self, config_path: str) -> Path | None:
        group, _, name = config_path.partition("/")
        if name.lower().endswith(_SUFFIXES) and Path(name).expanduser().is_file():
            return Path(name).expanduser()
        folders = self._folders(group) if name else self._folders("")
        files = (f / f"{name or group}{suffix}" for f in folders for suffix in ("", *_SUFFIXES))
        return next((file for file in files if file.suffix in _SUFFIXES and file.is_file()), None)

    def _folders(self, group: str) -> list[Path]:
        own = [Path(self.path) / group] if self.path else []
        if group == "recipe":
            own += [Path(self.path) / "recipes"] if self.path else []
            return [*own, Path("recipes"), _HOME / "recipes"]
        # Other groups are not read from ./configs, which may belong to another Hydra app.
        own += [Path("configs/sharding")] if group == "sharding" else []
        return [*own, _HOME / "configs" / group]

    def options(self, group: str) -> list[str]:
        return self.list(group, ObjectType.CONFIG)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [entry for folder in self._folders(config_path) for entry in folder.glob("*")]
        groups = {entry.name for entry in entries if entry.is_dir()}
        groups |= set() if config_path else {"recipe"}
        configs = {entry.stem for entry in entries if entry.suffix in _SUFFIXES}
        kinds = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}
        return sorted(kinds[results_filter])


class _SearchPath(SearchPathPlugin):
    config_dir = ""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("shardtrain", f"shardtrain://{self.config_dir}")


def use_folders(config_dir: str | None) -> Folders:
    """Have Hydra read from these folders from now on."""
    if config_dir is not None and not Path(config_dir).is_dir():
        raise ConfigError(f"--config-dir: {config_dir} is not a folder.")
    _SearchPath.config_dir = str(Path(config_dir).absolute()) if config_dir else ""
    Plugins.instance().register(Folders)
    Plugins.instance().register(_SearchPath)
    return Folders("shardtrain", f"shardtrain://{_SearchPath.config_dir}")


def _read(file: Path, group: str) -> DictConfig:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{group}: {file} is over {MAX_FILE_BYTES >> 20} MiB. Is it YAML?")
        text = decoded(file.read_bytes())
        _require_modest(text, f"{group}: {file}")
        config: Any = OmegaConf.load(io.StringIO(text))
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        reason = str(error).replace('in "<file>", ', "at ")
        raise ConfigError(f"{group}: {file} is not valid YAML. Mend it:\n{reason}") from None
    if not config and group == "recipe":
        raise ConfigError(f"recipe: {file} is empty. Save it again, or leave recipe= out.")
    return _mapping(config, group, file)


def _require_modest(text: str, where: str) -> None:
    """From the parser's events, in which an alias is not expanded and nesting takes no stack."""
    anchored: dict[str, tuple[int, int]] = {}  # each one's values and depth
    open_nodes: list[tuple[str | None, int, int]] = []  # anchor, values before it, deepest outside
    values = deepest = 0
    events: Any = yaml.parse(text)
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values, deepest))
            values, deepest = values + 1, len(open_nodes)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, outside = open_nodes.pop()
            anchored[anchor or ""] = values - before, deepest - len(open_nodes)
            deepest = max(deepest, outside)
        elif isinstance(event, yaml.AliasEvent):
            is_inside_itself = any(anchor == event.anchor for anchor, _, _ in open_nodes)
            size, depth = anchored.get(str(event.anchor), (1, _MAX_DEPTH * is_inside_itself))
            values, deepest = values + size, max(deepest, len(open_nodes) + depth)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if deepest > _MAX_DEPTH:
            raise ConfigError(
                f"{where} is nested more than {_MAX_DEPTH} levels deep. Check line"
                f" {event.start_mark.line + 1} for a value or YAML alias that contains itself."
            )
        if values > _MAX_VALUES:
            raise ConfigError(
                f"{where} has more than {_MAX_VALUES:,} keys and values, with aliases expanded."
                " Put long lists in a file of their own, and name that."
            )


def _mapping(config: Any, group: str, file: Path) -> Any:
    if not isinstance(config, dict | DictConfig):
        raise ConfigError(f"{group}: {file} must hold `key: value` lines.")
    return config


def _as_recipe(recipe: DictConfig) -> DictConfig:
    """A recipe that names its own model or data class starts from none of the built-in settings."""
    content: Any = OmegaConf.to_container(recipe)
    defaults = content.get("defaults") or []
    if not isinstance(defaults, list):
        raise ConfigError("defaults: give a list, such as `defaults: [gpt]`.")
    chosen = {key.split("/")[-1] for entry in defaults if isinstance(entry, dict) for key in entry}
    own = {
        g
        for g in ("model", "data")
        if isinstance(content.get(g), dict) and "_target_" in content[g]
    }
    if "model" in own and "data" not in content:
        own.add("data")
    cleared = [{f"override /{group}": None} for group in sorted(own - chosen)]
    return OmegaConf.create({**content, "defaults": [*defaults, *cleared]})
