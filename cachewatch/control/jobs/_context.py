"""What a handler is given beside its job."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cachewatch._checks import check_integer
from cachewatch.pipeline import Cache

from ._job import JobFailed, State, brief

KEPT_PROBLEMS = 20
MAX_MESSAGE_LENGTH = 4096
# How long after the last write each sort of news is worth another.
_REPORT_INTERVAL = 0.5
_ITEM_INTERVAL = 5.0


class Progress:
    """What a handler has reported, and how soon it should be written."""

    def __init__(self, max_errors: int | None) -> None:
        self.max_errors = max_errors
        self.message = ""
        self.total = self.done = self.failed = 0
        self.errors: tuple[str, ...] = ()
        self.warnings: tuple[str, ...] = ()
        self.interval = math.inf
        self.on_news: Callable[[], None] = lambda: None

    def note(self, interval: float) -> None:
        if interval < self.interval:
            self.interval = interval
            self.on_news()

    def take(self) -> dict[str, Any]:
        """The fields to write."""
        self.interval = math.inf
        percent = min(100.0, self.done / self.total * 100) if self.total else 0
        return {"progress": percent, "message": self.message, "errors": self.errors, "warnings": self.warnings}

    def verdict(self) -> tuple[State, str]:
        """How a job ends whose handler has returned."""
        if self.failed:
            return "error", f"{self.failed} of {self.done} items failed"
        return "warning" if self.warnings else "success", self.message


class JobContext:
    """A handler's way to read the cache and to report. It never blocks, and works from a plain handler's thread too."""

    def __init__(self, cache: Cache, progress: Progress, is_cancelled: Callable[[], bool]) -> None:
        self.cache = cache
        self._progress = progress
        self._is_cancelled = is_cancelled

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop. An async one is cancelled; a plain one has to look."""
        return self._is_cancelled()

    def report(self, message: str | None = None, *, total: int | None = None) -> None:
        """Say what is going on, or how many items there are."""
        self._check()
        if total is not None:
            self._progress.total = check_integer(total, "total", 0)
        if message is not None:
            self._progress.message = brief(message, MAX_MESSAGE_LENGTH)
        self._progress.note(_REPORT_INTERVAL)

    def item_done(self, *, error: object = None, warning: object = None) -> None:
        """Count one item. An error makes the job end as `error`, and raises `JobFailed` at the `max_errors`th."""
        self._check()
        progress = self._progress
        progress.done += 1
        if warning is not None and len(progress.warnings) < KEPT_PROBLEMS:
            progress.warnings += (brief(warning),)
        if error is not None:
            progress.failed += 1
            if len(progress.errors) < KEPT_PROBLEMS:
                progress.errors += (brief(error),)
        progress.note(_ITEM_INTERVAL)
        if progress.max_errors is not None and progress.failed >= progress.max_errors:
            raise JobFailed(f"stopped after {progress.failed} errors")

    def _check(self) -> None:
        if self.cancelled:
            raise JobFailed("the job has been stopped")
