"""The one way to space out retries, and to log their failures without a flood."""

import logging
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import trio

from cachewatch.base import CachewatchError, describe_error

log = logging.getLogger("cachewatch")

T = TypeVar("T")

JITTER = 0.2
#: Seconds for which a `LogQuota` lasts.
LOG_WINDOW = 60.0

# Our own generator: drawing from the shared one would disturb a program that has seeded it.
jitter_source = random.Random()


def jittered(seconds: float) -> float:
    """Shortened at random by up to a fifth, so that many who wait don't come back together."""
    return seconds * (1 - JITTER * jitter_source.random())


def is_transient(status: int) -> bool:
    """Whether the same request may get a better HTTP answer later."""
    return status in (408, 429) or status >= 500


def asked_pause(headers: Mapping[str, str]) -> float:
    """The seconds that an answer's `Retry-After` asks for, as a number or a date; else 0. The caller bounds it."""
    asked = headers.get("retry-after", "")
    try:
        return seconds if math.isfinite(seconds := float(asked)) else 0
    except ValueError:
        from email.utils import mktime_tz, parsedate_tz

        date = parsedate_tz(asked)
        return mktime_tz(date) - time.time() if date and date[0] <= 9999 else 0


class Backoff:
    """Jittered delays that double from `minimum` to `maximum`."""

    __slots__ = ("_maximum", "_minimum", "_next")

    def __init__(self, minimum: float, maximum: float) -> None:
        self._minimum = self._next = minimum
        self._maximum = maximum

    def next_delay(self) -> float:
        delay, self._next = self._next, min(self._next * 2, self._maximum)
        return jittered(delay)

    async def sleep(self) -> None:
        await trio.sleep(self.next_delay())

    def reset(self) -> None:
        self._next = self._minimum


class LogQuota:
    """Admits so many `lines` of a log, and so many `repeats` of the same one."""

    def __init__(self, lines: int, repeats: int) -> None:
        self._lines = lines
        self._repeats = repeats
        self._admitted = Counter[str]()

    def admits(self, text: str) -> bool:
        if self._admitted.total() >= self._lines or self._admitted[text] >= self._repeats:
            return False
        self._admitted[text] += 1
        return True


class FailureLog:
    """Logs each new error at once, and one that keeps coming once a minute."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._quota: LogQuota | None = None
        self._since = -math.inf
        self._unlogged = 0

    def record(self, error: BaseException) -> None:
        text, now = describe_error(error), trio.current_time()
        if self._quota is None or now - self._since >= LOG_WINDOW:
            self._quota, self._since = LogQuota(lines=3, repeats=1), now
        if not self._quota.admits(text):
            self._unlogged += 1
            return
        more = f" (after {self._unlogged} more failures)" if self._unlogged else ""
        self._unlogged = 0
        expected = isinstance(error, CachewatchError | OSError)
        log.warning("%s failed: %s%s", self._subject, text, more, exc_info=None if expected else error)


async def retry(
    attempt: Callable[[], Awaitable[T]],
    errors: type[Exception] | tuple[type[Exception], ...],
    failures: FailureLog,
    *,
    delays: tuple[float, float] = (0.1, 30),
    give_up: Callable[[], bool] = lambda: False,
) -> T:
    """Call `attempt` until it returns, logging each of these `errors` and backing off, unless it is time to `give_up`.

    An attempt that outlasts the longest delay has done some good, so the delays start over.
    """
    backoff = Backoff(*delays)
    while True:
        began = trio.current_time()
        try:
            return await attempt()
        except errors as error:
            if give_up():
                raise
            failures.record(error)
        if trio.current_time() - began > delays[1]:
            backoff.reset()
        await backoff.sleep()
