"""Typed values out of a config, with errors that begin with the YAML key."""

import difflib
import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

from shardtrain.errors import ConfigError

T = TypeVar("T")

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|b)?")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def listed(words: Iterable[object], last: str = "or") -> str:
    *others, final = map(str, words)
    return f"{', '.join(others)} {last} {final}" if others else final


def divisors(number: int) -> str:
    """The sizes that would divide `number`, as words, up to the largest tensor axis in use."""
    return listed(size for size in range(1, min(number, 64) + 1) if number % size == 0)


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest of `known`, or else all of them."""
    nearest = difflib.get_close_matches(word[:200], known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use {listed(known)}."


def wrong(key: str, value: object, expected: str) -> ConfigError:
    return ConfigError(f"{key}: got {reprlib.repr(value)}. Give {expected}.")


def fields(key: str, value: object, known: Collection[str]) -> dict[str, object]:
    """A mapping's entries, less those that `null` removes."""
    if not isinstance(value, Mapping):
        raise wrong(key, value, f"a mapping with the keys {listed(known)}")
    found: dict[str, object] = {}
    for written, entry in value.items():
        name = _folded(str(written))
        if name not in known:
            raise ConfigError(f"{key}.{written}: unknown key. {suggestion(name, known)}")
        if name in found:
            raise ConfigError(f"{key}.{name}: given twice. Remove one of them.")
        found[name] = entry
    return {name: entry for name, entry in found.items() if entry is not None}


def choice(key: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str):
        raise wrong(key, value, listed(known))
    if (word := _folded(value)) not in known:
        raise ConfigError(f"{key}: unknown value {reprlib.repr(value)}. {suggestion(word, known)}")
    return word


def truth(value: object) -> bool | None:
    """The boolean that a value spells, if any."""
    if isinstance(value, str):
        return _TRUTH.get(_folded(value))
    return value if isinstance(value, bool) else None


def flag(key: str, value: object) -> bool:
    if (answer := truth(value)) is None:
        raise wrong(key, value, "true or false")
    return answer


def number(key: str, value: object, expected: str = "a number") -> float:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(result := float(value)):
                return result
    raise wrong(key, value, expected)


def integer(key: str, value: object, least: int | None = None) -> int:
    expected = "a whole number" if least is None else f"a whole number, {least} or more"
    result = number(key, value, expected)
    if not result.is_integer() or (least is not None and result < least):
        raise wrong(key, value, expected)
    return int(result)


def natural(key: str, value: object) -> int:
    return integer(key, value, least=0)


def memory_size(key: str, value: object) -> int:
    expected = "one device's memory with its unit, such as 80GiB or 80GB"
    if not (match := _SIZE.fullmatch(str(value).strip().lower()[:40])):
        raise wrong(key, value, expected)
    number, prefix, binary = match.groups()
    size = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    if size < (1 if match[0].endswith("b") else 1000):  # a bare 80 does not mean bytes
        raise wrong(key, value, expected)
    return size


def text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise wrong(key, value, "a name, in quotes")
    return value.strip()


def several(key: str, value: object, read: Callable[[str, object], T]) -> tuple[T, ...]:
    """A list, or one item written without the brackets."""
    if not isinstance(value, list | tuple):
        return (read(key, value),)
    return tuple(read(f"{key}[{index}]", item) for index, item in enumerate(value))


def _folded(word: str) -> str:
    return word.strip().lower().replace("-", "_")
