"""Where Hydra finds configs: by their path, in the user's folders, then in the package."""

import io
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from shardtrain.errors import ConfigError
from shardtrain.plan.source import Limits, plain_data, read_text, read_yaml

_SUFFIXES = (".yaml", ".yml")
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
            config = _mapping(plain_data(file), group, file)
        elif group == "recipe":
            config, package = _as_recipe(_read(file, group)), "_global_"
        else:
            config = _read(file, group)
            package = self._get_header_dict(read_text(file, group))["package"]
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def find(self, config_path: str) -> Path | None:
        group, _, name = config_path.partition("/")
        if name.lower().endswith(_SUFFIXES) and Path(name).expanduser().is_file():
            return Path(name).expanduser()
        folders = self._folders(group if name else "")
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
    """Puts `Folders` on Hydra's search path."""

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
    limits = Limits(group, file, depth=32, values=50_000)
    config = read_yaml(file, limits, lambda text: OmegaConf.load(io.StringIO(text)))
    if not config and group == "recipe":
        raise ConfigError(f"recipe: {file} is empty. Save it again, or leave recipe= out.")
    return _mapping(config, group, file)


def _mapping(config: object, group: str, file: Path) -> DictConfig:
    if not isinstance(config, dict | DictConfig):
        raise ConfigError(f"{group}: {file} must hold `key: value` lines.")
    return config if isinstance(config, DictConfig) else OmegaConf.create(config)


def _as_recipe(recipe: DictConfig) -> DictConfig:
    """A recipe that names its own model or data class starts from none of the built-in settings."""
    content: Any = OmegaConf.to_container(recipe)
    defaults = content.get("defaults") or []
    if not isinstance(defaults, list):
        raise ConfigError("defaults: give a list, such as `defaults: [gpt]`.")
    chosen = {key.split("/")[-1] for entry in defaults if isinstance(entry, dict) for key in entry}
    sections = (group for group in ("model", "data") if isinstance(content.get(group), dict))
    own = {group for group in sections if "_target_" in content[group]}
    if "model" in own and "data" not in content:
        own.add("data")
    cleared = [{f"override /{group}": None} for group in sorted(own - chosen)]
    return OmegaConf.create({**content, "defaults": [*defaults, *cleared]})
