"""The process's log: text or JSON lines on standard error, without floods or control characters."""

import json
import logging
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal, TextIO

from cachewatch.base import printable
from cachewatch.tasks import LOG_WINDOW, LogQuota

LEVELS = {"trace": 5, "debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

# Below warnings these log every request, or every frame with the password in it. The last is the demo's controller.
_TALKATIVE_LIBRARIES = ("websockets", "httpx2", "httpcore2", "cachewatch.testing")


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{_timestamp(record)} {record.levelname:<7} {record.getMessage()}"]
        if record.exc_info:
            # Indented, so that no text in an exception can pass for a line of the log.
            lines += ["    " + line for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(printable, lines))


class JSONFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _timestamp(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class FloodHandler(logging.StreamHandler[TextIO]):
    """Writes only so many lines a minute from one place in the code, then says how many it left out.

    Debug and trace lines are asked for, so they all pass.
    """

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(stream)
        self._clock = clock
        self._window_start = clock()
        self._quotas: dict[tuple[str, int], LogQuota] = {}
        self._left_out: dict[tuple[str, int], tuple[int, logging.LogRecord]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.end_window_if_due()
        if record.levelno > logging.DEBUG:
            try:
                message = record.getMessage()
            except Exception:
                self.handleError(record)
                return
            place = record.pathname, record.lineno
            if not self._quotas.setdefault(place, LogQuota(lines=30, repeats=3)).admits(message):
                count = self._left_out[place][0] + 1 if place in self._left_out else 1
                text = "left out %d similar lines; the last: %s"
                summary = logging.LogRecord(record.name, record.levelno, *place, text, (count, message), None)
                self._left_out[place] = count, summary
                return
        super().emit(record)

    def end_window_if_due(self) -> None:
        if self._clock() - self._window_start >= LOG_WINDOW:
            self.end_window()

    def end_window(self) -> None:
        self.acquire()
        try:
            for _, summary in self._left_out.values():
                super().emit(summary)
            self._quotas.clear()
            self._left_out.clear()
            self._window_start = self._clock()
        finally:
            self.release()


def set_up_logging(
    log_level: Literal["trace", "debug", "info", "warning", "error"] = "info",
    log_format: Literal["text", "json"] = "text",
) -> FloodHandler:
    """Send all logging to standard error. Calling it again changes the level and format.

    Args:
        log_level: The least that is logged. `debug` adds each request, without its query; `trace` adds each delta,
            redacted.
        log_format: With `json`, each line has `time`, `level`, `logger`, `message` and, for a bug, `exception`.
    """
    root = logging.getLogger()
    handler = next((each for each in root.handlers if isinstance(each, FloodHandler)), None)
    if handler is None:
        handler = FloodHandler(sys.stderr)
        root.addHandler(handler)
    handler.setFormatter(JSONFormatter() if log_format == "json" else TextFormatter())
    logging.addLevelName(LEVELS["trace"], "TRACE")
    logging.captureWarnings(True)
    root.setLevel(max(LEVELS[log_level], logging.INFO))
    logging.getLogger("cachewatch").setLevel(LEVELS[log_level])
    for name in _TALKATIVE_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
    return handler
