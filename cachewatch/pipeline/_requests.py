"""The readings that waits have asked one source for. Many requests make one reading, and the readings are paced."""

import math
from collections.abc import Callable

import trio

#: Seconds between two requested readings of one scope, and of any two.
_SCOPE_GAP = 1.0
_SOURCE_GAP = 0.05


class ReadingRequests:
    def __init__(self) -> None:
        self._asked: dict[tuple[str, str], None] = {}  # by source and scope: a link takes those of what it carries
        self._waiting: dict[tuple[str, str], trio.Event] = {}
        self._takers = trio.lowlevel.ParkingLot()
        self._served: dict[tuple[str, str], float] = {}  # those of the last moments, oldest first
        self._turn = trio.Lock()
        self._next_turn = -math.inf

    def add(self, source: str, scope: str) -> None:
        self._asked[source, scope] = None
        self._takers.unpark_all()
        if (event := self._waiting.get((source, scope))) is not None:
            event.set()

    def discard(self, source: str, scope: str) -> None:
        """A reading begins, which answers every request so far."""
        self._asked.pop((source, scope), None)

    async def until_due(self, source: str, scope: str) -> None:
        key = source, scope
        if key not in self._asked:
            event = self._waiting[key] = trio.Event()
            try:
                await event.wait()
            finally:
                if self._waiting.get(key) is event:
                    del self._waiting[key]
        await trio.sleep_until(self._served.get(key, -math.inf) + _SCOPE_GAP)
        async with self._turn:
            await trio.sleep_until(self._next_turn)
            now = trio.current_time()
            self._next_turn = now + _SOURCE_GAP
            self._served = {each: at for each, at in self._served.items() if at + _SCOPE_GAP > now} | {key: now}

    async def take_all(self, is_wanted: Callable[[str, str], bool]) -> list[tuple[str, str]]:
        """For a link, which passes on those of the sources and scopes that it brings."""
        await trio.sleep(_SOURCE_GAP)
        while not (taken := [key for key in self._asked if is_wanted(*key)]):
            await self._takers.park()
        for key in taken:
            del self._asked[key]
        return taken
