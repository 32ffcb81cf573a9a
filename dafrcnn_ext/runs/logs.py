"""Where log messages go. Each context leaves the loggers as it found them."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tqdm import tqdm

from .layout import LOG_FILE

LOGGERS = ("detectron2", "fvcore", "dafrcnn_ext")


@contextmanager
def log_quietly() -> Iterator[None]:
    """For commands: only this package's messages go to standard error, and under torchrun only rank 0's."""
    handler = _ProgressBarSafeHandler() if os.environ.get("RANK", "0") == "0" else logging.NullHandler()
    handler.addFilter(logging.Filter("dafrcnn_ext"))
    with ExitStack() as stack, warnings.catch_warnings():
        # Detectron2's use of older PyTorch calls is nothing that a user can act on.
        warnings.filterwarnings("ignore", module=r"detectron2\.|torch\.functional")
        for name in LOGGERS:
            stack.enter_context(_replace_handlers(logging.getLogger(name), [handler]))
        yield


@contextmanager
def log_to_run(run: Path) -> Iterator[None]:
    """Also append every message to the log.txt of `run`. The caller's handlers get what they would have got."""
    run.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack, closing(logging.FileHandler(run / LOG_FILE, encoding="utf-8", delay=True)) as handler:
        handler.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
        for logger in map(logging.getLogger, LOGGERS):
            stack.enter_context(_replace_handlers(logger, [handler, _ForwardingHandler(logger)]))
        yield


class _ProgressBarSafeHandler(logging.Handler):
    """Writes to standard error on a line of its own, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


class _ForwardingHandler(logging.Handler):
    """Treats a record as `logger` does at the time of construction."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__(logger.getEffectiveLevel())
        self._logger = logging.Logger(logger.name)
        self._logger.handlers = logger.handlers
        self._logger.parent = logger.parent
        self._logger.propagate = logger.propagate

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.callHandlers(record)


@contextmanager
def _replace_handlers(logger: logging.Logger, handlers: list[logging.Handler]) -> Iterator[None]:
    """Within this, `logger` sends its messages from level INFO to `handlers` alone."""
    previous_handlers = logger.handlers
    previous_level = logger.level
    previous_propagate = logger.propagate
    logger.handlers = handlers
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = previous_handlers
        logger.propagate = previous_propagate
        logger.setLevel(previous_level)
