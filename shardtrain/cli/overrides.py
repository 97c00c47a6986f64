"""Overrides as people type them, rewritten into what Hydra's grammar wants."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from shardtrain.cli.sources import Folders
from shardtrain.errors import ConfigError
from shardtrain.plan.values import suggestion

_RUN_DIR_ALIASES = {"hydra.run.dir", "hydra.sweep.dir"}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def normalise(typed: list[str], folders: Folders) -> list[str]:
    """Paths need no quotes, and new keys no `+`: each is checked against what it configures."""
    overrides = [_normalised(override, folders) for override in typed]
    keys = {key_of(override) for override in overrides}
    if "recipe" not in keys and keys & {"model", "model._target_"}:
        # The default recipe and data belong to the built-in GPT.
        own_model = "model._target_" in keys
        if own_model or "model=gpt" not in overrides:
            overrides.insert(0, "~recipe")
        if own_model and not any(key.partition(".")[0] == "data" for key in keys):
            overrides.insert(0, "~data")
    return overrides


def _normalised(override: str, folders: Folders) -> str:
    if override.startswith("~"):
        return override
    key, value = key_of(override), override.partition("=")[2]
    if "=" not in override or not key:
        raise ConfigError(f"{override}: not an override. Write key=value; --help has examples.")
    # A slip inside brackets or quotes stays an error, instead of turning into text.
    if value[:1] + value[-1:] not in ("[]", "{}", "''", '""'):
        try:
            OverridesParser.create().parse_override(f"key={value}")
        except HydraException:
            value = quoted(value)
    if key in _RUN_DIR_ALIASES:
        return f"++run_dir={value}"
    if key.startswith(("hydra.", "hydra/")):
        return f"{override.partition('=')[0]}={value}"
    if "." in key or not folders.is_group(key) or value.startswith("{"):
        return f"++{key}={value}"
    if value.lower() == "null":
        return f"~{key}"
    _require_options(key, value, folders)
    return f"{key}={value}"


def _require_options(group: str, value: str, folders: Folders) -> None:
    override = OverridesParser.create().parse_override(f"{group}={value}")
    if override.is_sweep_override():
        return
    names = override.value()
    for name in map(str, names if isinstance(names, list) else [names]):
        if folders.is_config(f"{group}/{name}"):
            continue
        if name.lower().endswith((".yaml", ".yml")):
            raise ConfigError(f"{group}: the file {name} does not exist. Check the path.")
        raise ConfigError(
            f"{group}: {name!r} is unknown. {suggestion(name, folders.options(group))}"
        )
