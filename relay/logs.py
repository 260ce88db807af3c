"""Logging: JSON for a machine, columns for a terminal, and no flood from a fault that lasts."""

import logging
import sys
import time
from typing import Any, Literal

import structlog

from relay.stderr import stderr

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()

_REPEAT_AFTER_S = 30.0
_FLUSH_AT_EXIT_S = 1.0


def configure(level: str, form: Literal["auto", "json", "text"]) -> None:
    terminal = sys.stderr.isatty()
    renderer: Any = structlog.processors.JSONRenderer()
    if form == "text" or (form == "auto" and terminal):
        # Shown by repr, a row's text cannot carry escapes to the terminal.
        renderer = structlog.dev.ConsoleRenderer(
            colors=terminal,
            repr_native_str=True,
            pad_level=False,
            sort_keys=False,
            exception_formatter=structlog.dev.plain_traceback,
        )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: stderr,
    )
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    stderr.flush_timeout_s = _FLUSH_AT_EXIT_S


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The rest of a library's message can quote the data that it was handling.
        summary = record.getMessage().partition("\n")[0][:200]
        error = record.exc_info and record.exc_info[0] and record.exc_info[0].__name__
        log.warning("a library complained", library=record.name, message=summary, error=error)


class Alarm:
    """A fault that may repeat: logged at once, then twice a minute, and when it ends."""

    def __init__(self, event: str, ended: str | None = None) -> None:
        self._event = event
        self._ended = ended
        self._logged_at_s: float | None = None
        self.times = 0
        #: The latest cause, for as long as the fault lasts.
        self.cause: str | None = None

    def report(self, cause: str, times: int = 1, **fields: object) -> None:
        self.cause = cause
        self.times += times
        now_s = time.monotonic()
        if self._logged_at_s is None or now_s - self._logged_at_s >= _REPEAT_AFTER_S:
            self._logged_at_s = now_s
            log.warning(self._event, cause=cause, times=self.times, **fields)

    def end(self) -> None:
        if self.cause is not None and self._ended:
            log.info(self._ended, times=self.times)
        self.cause, self._logged_at_s, self.times = None, None, 0
