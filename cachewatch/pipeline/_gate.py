"""The gate: it opens once, when the first complete snapshots have been applied."""

import logging
import math
from typing import Protocol

import trio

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

    async def run(self) -> None:
        with self._grace:
            await self.opened.wait()
        if not self.opened.is_set() and not self.holders():
            self._open()

    def _open(self) -> None:
        self.opened.set()
        try:
            if self._extra is not None:
                self._extra.set()
        except Exception:
            log.exception("gate.set() failed")
