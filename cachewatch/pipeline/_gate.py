"""The gate, which opens once the first complete snapshots are applied, and the rule for readiness after that."""

import logging
import math
from collections.abc import Callable
from typing import Protocol

import attrs
import trio

from cachewatch.base import format_duration
from cachewatch.cache import FeedState, State

log = logging.getLogger("cachewatch")

#: Discovered feeds can't hold the gate, yet most users mean "with my models in it" when they wait for it.
#: So it stays shut while their first attempts keep ending, and no longer than this after the last one that did.
DISCOVERY_GRACE = 3.0


class Gate(Protocol):
    """Anything to set, such as a `trio.Event` or a `threading.Event`."""

    def set(self) -> object: ...


class Gatekeeper:
    def __init__(self, state: State, extra: Gate | None) -> None:
        self._state = state
        self._extra = extra
        self._grace = trio.CancelScope()
        self._untried = -1
        self.opened = trio.Event()

    def holders(self) -> list[FeedState]:
        """The required feeds that have yet to sync."""
        return [feed for feed in self._state.not_live if feed.required and not feed.confirmed]

    def untried(self) -> list[FeedState]:
        return [feed for feed in self._state.not_live if feed.parent and feed.source.required and not feed.attempted]

    def check(self) -> None:
        if self.opened.is_set():
            return
        if self.holders():
            self._grace.deadline, self._untried = math.inf, -1
        elif not (untried := len(self.untried())):
            self._open()
        elif untried != self._untried:
            self._grace.deadline, self._untried = trio.current_time() + DISCOVERY_GRACE, untried

    async def run(self, on_open: Callable[[], None]) -> None:
        """Open when the grace runs out, which no feed tells of."""
        with self._grace:
            await self.opened.wait()
        if not self.opened.is_set() and not self.holders():
            self._open()
            on_open()

    def _open(self) -> None:
        self.opened.set()
        try:
            if self._extra is not None:
                self._extra.set()
        except Exception:
            log.exception("gate.set() failed")


@attrs.frozen
class ReadinessRule:
    max_staleness: float
    #: Whether what a warm start restored counts as ready before its feed has confirmed it.
    accept_restored: bool = False

    def fails(self, state: State, feed: FeedState, gate_open: bool) -> bool:
        if not feed.required or feed.status == "live" or feed in state.unready:
            return feed.required and feed in state.unready
        if not feed.readable or not (feed.confirmed or gate_open or self.accept_restored):
            return True
        return state.clock() - feed.not_live_since > self.max_staleness

    def is_ready(self, state: State, gate_open: bool) -> bool:
        if not gate_open and not (self.accept_restored and all(f.readable for f in state.not_live if f.required)):
            return False
        return not any(self.fails(state, feed, gate_open) for feed in (*state.not_live, *state.unready))

    def lines(self, state: State, gate_open: bool) -> tuple[str, ...]:
        return tuple(self._line(state, feed, gate_open) for feed in sorted(state.feeds(), key=str))

    def _line(self, state: State, feed: FeedState, gate_open: bool) -> str:
        live = feed.status == "live"
        sign = "-" if self.fails(state, feed, gate_open) else "+" if live else "!"
        age = "" if live else f" for {format_duration(state.clock() - feed.not_live_since)}"
        bad = f"{count} undecodable" if (count := len(feed.undecodable())) else None
        reasons = "; ".join(filter(None, [feed.error, state.unready.get(feed), feed.warning, bad]))
        return f"[{sign}]{feed} {feed.status}{age}" + (f": {reasons}" if reasons else "")
