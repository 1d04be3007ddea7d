"""The bounded log of changes and health that every stream of one cache reads from."""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import accumulate, takewhile
from typing import Any, Literal

import msgspec
import trio

from cachewatch.cache import (
    CHANGE_SIZE,
    Added,
    Change,
    FeedState,
    Reading,
    Table,
    Updated,
    all_reporters,
    late_feeds,
    weigh,
    weigh_change,
)
from cachewatch.pipeline import Engine
from cachewatch.tasks import Signal

LOG_SIZE = 64 * 2**20
CAPACITY = 10_000
MAX_AGE = 300.0
TAIL_SIZE = 4 * 2**20
_HEALTH_SIZE = 1000


class Entry(msgspec.Struct, eq=False):
    revision: int
    at: float
    #: `health` and `gone` are about a feed. `commit` says that the changes so far are whole upstream batches.
    type: Literal["change", "health", "gone", "commit", "reading"]
    change: Change[Any] | None = None
    table: Table | None = None
    scope_name: str = ""
    feed: FeedState | None = None
    health: FeedState | None = None  # a copy of the feed as it then stood
    reading: Reading | None = None
    routine: bool = False  # it says only that a poll has ended
    size: int = CHANGE_SIZE  # the bytes that only this entry keeps alive
    #: For a change that a snapshot brought: when its feeds were last live; -inf if that was before this run.
    after: float | None = None
    is_first_sight: bool = False  # they had delivered nothing before


