"""One reader's stream: the current state or a resumption, then the log."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import trio

from cachewatch.base import BadQuery, NotReady
from cachewatch.cache import (
    FILTERED,
    Added,
    Change,
    Coverage,
    FeedState,
    Kind,
    Query,
    Row,
    Selection,
    Table,
    Turn,
    Updated,
    assess,
    narrowing,
)
from cachewatch.pipeline import Engine
from cachewatch.reading import ChangeLog, Entry, Sieve

from . import _frames as frames
from ._describe import ROWS_PER_FRAME, feed_frame
from ._encoder import Encoder
from ._frames import Frame
from ._sharing import Snapshot, Snapshots

Send: TypeAlias = Callable[[bytes], Awaitable[None]]

_ENTRIES_PER_WRITE = 2500
_BYTES_PER_WRITE = 64 * 1024


class _MustResync(Exception):
    pass


class Stream:
    """Making one raises NotReady or BadQuery, so that a server can answer with an error before it starts."""

    def __init__(
        self,
        engine: Engine,
        log: ChangeLog,
        snapshots: Snapshots,
        encoder: Encoder,
        query: Query,
        since: str | None,
        heartbeat: float,
    ) -> None:
        self._engine = engine
        self._state = engine.state
        self._log = log
        self._snapshots = snapshots
        self._encoder = encoder
        self._since = since
        self._heartbeat = heartbeat
        self._selection = Selection(self._state, query)
        assess(self._state, self._selection)
        _try_filters(self._selection)
        self._sieve, self._resumed = Sieve(timed=query.uses_time), False
        self._recheck_at = math.inf
        self._former: Selection | None = None  # for changes in the log to tables that have gone since
        self._described: dict[Table, Kind[Any]] = {}
        self._feeds: set[FeedState] = set()
        self._output: list[bytes] = []
        self._output_size = self._noted = 0
        self._synced = self._uncommitted = False
        self._next_heartbeat = 0.0
        self._revision = self._ticket = 0
        self.position = log.end
        self.resyncs = 0

    async def run(self, send: Send, wait_for_news: Callable[[float], Awaitable[None]]) -> None:
        self._send, self._wait_for_news = send, wait_for_news
        self._say(
            frames.Hello(
                version=frames.STREAM_VERSION,
                heartbeat=self._heartbeat,
                coverage=self._coverage(),
                warnings=tuple(self._selection.warnings),
                shards={each.name: shard for each in self._selection.sources if (shard := each.only_shard())},
            )
        )
        try:
            reason = None if self._since is None else self._resume(self._since)
            self._resumed = self._since is not None and reason is None
            while True:
                try:
                    if not self._resumed:
                        await self._sync(reason)
                    await self._follow()
                except _MustResync as error:
                    reason, self._resumed = str(error), False
        except BadQuery as error:  # a name has become ambiguous, or its source has gone
            self._say(frames.Error(message=str(error)))
            self._sieve = Sieve(timed=False)
            await self._flush()
        finally:
            self._snapshots.notes.resize(self._noted, 0)

    def _coverage(self) -> Coverage:
        scope = self._selection.query.scope
        return Coverage(within=(scope,) if scope else (), where=(FILTERED,) if self._selection.filters_rows else ())

    def _resume(self, since: str) -> str | None:
        """Go to the place after a revision, or say why that can't be done."""
        run, _, number = since.rpartition("-")
        if run != self._engine.run_id or not (number.isascii() and number.isdigit() and len(number) < 20):
            return "the revision is from another run"
        if (position := self._log.position_after(int(number))) is None:
            return "the revision is no longer in the log"
        if self._selection.query.uses_time:
            return "the filter depends on the time"
        scope = self._selection.query.scope
        if scope and any(_moves_name(entry, scope) for entry in self._log.read(position, self._log.end)):
            return "the scope's name may have meant another scope then"
        self.position, self._revision = position, int(number)
        self._reselect()
        return None

    async def _sync(self, reason: str | None) -> None:
        """The snapshot is taken when the reader's turn comes, so that waiting leaves it no more of the log to read."""
        came_at, selection = self._log.end, self._select()
        size = 1 if selection.query.name else sum(len(partition.rows) for partition in selection.partitions())
        with self._snapshots.line.join(size) as self._ticket:
            self._synced = False
            await self._wait_in_line()
            async with self._snapshots.admit(self._select, came_at) as snapshot:
                await self._send_snapshot(snapshot, reason)
                await self._follow(until_synced=True)

    async def _send_snapshot(self, snapshot: Snapshot, reason: str | None) -> None:
        if reason is not None:
            self.resyncs += 1
            self._say(frames.Resync(reason=reason))
        self._say(frames.Snapshot(restored=snapshot.restored))
        self._described.clear()
        self._reselect()
        self._former = None
        self.position, self._revision = snapshot.position, snapshot.revision
        selection = self._selection
        self._sieve, turn = Sieve(timed=selection.query.uses_time), Turn(selection)
        for rows in snapshot.parts:
            for start in range(0, len(rows), ROWS_PER_FRAME):
                places: range | tuple[int, ...] = range(start, min(start + ROWS_PER_FRAME, len(rows)))
                if selection.filters_values:
                    places = await self._sifted(rows, places, turn)
                await self._send_rows(snapshot, rows, places)
            self._check_position()
        if selection.query.uses_time:
            self._recheck_at = trio.current_time() + self._sieve.interval

    async def _sifted(self, rows: list[Row], places: Sequence[int], turn: Turn) -> tuple[int, ...]:
        matching = []
        for place in places:
            self._check_position()
            if self._sieve.admits(self._selection, Added(rows[place].key, rows[place].value, self._revision)):
                matching.append(place)
            if turn.is_over():
                await self._pause()
        return tuple(matching)

    async def _send_rows(self, snapshot: Snapshot, rows: list[Row], places: Sequence[int]) -> None:
        """It holds places and not rows, which the snapshot may have to let go while the reader stalls."""
        while places:
            await self._wait_in_line()
            self._check_position()
            form = self._encoder.form(rows[0].partition.table)
            count, piece = snapshot.encode(rows, places, form, self._encoder.rows)
            places = places[count:]
            await self._make_room(len(piece))
            self._write(piece)
            await self._make_room()

    async def _wait_in_line(self) -> None:
        while True:
            with trio.move_on_after(self._heartbeat):
                return await self._snapshots.line.wait(self._ticket)
            self._say_alive()  # or the client would give up, and lose its place
            await self._flush()

    async def _look_again(self) -> None:
        """Tell of the entities that time alone has brought into the filter, or taken out of it."""
        selection, turn, told = self._selection, Turn(self._selection), False
        for change in self._sieve.look_again(selection, lambda: self._revision):
            if change is not None and (table := selection.table_of(change.key)) is not None:
                scope_name = table.source.name_or_id(change.key.scope)
                self._write(self._encoder.change(change, table, scope_name))
                told = True
            if turn.is_over() or self._output_size >= _BYTES_PER_WRITE:
                await self._pause()
        if told:
            self._say(frames.Commit(revision=self._engine.revision_text(self._revision)))
        self._recheck_at = trio.current_time() + self._sieve.interval

    async def _follow(self, *, until_synced: bool = False) -> None:
        log = self._log
        while True:
            reason = self._reselect() if self._selection.layout != self._state.layout else None
            self._take_entries()
            if reason is not None:
                end = log.end
                while self.position < end:
                    await self._make_room()
                    self._take_entries()
                raise _MustResync(reason)
            caught_up = self.position == log.end
            if caught_up:
                self._former = None
            if caught_up and not self._synced and self._state.at_boundary():
                self._say_synced()
            elif trio.current_time() >= self._next_heartbeat:
                self._say_alive()
            if self._may_recheck and trio.current_time() >= self._recheck_at:
                await self._look_again()
            if self._output or not caught_up:
                await self._flush()
            if until_synced and self._synced:
                return
            if self.position == log.end:
                await self._wait_for_news(
                    min(self._next_heartbeat, self._recheck_at if self._may_recheck else math.inf)
                )
            elif not caught_up:  # by equal turns, a herd would never gain on the log
                await (self._wait_in_line() if until_synced else self._engine.turns.take())

    @property
    def _may_recheck(self) -> bool:
        return self._synced and not self._uncommitted

    def _select(self) -> Selection:
        with suppress(NotReady):  # a kind or source is being learnt anew
            self._selection = Selection(self._state, self._selection.query)
        return self._selection

    def _reselect(self) -> str | None:
        """Follow the cache's layout. If what the reader holds can't be continued in it, say why."""
        before = self._selection
        self._select()
        if not set(before.tables) <= set(self._selection.tables) or self._selection.scope != before.scope:
            self._former = before
        for table in self._selection.tables:
            if self._described.get(table) is not table.kind and not table.dropped:
                self._described[table] = table.kind
                self._write(self._encoder.kind(table))
        if dropped := [table for table in self._described if table.dropped]:
            return f"{dropped[0].source.name} no longer brings the kind {dropped[0].kind.name}"
        return None if self._selection.scope == before.scope else "the scope's name now means another scope"

    def _check_position(self) -> None:
        if self.position < self._log.first:
            raise _MustResync("the reader fell behind the log")

    def _take_entries(self) -> None:
        self._check_position()
        entries = self._log.read(self.position, _ENTRIES_PER_WRITE)
        # What is this late would be old data passing for fresh.
        if self._synced and entries and self._state.clock() - entries[0].at > max(3 * self._heartbeat, 5):
            raise _MustResync("the reader fell too far behind")
        selection = self._selection
        turn = Turn(selection) if selection.filters_values else None
        for entry in entries:
            if entry.change is not None:
                self._take_change(entry, entry.change)
            elif self._synced:
                self._take_news(entry)
            self.position += 1
            if self._output_size >= _BYTES_PER_WRITE or (turn is not None and turn.is_over()):
                return

    def _take_change(self, entry: Entry, change: Change[Any]) -> None:
        selection = self._selection
        if self._former is not None and self._former.table_of(change.key) is not None:
            selection = self._former
        elif self._former is not None and self._former.scope != selection.scope:
            return  # it comes with the snapshot
        if self._resumed and selection.filters_values and self._sieve.is_in_doubt(selection, change):
            raise _MustResync("the filter could not tell whether the reader holds an entity")
        if (selected := self._sieve.sift(selection, change)) is not None:
            self._write(self._encoder.entry(self.position, entry, selected))
            self._uncommitted = True

    def _take_news(self, entry: Entry) -> None:
        if entry.type == "commit":
            self._revision = entry.revision
            wanted, self._uncommitted = self._uncommitted, False
        elif (reading := entry.reading) is not None:
            selected = reading.source in self._selection.sources and self._selection.scope in (None, reading.scope)
            wanted = selected and self._encoder.binary
        elif entry.type == "gone":
            wanted = entry.feed in self._feeds
            self._feeds.discard(entry.feed)
        else:
            assert entry.feed is not None
            wanted = self._selection.concerns(entry.feed) and (self._encoder.binary or not entry.routine)
            if wanted:
                self._feeds.add(entry.feed)
        if wanted:
            self._write(self._encoder.entry(self.position, entry))
            if entry.feed is not None and not entry.routine:
                self._next_heartbeat = 0.0  # the verdict may have changed

    def _write(self, data: bytes) -> None:
        self._output.append(data)
        self._output_size += len(data)

    def _say(self, frame: Frame) -> None:
        self._write(self._encoder.frame(frame))

    def _say_synced(self) -> None:
        self._synced, self._uncommitted, self._revision = True, False, self._state.revision
        self._feeds = {feed for feed in self._state.feeds() if self._selection.concerns(feed) and not feed.carries}
        feeds = tuple(feed_frame(feed, self._state.clock()) for feed in sorted(self._feeds, key=str))
        self._say(frames.Synced(**self._verdict(), feeds=feeds))

    def _say_alive(self) -> None:
        contact: dict[str, float] = {}
        for feed in self._feeds:
            contact[feed.source.name] = max(contact.get(feed.source.name, 0.0), feed.last_contact or 0.0)
        self._say(frames.Heartbeat(**self._verdict(), last_contact=contact))

    def _verdict(self) -> dict[str, Any]:
        self._next_heartbeat = trio.current_time() + self._heartbeat
        feeds = self._selection.feeds() if self._state.not_live else []
        return {
            "revision": self._engine.revision_text(self._revision),
            "ready": self._engine.is_ready(),
            "stale": not self._synced or any(feed.readable and feed.status != "live" for feed in feeds),
            "incomplete": self._sieve.incomplete(self._selection),
            "narrowed": narrowing(self._selection),
        }

    async def _make_room(self, size: int = 0) -> None:
        """A large piece is sent by itself, so that it stays the one copy that readers share."""
        if self._output and self._output_size + size >= _BYTES_PER_WRITE:
            await self._flush()

    async def _pause(self) -> None:
        await self._flush()
        await self._engine.turns.take()

    async def _flush(self) -> None:
        noted, self._noted = self._noted, self._sieve.size
        self._snapshots.notes.resize(noted, self._noted)
        if not self._output and trio.current_time() >= self._next_heartbeat:
            self._say_alive()  # a filter may go through a whole fleet without finding anything
        data, self._output, self._output_size = b"".join(self._output), [], 0
        if data:
            await self._send(data)
        else:
            await trio.lowlevel.checkpoint()


def _try_filters(selection: Selection) -> None:
    """A test on a secret shows only on an entity. Try a few, so that it can be refused before the stream starts."""
    turn = Turn(selection)
    for partition in selection.partitions() if selection.query.tests else ():
        for row in partition.rows.values():
            if selection.table_of(row.key) is not None:
                selection.takes(row, [])
            if turn.is_over():
                return


def _moves_name(entry: Entry, scope: str) -> bool:
    """Whether the entry gives a scope the name by which the reader selects, or takes it away."""
    change, table = entry.change, entry.table
    if change is None or table is None or not table.kind.owns_scope or change.key.scope == scope:
        return False
    names = {entry.scope_name}
    if isinstance(change, Updated):
        names ^= {table.kind.scope_name(change.old) or change.key.scope}
    return any(scope.endswith(name.rpartition("/")[2]) for name in names)
