"""The feed of a SQLite store. This process's writes are handed to it; those of others are read from the file."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

import trio

from cachewatch.cache import Op, Put, Remove
from cachewatch.pipeline import Backoff, Feed, Sink

from ._database import op_of, read_changes, read_snapshot

if TYPE_CHECKING:
    from ._store import SQLiteStore

_COMMITS_KEPT = 64


class SQLiteFeed(Feed):
    #: Seconds between two looks for other processes' writes: just after one, and when all is quiet.
    pauses = (0.002, 0.05)

    def __init__(self, store: SQLiteStore, kinds: frozenset[str]) -> None:
        self._store = store
        self._kinds = kinds
        self._commits: deque[tuple[int, int, list[Op]]] = deque(maxlen=_COMMITS_KEPT)
        self._pause = trio.CancelScope()

    def committed(self, after: int, head: int, ops: list[Op]) -> None:
        self._commits.append((after, head, ops))
        self._pause.cancel()

    async def watch(self, sink: Sink) -> None:
        self._store._feeds.add(self)
        try:
            while True:
                await self._follow(sink, await self._snapshot(sink))
        finally:
            self._store._feeds.discard(self)
            self._commits.clear()

    async def _snapshot(self, sink: Sink) -> int:
        await sink.begin_snapshot()
        version, rows = await self._store._read(read_snapshot, self._kinds)
        await sink.send(map(op_of, rows))
        await sink.end_snapshot(version=str(version))
        return version

    async def _follow(self, sink: Sink, version: int) -> None:
        """Return when the log no longer reaches back to our version."""
        pauses = Backoff(*self.pauses)
        while True:
            if not self._commits:
                with trio.move_on_after(pauses.next_delay()) as self._pause, sink.resting():
                    await trio.sleep_forever()
            if (handed := self._take_commits(version)) is not None:
                head, ops = handed
                if head != version:
                    await sink.send(ops, version=str(head))
            else:
                head, rows = await self._store._read(read_changes, self._kinds, version)
                if rows is None:
                    return
                if head != version:
                    pauses.reset()
                    await sink.send(map(op_of, rows), version=str(head))
                sink.alive()
            version = head

    def _take_commits(self, version: int) -> tuple[int, list[Op]] | None:
        """Our own commits, if there are any and nobody else wrote in between."""
        commits, ops = list(self._commits), list[Op]()
        self._commits.clear()
        for after, head, committed in commits:
            if after == version:
                version = head
                ops += [op for op in committed if isinstance(op, Put | Remove) and op.kind in self._kinds]
            elif head > version:
                return None
        return (version, ops) if commits else None
