"""What is kept of failing keys, and what `cachewatch reconcilers` says of a reconciler."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Literal

import attrs

from cachewatch.base import describe_error
from cachewatch.cache import Key
from cachewatch.tasks import wall_time

#: Of so many keys the error is kept, which is at most 1,000 characters. The others are only counted.
MAX_ERRORS = 1000

#: Is told of the end of each pass, by reconciler, key and error; and, with no key, of an error in what wakes it.
Observer = Callable[[str, Key | None, BaseException | None], None]


@attrs.define
class Failure:
    key: Key
    #: Unix time.
    since: float
    count: int = 0
    error: str = ""
    terminal: bool = False


class Failures:
    """The keys whose last pass failed."""

    def __init__(self) -> None:
        self.keys: dict[Key, Failure] = {}
        #: Those that have their error.
        self.described: dict[Key, Failure] = {}

    def record(self, key: Key, error: BaseException, *, terminal: bool) -> None:
        if (failure := self.keys.get(key)) is None:
            failure = self.keys[key] = Failure(key, wall_time())
        failure.count += 1
        failure.terminal = terminal
        if key in self.described or len(self.described) < MAX_ERRORS:
            failure.error = describe_error(error)
            self.described[key] = failure

    def clear(self, key: Key) -> None:
        self.keys.pop(key, None)
        self.described.pop(key, None)

    def clear_terminal(self, key: Key) -> None:
        """For an object that is gone, since no pass will come to clear it."""
        if key in self.keys and self.keys[key].terminal:
            self.clear(key)


@attrs.frozen
class FailingKey:
    source: str
    kind: str
    scope: str
    name: str
    error: str
    failures: int
    since: datetime
    #: "running", "waiting" for a worker, "held" for live data, "scheduled", or "terminal": only a change will wake it.
    state: str
    next_try: datetime | None


@attrs.frozen
class Report:
    """The counts are None unless it runs here: another process may have any number."""

    name: str
    kind: str
    state: Literal["starting", "standby", "running"]
    #: Why it does not run here.
    reason: str | None = None
    waiting: int | None = None
    running: int | None = None
    scheduled: int | None = None
    held: int | None = None
    held_for: list[str] = attrs.Factory(list)
    failing: int | None = None
    failing_keys: list[FailingKey] = attrs.Factory(list)
