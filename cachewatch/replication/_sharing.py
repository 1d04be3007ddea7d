"""What the readers of one cache share, so that a herd costs little more than one: snapshots, and encodings."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import TypeAlias

import trio

from cachewatch.base import BadQuery
from cachewatch.cache import Row, Selection, State
from cachewatch.pipeline import Engine
from cachewatch.reading import ChangeLog
from cachewatch.tasks import Turns

#: Encodes as many of the rows as make one piece, and says how many.
EncodeRows: TypeAlias = Callable[[Sequence[Row], int], tuple[int, bytes]]

_SNAPSHOT_ENCODINGS = 32 * 2**20
_KEY_SIZE = 300
# While more readers than this are at their snapshots, newcomers gather for the next one: a while for each reader.
_FEW_READERS = 8
_GATHER_PER_READER = 0.01
_LONGEST_GATHERING = 1.0
# So many readers go through a snapshot side by side, and so share even an encoding that is too large to keep whole.
_CONVOY = 32
_STALLED_AFTER = 0.25
_FEW_ROWS = 250
# Entries of the log, or a tenth of the rows. Past that a new snapshot costs less than every reader's catching up.
_LONGEST_CATCH_UP = 1000
_NOTES = 128 * 2**20
_FEW_NOTES = 128 * 1024


class Encodings:
    """The latest encodings, up to a size. A key must keep no value alive."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept: OrderedDict[Hashable, tuple[int, bytes]] = OrderedDict()
        self.size = 0
        self.get = self._kept.get

    def keep(self, key: Hashable, count: int, data: bytes) -> None:
        """`count` is how many items are in `data`."""
        self._kept[key] = count, data
        self.size += len(data) + _KEY_SIZE
        while self.size > self._limit and len(self._kept) > 1:
            self.size -= len(self._kept.popitem(last=False)[1][1]) + _KEY_SIZE


class Notes:
    """Counts the bytes that readers' filters remember of entities. A lone reader may have as many as it needs."""

    def __init__(self) -> None:
        self._size = 0

    def resize(self, old: int, new: int) -> None:
        """Raises BadQuery, having counted it, for a reader that grows past the limit."""
        self._size += new - old
        if new > max(old, _FEW_NOTES) and self._size > max(new, _NOTES):
            problem = "too many watches have filters that use the time, or that cannot judge many entities"
            raise BadQuery("filter", f"{problem}; narrow this one, or use a replica")


class Snapshot:
    """A selection's rows at one position of the log, before filters on values.

    Whatever values of it have been replaced since are in the log too. When the log lets them go, so does this.
    """

    def __init__(self, state: State, log: ChangeLog, selection: Selection, encodings: Encodings) -> None:
        narrow = selection.query.name is not None
        with state.lock:
            partitions = selection.partitions()
            #: A list for each partition. Keep no slice of one while waiting for a client.
            self.parts = [selection.candidates(p) if narrow else list(p.rows.values()) for p in partitions]
        self.position, self.revision, self.layout = log.end, state.revision, state.layout
        self.restored = any(feed.readable and not feed.confirmed for feed in state.not_live)
        self.taken_at = trio.current_time()
        self.readers = 0
        self._encodings = encodings
        self._name = object()
        self.holding = ExitStack()
        self.holding.enter_context(log.hold(self._let_go))

    def _let_go(self) -> None:
        for rows in self.parts:
            rows.clear()

    def encode(self, part: list[Row], places: Sequence[int], form: Hashable, encode: EncodeRows) -> tuple[int, bytes]:
        """`encode(rows, revision)` of some rows of one part, once for all who want them in this form."""
        key = self._name, form, id(part), places[0], len(places), hash(places)
        if (piece := self._encodings.get(key)) is None:
            piece = encode([part[place] for place in places], self.revision)
            if self.readers > 1 or self._encodings.size:
                self._encodings.keep(key, *piece)
        return piece


