"""Finding text files and reading them piece by piece."""

import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from shardtrain.errors import ConfigError

PIECE_CHARS = 1 << 18
MAX_RECORD_CHARS = 1 << 28

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_CLUTTER = {"__pycache__", "__macosx", "thumbs.db", "desktop.ini"}
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte order mark overrides data.encoding
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes are read as surrogates


class Piece(NamedTuple):
    """As much of a document as is tokenised at once."""

    text: str
    ends_document: bool


def find_files(path: str, key: str) -> list[Path]:
    """The file, the visible files below the folder, or those that the glob matches."""
    given = Path(path).expanduser()
    if given.is_dir():
        found = [file for file in given.rglob("*") if _is_visible(file.relative_to(given))]
    elif given.exists():
        found = [given]
    else:
        found = [Path(name) for name in glob.glob(str(given), recursive=True)]
        if not found:
            raise ConfigError(
                f"{key}: {given.absolute()} does not exist. Name a file, a folder or a glob."
            )
    files = sorted(file for file in found if file.is_file() and file.stat().st_size)
    if not files:
        raise ConfigError(f"{key}: {given} is empty. Name a file or folder that holds text.")
    return files


def read_pieces(file: Path, *, key: str, text_key: str, encoding: str) -> Iterator[Piece]:
    """A plain file is one document; in JSON Lines each line is one. Either may be gzipped."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    where = f"{key}: {file}"
    try:
        with _open_text(file, encoding) as text:
            if suffix in _JSON_SUFFIXES:
                yield from _records(text, where, text_key)
            else:
                yield from _plain(text, where)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise ConfigError(f"{where} cannot be read: {error}. Mend or remove it.") from None


def _is_visible(file: Path) -> bool:
    return not any(part.startswith(".") or part.lower() in _CLUTTER for part in file.parts)


def _open_text(file: Path, encoding: str) -> TextIO:
    raw = gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")  # noqa: SIM115
    found = json.detect_encoding(raw.peek(4))
    return io.TextIOWrapper(raw, found if found in _MARKED else encoding, errors="surrogateescape")


def _plain(text: TextIO, where: str) -> Iterator[Piece]:
    line, piece, blank = 1, _next_piece(text), True
    while piece:
        _require_text(piece, where, line)
        line += piece.count("\n")
        following = _next_piece(text)
        if not (blank := blank and piece.isspace()):  # a blank file is no document
            yield Piece(piece, ends_document=not following)
        piece = following


def _next_piece(text: TextIO) -> str:
    # Ending on a line break keeps words whole for the tokenizer.
    return text.read(PIECE_CHARS) + text.readline(PIECE_CHARS)


def _records(text: TextIO, where: str, text_key: str) -> Iterator[Piece]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS), ""), start=1):
        # Files that were joined with `cat` keep each one's byte order mark.
        if not (record := line.lstrip("\ufeff").strip()):
            continue
        _require_text(record, where, number)
        if len(line) == MAX_RECORD_CHARS:
            raise ConfigError(
                f"{where}, line {number}: over {MAX_RECORD_CHARS:,} characters. Split the record."
            )
        document = _text_of(record, f"{where}, line {number}", text_key)
        if document.strip():
            yield Piece(document.replace("\r\n", "\n"), ends_document=True)


def _text_of(line: str, where: str, text_key: str) -> str:
    shape = f'Each line must be one object, such as {{"{text_key}": "..."}}.'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where}: not JSON ({getattr(error, 'msg', error)}). {shape}") from None
    if not isinstance(record, dict):
        raise ConfigError(f"{where}: not a JSON object. {shape}")
    if text_key not in record:
        raise ConfigError(
            f"{where}: no field {text_key!r}. Set data.text_key to one of {list(record)[:10]}."
        )
    if not isinstance(record[text_key], str):
        raise ConfigError(f"{where}: the field {text_key!r} is not a string. {shape}")
    # Scraped text holds halves of escaped emoji, which no encoding can write.
    return re.sub("[\ud800-\udfff]", "\ufffd", record[text_key])


def _require_text(text: str, where: str, first_line: int) -> None:
    if bad := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise ConfigError(
            f"{where}, line {line}: a NUL, or bytes of another encoding. Save it as UTF-8 text, or "
            "set data.encoding (such as cp1252 or utf-16-le). Files of ids end in .bin or .npy."
        )
