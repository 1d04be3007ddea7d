"""An upstream in memory, for tests of code that reads a cache."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

import trio

from cachewatch.base import FeedError
from cachewatch.cache import Bad, Kind, Op, Put, Remove
from cachewatch.pipeline import Sink, Source, SourceOptions

_Key = tuple[str, str, str]


class ScriptedSource(Source):
    """Holds entities and serves them as a real upstream would: a snapshot on connecting, then changes and pings.

    Its methods are synchronous, and what they change before the next `await` arrives as one batch.

    Args:
        name: The source's name, in keys and in health.
        kinds: The kinds of its entities.
        page_size: How many entities go in each batch of a snapshot.

    Attributes:
        attempts: When each connection was attempted, on Trio's clock.
    """

    def __init__(
        self, name: str, kinds: Sequence[Kind[Any]], *, page_size: int = 500, **options: Unpack[SourceOptions]
    ) -> None:
        super().__init__(name, **options)
        self.kinds = tuple(kinds)
        self.attempts: list[float] = []
        self._page_size = page_size
        self._entities: dict[_Key, Put | Bad] = {}
        self._unsent: list[Op] | None = None  # None while no one is connected
        self._failures: deque[Exception] = deque()
        self._cuts: deque[int] = deque()
        self._outages: list[Exception] = []
        self._stalls = 0
        self._wake = trio.lowlevel.ParkingLot()

    def put(self, kind: str, name: str, value: Any, scope: str = "") -> None:
        """Add an entity upstream, or replace its value."""
        self._entities[kind, scope, name] = op = Put(kind, name, value, scope)
        self.send([op])

    def remove(self, kind: str, name: str, scope: str = "") -> None:
        """Remove an entity upstream."""
        self._entities.pop((kind, scope, name), None)
        self.send([Remove(kind, name, scope)])

    def corrupt(self, kind: str, name: str, scope: str = "") -> None:
        """Make an entity undecodable, until it is put again."""
        self._entities[kind, scope, name] = op = Bad("corrupted on purpose", kind, name, scope)
        self.send([op])

    def send(self, ops: Iterable[Op]) -> None:
        """Send ops to a connected cache, without changing what later snapshots hold."""
        if self._unsent is not None:
            self._unsent += ops
            self._wake.unpark_all()

    def fail(self, error: Exception | None = None) -> None:
        """Break the connection, or the next one. Changes that were not sent yet are lost with it."""
        self._failures.append(error or FeedError("connection lost"))
        self._wake.unpark_all()

    def cut_next_snapshot(self, *, after: int) -> None:
        """Break the connection once the next snapshot has sent so many entities."""
        self._cuts.append(after)

    @contextmanager
    def outage(self, error: Exception | None = None) -> Iterator[None]:
        """Break the connection, and refuse new ones."""
        self._outages.append(error := error or FeedError("connection refused"))
        self._wake.unpark_all()
        try:
            yield
        finally:
            self._outages.remove(error)

    @contextmanager
    def stall(self) -> Iterator[None]:
        """Say nothing, without closing."""
        self._stalls += 1
        try:
            yield
        finally:
            self._stalls -= 1
            self._wake.unpark_all()

    async def watch(self, sink: Sink) -> None:
        self.attempts.append(trio.current_time())
        try:
            await self._faults()
            await self._snapshot(sink)
            while True:
                await self._faults()
                if self._unsent:
                    batch, self._unsent = self._unsent, []
                    await sink.send(batch)
                    continue
                sink.alive()
                with trio.move_on_after(sink.idle_timeout / 3):
                    await self._wake.park()
        finally:
            self._unsent = None

    async def _snapshot(self, sink: Sink) -> None:
        await sink.begin_snapshot()
        cut = self._cuts.popleft() if self._cuts else None
        entities, self._unsent = list(self._entities.values())[:cut], []
        for start in range(0, len(entities), self._page_size):
            await self._faults()
            await sink.send(entities[start : start + self._page_size])
        if cut is not None:
            raise FeedError("connection lost during the snapshot")
        await sink.end_snapshot()

    async def _faults(self) -> None:
        while self._stalls:
            await self._wake.park()
        if self._failures:
            raise self._failures.popleft()
        if self._outages:
            raise self._outages[-1].with_traceback(None)