class ChangeLog:
    """Positions count every entry there has ever been. The writer only appends; it never waits for a reader."""

    def __init__(self, engine: Engine, max_size: int = LOG_SIZE) -> None:
        self._engine = engine
        self._state = engine.state
        self._max_size = max_size
        self._entries: list[Entry] = []
        self._health: dict[FeedState, tuple[object, ...]] = {}
        self._reveal: dict[str, tuple[str, ...]] = {}
        self._tables: set[Table] = set()
        self._reading: Reading | None = None
        self._committed = 0
        self._resumable_from = 0
        self._layout = -1
        self._readers = self._wanted_at = 0
        self._listening = ExitStack()
        self._started = False
        self._holds: dict[Callable[[], object], int] = {}  # positions, lowest first
        self.first = self.size = 0
        #: It has every change after this time, on the cache's clock.
        self.begins = math.inf
        #: For people who look back: the last `TAIL_SIZE` bytes outlast `MAX_AGE`, and it goes on after a flood.
        self.keeps_tail = False
        self.news = Signal()

    @property
    def end(self) -> int:
        return self.first + len(self._entries)

    def start(self) -> None:
        """Record, as someone may ask for what follows. Until then a first sync makes no change objects at all."""
        self._wanted_at = self._state.revision
        if not self._started:
            self._started, self.begins = True, self._state.clock()
            self._committed = self._resumable_from = self._state.revision
            self._listening.enter_context(self._engine.listen(self._settled, changed=self._changed))
            self._settled(None)

    def stop(self) -> None:
        if self._started:
            self._started = False
            self._drop(len(self._entries))
            self.begins = math.inf
            self._listening.close()

    def join(self) -> None:
        self._readers += 1
        self.start()

    def leave(self) -> None:
        self._readers -= 1
        self._wanted_at = self._state.revision

    @contextmanager
    def hold(self, passed: Callable[[], object]) -> Iterator[None]:
        """Keep all that follows, however many entries and however old, so that it outlasts a slow snapshot.

        Only the limit in bytes still applies. If that takes one of them, `passed` is called.
        """
        self.join()
        self._holds[passed] = self.end
        try:
            yield
        finally:
            self._holds.pop(passed, None)
            self.leave()

    def read(self, position: int, most: int) -> list[Entry]:
        return self._entries[position - self.first : position - self.first + most]

    def position_after(self, revision: int) -> int | None:
        """Where to go on from a revision, if nothing since then is missing."""
        if not self._resumable_from <= revision <= self._state.revision:
            return None
        return self.first + bisect.bisect_right(self._entries, revision, key=lambda entry: entry.revision)

    async def run(self) -> None:
        """Record from when the gate opens or a revision is first quoted, and let old entries go."""
        try:
            with self._engine.listen(quoted=self.start):
                await self._engine.gate.opened.wait()
                self.start()
                while True:
                    await trio.sleep(MAX_AGE / 5)
                    oldest = self._state.clock() - MAX_AGE
                    count = bisect.bisect_left(self._entries, oldest, key=lambda entry: entry.at)
                    if self.keeps_tail:
                        count = min(count, self._count_beyond(TAIL_SIZE))
                        self.start()
                    self._drop_unheld(count)
        finally:
            self.stop()

    def _changed(self, changes: list[Change[Any]]) -> None:
        now, table_of = self._state.clock(), self._state.table
        lateness = cache(_lateness) if self.keeps_tail and self._state.not_live else None
        for change in changes:
            source, kind, scope, _ = change.key
            table = table_of(source, kind)
            name = table.source.scope_name(scope)
            if table.kind.owns_scope and not isinstance(change, Added | Updated):
                name = table.kind.scope_name(change.value)
            entry = Entry(change.revision, now, "change", change, table, name or scope, size=weigh_change(change))
            if lateness is not None:
                entry.after, entry.is_first_sight = lateness(table, scope)
            self._append(entry)
        self._appended()
        if not self._readers and self._resumable_from > self._wanted_at:
            self.stop()  # no one holds a revision that it could go on from

    def _settled(self, feed: FeedState | None) -> None:
        state, before = self._state, self.end
        if self._layout != state.layout:
            self._layout = state.layout
            self._check_sources()
            for gone in [known for known in self._health if not _is_reported(known)]:
                del self._health[gone]
                self._append(Entry(state.revision, state.clock(), "gone", feed=gone))
            feed = None
        if feed is None:
            concerned = list(state.feeds())
        elif feed.carries and feed.status != "live":
            concerned = [mirror for source in feed.carries.values() for mirror in source.feeds.values()]
        else:
            concerned = [feed]
        # A feed that is no longer live says so before the commit that its half batch would end with.
        for each in concerned:
            self._check_health(each)
        if (state.revision != self._committed or self.end != before) and state.at_boundary():
            self._committed = state.revision
            self._append(Entry(state.revision, state.clock(), "commit"))
        if self._reading is not state.last_reading:
            self._reading = state.last_reading
            self._append(Entry(state.revision, state.clock(), "reading", reading=self._reading))
        if self.end != before:
            self._appended()

    def _check_sources(self) -> None:
        reveal = {name: source.reveal for name, source in self._state.sources.items()}
        tables = set(self._state.tables(None, None))
        if any(reveal.get(name, patterns) != patterns for name, patterns in self._reveal.items()):
            self._append(Entry(self._state.revision, self._state.clock(), "commit"))
            self._drop(len(self._entries))  # even a reader that is up to date holds values redacted by the old patterns
            self._resumable_from = self._state.revision + 1
        elif not tables >= self._tables:
            # A new reader could not tell whose changes those were.
            self._resumable_from = max(self._resumable_from, self._state.revision)
        self._reveal, self._tables = reveal, tables

    def _check_health(self, feed: FeedState) -> None:
        if not _is_reported(feed):
            return
        bad = feed.bad_keys()
        condition = (feed.status, feed.readable, feed.version is None)
        standing = (*condition, feed.required, feed.error, feed.warning, bad, feed.coverage)
        health = (*standing, feed.observed_at)
        known = self._health.get(feed)
        if health != known:
            self._health[feed] = health
            routine, then = known is not None and known[:-1] == standing, copy.copy(feed)
            then.bad = dict.fromkeys(bad, "")
            revision, now = self._state.revision, self._state.clock()
            size = _HEALTH_SIZE + weigh((feed.error, feed.warning, then.bad))
            self._append(Entry(revision, now, "health", feed=feed, health=then, routine=routine, size=size))

    def _append(self, entry: Entry) -> None:
        self._entries.append(entry)
        self.size += entry.size

    def _appended(self) -> None:
        if len(self._entries) > CAPACITY * 1.25:
            self._drop_unheld(len(self._entries) - CAPACITY)
        if self.size > self._max_size:
            self._drop(self._count_beyond(self._max_size * 0.9))
        if self._readers:
            self.news.set()

    def _count_beyond(self, kept: float) -> int:
        """How many of the oldest entries must go for the rest to fit in so many bytes."""
        sizes = accumulate((entry.size for entry in self._entries), initial=0)
        return next(count for count, size in enumerate(sizes) if self.size - size <= kept)

    def _drop_unheld(self, count: int) -> None:
        self._drop(min(count, next(iter(self._holds.values()), self.end) - self.first))

    def _drop(self, count: int) -> None:
        if count:
            self._resumable_from = max(self._resumable_from, self._entries[count - 1].revision)
            self.begins = max(self.begins, self._entries[count - 1].at)
            self.first += count
            self.size -= sum(entry.size for entry in self._entries[:count])
            del self._entries[:count]
            for passed in list(takewhile(lambda each: self._holds[each] < self.first, self._holds)):
                del self._holds[passed]
                passed()


def _lateness(table: Table, scope: str) -> tuple[float | None, bool]:
    late = late_feeds(all_reporters(table, scope))
    after = min((feed.not_live_since if feed.confirmed else -math.inf for feed in late), default=None)
    return after, not all(feed.readable for feed in late)


def _is_reported(feed: FeedState) -> bool:
    """One that carries sources shows in the health of their feeds."""
    return feed.source.feeds.get(feed.name) is feed and not feed.carries
