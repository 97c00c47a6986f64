"""Text for language models: plain files, JSON Lines, or files of token ids."""

import codecs
import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from pydoc_data import topics

import numpy as np
from lightning.pytorch import LightningModule
from torch.utils.data import Dataset, Subset

from shardtrain.errors import ConfigError
from shardtrain.plan.values import choice
from shardtrain.tasks.corpus import Piece, find_files, read_pieces
from shardtrain.tasks.language_model import LanguageModel
from shardtrain.tasks.settings import require_at_least
from shardtrain.tasks.stream import SampleStream, hold_out
from shardtrain.tasks.tokens import (
    TOKEN_SUFFIXES,
    ByteTokenizer,
    PretrainedTokenizer,
    TokenFile,
    Tokenizer,
    Windows,
    tokenise_once,
)

_CACHE_FORMAT = 1
_TOKEN_DTYPES = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]


class TextData(SampleStream):
    """Batches of `seq_len + 1` token ids. Without `path`, the text is Python's language reference.

    Text is tokenised once into `cache_dir` and memory-mapped from there.
    """

    def __init__(
        self,
        *,
        path: str | None = None,
        val_path: str | None = None,
        tokenizer: str = "bytes",
        seq_len: int = 64,
        batch_size: int = 16,
        val_samples: int = 96,
        text_key: str = "text",
        encoding: str = "utf-8",
        token_dtype: str = "uint16",
        cache_dir: str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        require_at_least(1, "data", seq_len=seq_len, val_samples=val_samples)
        self.path, self.val_path, self.tokenizer_name = path, val_path, tokenizer
        self.seq_len, self.val_samples, self.text_key = seq_len, val_samples, text_key
        self.encoding = _encoding(encoding)
        self.token_dtype = np.dtype(choice("data.token_dtype", token_dtype, _TOKEN_DTYPES))
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "shardtrain"
        self.cache_dir = Path(cache_dir or home).expanduser()
        self.vocab_size: int | None = None  # the model's

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        name = self.tokenizer_name
        return ByteTokenizer() if name.lower() == "bytes" else PretrainedTokenizer(name)

    def prepare_data(self) -> None:
        self.datasets()

    def setup(self, stage: str) -> None:
        if self.trainer is not None:
            self.check(self.trainer.lightning_module)

    def check(self, model: LightningModule) -> None:
        context = model.context if isinstance(model, LanguageModel) else self.seq_len
        if self.seq_len > context:
            raise ConfigError(
                f"data.seq_len: {self.seq_len} tokens are more than the model's context. "
                f"Set it to {context} or less."
            )
        self.vocab_size = model.vocab_size if isinstance(model, LanguageModel) else None
        for dataset in self.datasets():
            dataset[0]  # each sample's ids are checked as it is read

    def datasets(self) -> tuple[Dataset, Dataset]:
        if self.val_path is None:
            return hold_out(self._windows(self.path, "data.path", 2), self.val_samples)
        held_out = self._windows(self.val_path, "data.val_path", 1)
        first = range(min(len(held_out), self.val_samples))
        return self._windows(self.path, "data.path", 1), Subset(held_out, first)

    def _windows(self, path: str | None, key: str, needed: int) -> Windows:
        files = self._reference() if path is None else self._token_files(path, key)
        windows = Windows(files, self.seq_len, self.vocab_size)
        if len(windows) < needed:
            raise ConfigError(
                f"{key}: {path or 'the built-in text'} is empty or too short: it needs "
                f"{needed * self.seq_len + 1} tokens. Add text, or lower data.seq_len."
            )
        return windows

    def _reference(self) -> list[TokenFile]:
        texts = list(dict.fromkeys(topics.topics.values()))
        return [self._cached(texts, (Piece(text, ends_document=True) for text in texts))]

    def _token_files(self, path: str, key: str) -> list[TokenFile]:
        files = find_files(path, key)
        texts = [file for file in files if file.suffix.lower() not in TOKEN_SUFFIXES]
        ready = [file for file in files if file.suffix.lower() in TOKEN_SUFFIXES]
        if texts and ready:
            raise ConfigError(
                f"{key}: {path} holds both token ids ({ready[0].name}) and other files "
                f"({texts[0].name}). Pick one kind with a glob, such as "
                f"'{Path(path) / ('*' + ready[0].suffix)}'."
            )
        if ready:
            return [TokenFile(file, self.token_dtype) for file in ready]
        options = {"text_key": self.text_key, "encoding": self.encoding}
        stamps = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in texts]
        pieces = (piece for file in texts for piece in read_pieces(file, key=key, **options))
        return [self._cached((stamps, options), pieces)]

    def _cached(self, source: object, pieces: Iterable[Piece]) -> TokenFile:
        identity = repr((_CACHE_FORMAT, source, self.tokenizer.identity))
        name = hashlib.sha256(identity.encode()).hexdigest()[:32]
        try:
            return tokenise_once(pieces, self.tokenizer, self.cache_dir / name)
        except OSError as error:
            raise ConfigError(
                f"data.cache_dir: cannot write tokens to {self.cache_dir} ({error}). "
                "Name another folder."
            ) from None


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ConfigError(f"data.encoding: {name!r} is unknown. Try utf-8 or cp1252.") from None