class Line:
    """The oldest readers get their snapshots first. One that has taken no piece for a while holds up no other."""

    def __init__(self) -> None:
        self._turns = Turns()
        self._tickets = 0
        self._unseated: set[int] = set()
        self._waiting: dict[int, trio.Event] = {}
        self._moved_at: dict[int, float] = {}

    @contextmanager
    def join(self, rows: int) -> Iterator[int]:
        """A ticket behind all who came before, unless it is for few rows."""
        self._tickets += 1
        ticket = self._tickets if rows > _FEW_ROWS else -self._tickets
        if ticket > 0:
            self._unseated.add(ticket)
        try:
            yield ticket
        finally:
            self._unseated.discard(ticket)
            self._moved_at.pop(ticket, None)

    async def wait(self, ticket: int) -> None:
        """Before each piece."""
        if ticket in self._unseated:
            await self._find_seat(ticket)
        self._moved_at[ticket] = math.inf  # waiting for us is no stall
        try:
            await self._turns.take(max(ticket // _CONVOY, -1))
        finally:
            self._moved_at[ticket] = trio.current_time()

    async def _find_seat(self, ticket: int) -> None:
        """Serving all whose sockets have room would spread a slow network over the whole herd."""
        first = self._waiting[ticket] = trio.Event()
        try:
            if ticket != min(self._waiting):
                await first.wait()
            while self._count_moving() >= _CONVOY:  # noqa: ASYNC110 - a stall is no event
                await trio.sleep(_STALLED_AFTER / 10)
            self._unseated.remove(ticket)
        finally:
            del self._waiting[ticket]
            if self._waiting:
                self._waiting[min(self._waiting)].set()

    def _count_moving(self) -> int:
        since = trio.current_time() - _STALLED_AFTER
        self._moved_at = {ticket: at for ticket, at in self._moved_at.items() if at > since}
        return sum(ticket > 0 for ticket in self._moved_at)


class Snapshots:
    """Admits readers in rounds. Each gets a snapshot that is at least as new as the cache was when it came."""

    def __init__(self, engine: Engine, log: ChangeLog) -> None:
        self._engine = engine
        self._log = log
        self._latest: dict[Hashable, Snapshot] = {}
        self._readers = 0
        self.notes = Notes()
        self.encodings = Encodings(_SNAPSHOT_ENCODINGS)
        self.line = Line()

    @asynccontextmanager
    async def admit(self, select: Callable[[], Selection], came_at: int) -> AsyncIterator[Snapshot]:
        """Hold a snapshot, and the log from there on. `select` gives the selection as the cache then stands."""
        key, snapshot = await self._next_round(select, came_at)
        self._latest[key] = snapshot
        snapshot.readers += 1
        self._readers += 1
        try:
            yield snapshot
        finally:
            snapshot.readers -= 1
            self._readers -= 1
            if not snapshot.readers:
                snapshot.holding.close()
                snapshot.parts.clear()
                if self._latest.get(key) is snapshot:
                    del self._latest[key]
            if not self._readers:
                self.encodings = Encodings(_SNAPSHOT_ENCODINGS)

    async def _next_round(self, select: Callable[[], Selection], came_at: int) -> tuple[Hashable, Snapshot]:
        state, log = self._engine.state, self._log
        while True:
            await self._engine.turns.take()
            selection = select()
            key = tuple(selection.tables), selection.scope, selection.query.name
            if (latest := self._latest.get(key)) is None:
                break
            oldest = log.end - max(_LONGEST_CATCH_UP, sum(map(len, latest.parts)) // 10)
            if latest.position >= max(came_at, oldest, log.first) and latest.layout == state.layout:
                return key, latest
            due = latest.taken_at + min((self._readers - _FEW_READERS) * _GATHER_PER_READER, _LONGEST_GATHERING)
            if trio.current_time() >= due:
                break
            await trio.sleep_until(due)
        return key, Snapshot(state, log, selection, self.encodings)
