"""The cache as a Trio program holds it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Unpack, overload

import trio

from cachewatch.base import Duration, parse_duration
from cachewatch.cache import Filters, Query, check_function
from cachewatch.tasks import Portal, anywhere

from ._reader import Reader
from ._wait import Blocked, Wait, WaitTimeout
from ._watch import Watch

V = TypeVar("V")
T = TypeVar("T")


class Cache(Reader):
    """What `open_cache` gives: the synchronous reads, and ways to wait."""

    @property
    def __portal__(self) -> Portal | None:
        return self._engine.portal

    @anywhere
    async def ready(self, *, timeout: Duration | None = None) -> None:
        """Wait for the gate to open. `WaitTimeout` names the feeds that hold it, and their errors."""
        engine, seconds = self._engine, _seconds(timeout)
        with trio.move_on_after(seconds):
            await engine.until(engine.gate.opened.is_set)
        if engine.closed:
            raise engine.closed_error()
        if not engine.gate.opened.is_set():
            raise WaitTimeout(seconds, sorted(f.describe() for f in engine.gate.holders() or engine.gate.untried()))

    @overload
    def watch(self, kind: type[V], **filters: Unpack[Filters]) -> Watch[V]: ...
    @overload
    def watch(self, kind: str | Sequence[type | str] | None = None, **filters: Unpack[Filters]) -> Watch[Any]: ...
    def watch(self, kind: type | str | Sequence[type | str] | None = None, **filters: Unpack[Filters]) -> Watch[Any]:
        """Follow one kind, several or all: the current state, then the changes."""
        return Watch(self._engine, Query(kind, **filters))

    @anywhere
    async def wait_for(
        self,
        condition: Callable[[Reader], T | Blocked | None],
        *,
        timeout: Duration | None = None,
        quiet_for: Duration = 0,
        on_progress: Callable[[tuple[str, ...]], object] | None = None,
    ) -> T:
        """Wait until `condition(reader)` gives something true, and has done so for `quiet_for`; return that.

        It is evaluated between whole batches, and counts only while every feed that it reads is live. Keep it quick
        and free of side effects. `on_progress` is told what blocks the wait, whenever that changes.
        """
        check_function("condition", condition)
        if on_progress is not None:
            check_function("on_progress", on_progress)
        quiet = parse_duration(quiet_for, "quiet_for", allow_zero=True)
        result: T = await Wait(self._engine, condition, quiet, on_progress).run(_seconds(timeout))
        return result


def _seconds(timeout: Duration | None) -> float:
    return math.inf if timeout is None else parse_duration(timeout, "timeout", allow_zero=True)
