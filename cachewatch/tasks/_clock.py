"""The time of day, for what is recorded with one."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import trio

#: Set it to give the caches that are opened in this context another time of day.
WALL_CLOCK: ContextVar[Callable[[], float] | None] = ContextVar("wall clock", default=None)

_offsets: WeakKeyDictionary[object, float] = WeakKeyDictionary()


def wall_clock() -> Callable[[], float]:
    """A function that gives Unix time, on any thread. Under virtual time, it keeps step with Trio's clock."""
    if (replaced := WALL_CLOCK.get()) is not None:
        return replaced
    if not trio.lowlevel.in_trio_run() or not hasattr(clock := trio.lowlevel.current_clock(), "jump"):
        return time.time
    offset = _offsets.setdefault(clock, round(time.time() - clock.current_time()))
    return lambda: offset + clock.current_time()


def wall_time() -> float:
    """Unix time by `wall_clock`."""
    return wall_clock()()
