"""The one way to space out retries, and to log their failures without a flood."""

import logging
import math
import random

import trio

from cachewatch.base import CachewatchError, describe_error

log = logging.getLogger("cachewatch")

JITTER = 0.2

# Our own generator: drawing from the shared one would disturb a program that has seeded it.
jitter_source = random.Random()


class Backoff:
    """Delays that double from `minimum` to `maximum`, each shortened at random by up to a fifth."""

    __slots__ = ("_maximum", "_minimum", "_next")

    def __init__(self, minimum: float, maximum: float) -> None:
        self._minimum = self._next = minimum
        self._maximum = maximum

    def next_delay(self) -> float:
        delay, self._next = self._next, min(self._next * 2, self._maximum)
        return delay * (1 - JITTER * jitter_source.random())

    def reset(self) -> None:
        self._next = self._minimum


_REMINDER_INTERVAL = 60.0
_ERRORS_PER_INTERVAL = 3


class FailureLog:
    """Logs each new error at once, and one that keeps coming once a minute."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._logged: set[str] = set()
        self._since = -math.inf
        self._unlogged = 0

    def record(self, error: BaseException) -> None:
        text, now = describe_error(error), trio.current_time()
        if now - self._since >= _REMINDER_INTERVAL:
            self._logged.clear()
            self._since = now
        if text in self._logged or len(self._logged) >= _ERRORS_PER_INTERVAL:
            self._unlogged += 1
            return
        self._logged.add(text)
        more = f" (after {self._unlogged} more failures)" if self._unlogged else ""
        self._unlogged = 0
        expected = isinstance(error, CachewatchError | OSError)
        log.warning("%s failed: %s%s", self._subject, text, more, exc_info=None if expected else error)
