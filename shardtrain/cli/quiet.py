"""Drops what the libraries say that the app says itself, or that no user can act on."""

import logging
import re
import warnings

_WARNINGS = (
    r".*does not have many workers",
    r"The `srun` command is available",
    r"Checkpoint directory .* exists and is not empty",  # as it is at every restart
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # from torch to Lightning
)
_NOTICES = re.compile(
    r"[GT]PU available|. Tip: |Initializing distributed|-+\ndistributed_backend|LOCAL_RANK: "
    r"|Using .*Mixed Precision|Restor(ing|ed all) states|SLURM auto-requeueing|`weights_only` was"
    r"|`Trainer.fit` stopped: `max_|`Trainer\(\w+=1(.0)?\)` was configured"
)


def quieten_libraries() -> None:
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message)
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("lightning") and isinstance(logger, logging.Logger):
            logger.addFilter(_is_news)
    logging.getLogger("hydra.utils").disabled = True  # it logs the errors that it raises


def _is_news(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not _NOTICES.match(record.getMessage())
