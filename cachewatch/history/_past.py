"""The way in for every question about the past."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import trio

from cachewatch.base import BadQuery, When, format_time, parse_time
from cachewatch.cache import Key, Kind, Page, Query, Selection, read_page
from cachewatch.pipeline import Engine
from cachewatch.reading import PastChanges, Reader
from cachewatch.replication import KindFrame

from ._archive import MICROSECONDS, Archive, Transaction, check_wanted
from ._changes import Search, Span, read_changes
from ._moment import Moment
from ._net import Net, read_net

T = TypeVar("T")

#: Of the moments that `open` keeps for the next question. The latest stays whatever its size.
_MOST_KEPT = 3
_KEPT_SIZE = 64 * 2**20
_KEPT_SECONDS = 60.0
_THREADS = 2


class Keeper(Protocol):
    """What writes the file."""

    @property
    def path(self) -> Path: ...

    def now(self) -> float: ...

    def flush(self) -> bool: ...

    def kind_of(self, frame: KindFrame) -> Kind[Any]: ...


class Past:
    """Its plain methods read the disk, on any thread. A server calls them through `in_thread`."""

    def __init__(self, engine: Engine, keeper: Keeper) -> None:
        self._engine, self._keeper = engine, keeper
        self._archive = Archive(keeper.path)
        self._threads = trio.CapacityLimiter(_THREADS)
        self._lock = threading.Lock()
        self._kept: dict[int, tuple[PastEngine, float]] = {}  # with when each was last asked for, oldest first

    def close(self) -> None:
        with self._lock:
            self._kept.clear()
        self._archive.close()

    def begins(self) -> float:
        with self._archive.reading() as file:
            return file.begins / MICROSECONDS

    def at(self, time: When, parameter: str = "time") -> Reader:
        [moment] = self._resolve(**{parameter: time})
        return Reader(self._engine_at(moment, parameter))

    def changes(
        self, query: Query, since: When | None, until: When | None, limit: int, newest_first: bool, page: str | None
    ) -> PastChanges:
        _check_limit(limit)
        span = Span.of_token(page) if page else None
        start, end = span[:2] if span else self._ends(since, until)
        with self._archive.reading(None if span else end, "until") as file:
            if span is None:
                start = file.begins if since is None else start
                low = file.last_change(start) if since is not None and start >= file.begins else file.trimmed
                span = Span(start, end, max(low, file.trimmed), file.last_change(end), newest_first)
            return read_changes(file, self._search(file, query, span), query, span, limit)

    def net(self, query: Query, since: When, until: When | None, limit: int) -> Net:
        _check_limit(limit)
        start, end = self._ends(since, until)
        reading = partial(self._archive.reading, start, "since")
        with reading() as file:
            span = Span(start, end, max(file.last_change(start), file.trimmed), file.last_change(end))
            search = self._search(file, query, span)
        return read_net(reading, search, query, span, limit)

    async def open(self, time: When, parameter: str = "at", load: Query | None = None) -> Reader:
        """As `at`, but askers of one moment share it. What `load` selects can then be read on the event loop."""
        [moment] = await self.in_thread(partial(self._resolve, **{parameter: time}))
        engine, _ = self._kept.get(moment, (None, 0))
        engine = engine or await self.in_thread(self._engine_at, moment, parameter)
        if not engine.moment.is_open:
            with self._lock:
                self._kept.pop(moment, None)
                self._kept[moment] = engine, self._engine.state.clock()
        self.tidy()
        if load is not None:
            await self.in_thread(engine.load, load)
        return Reader(engine)

    def tidy(self) -> None:
        """Let go of the kept moments that are too old, too many or too large."""
        size, too_old = 0, self._engine.state.clock() - _KEPT_SECONDS
        with self._lock:
            for position, (moment, (engine, asked)) in enumerate(reversed([*self._kept.items()])):
                size += engine.moment.size
                if asked < too_old or position >= _MOST_KEPT or (position and size > _KEPT_SIZE):
                    del self._kept[moment]

    async def in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        """If it is cancelled, it ends before its next transaction."""

        def run() -> T:
            check_wanted.set(trio.from_thread.check_cancelled)
            return function(*arguments)

        return await trio.to_thread.run_sync(run, limiter=self._threads, thread_name="cachewatch past")

    def _resolve(self, **times: When) -> list[int]:
        """It also has all that happened up to them written."""
        with self._archive.reading() as file:
            seen = file.seen
        now = max(self._keeper.now(), seen / MICROSECONDS)  # the clock may have been put back
        moments = [round(parse_time(time, now, parameter) * MICROSECONDS) for parameter, time in times.items()]
        if max(moments) >= seen:
            self._keeper.flush()
        return moments

    def _ends(self, since: When | None, until: When | None) -> tuple[int, int]:
        given = {"until": "now" if until is None else until} | ({} if since is None else {"since": since})
        end, start, *_ = *self._resolve(**given), 0
        if start > end:
            first, second = (format_time(each / MICROSECONDS) for each in (start, end))
            raise BadQuery("since", f"{first} is later than the end of the span, {second}")
        return start, end

    def _engine_at(self, moment: int, parameter: str) -> PastEngine:
        state = Moment(self._archive, self._engine.state, self._keeper.kind_of, moment, parameter)
        return PastEngine(self._engine, state, self)

    def _search(self, file: Transaction, query: Query, span: Span) -> Search:
        return Search(file, self._engine.state, self._keeper.kind_of, query, span)


def _check_limit(limit: object) -> None:
    if type(limit) is not int or limit < 1:
        raise BadQuery("limit", f"expected a whole number of 1 or more, got {limit!r:.80}")


class PastEngine(Engine):
    """Nothing runs in it. Its long reads go to a thread, since they may have to load."""

    def __init__(self, live: Engine, moment: Moment, past: Past) -> None:
        super().__init__(live.rule, state=moment)
        self.moment, self._past = moment, past
        self.turns, self.history = live.turns, live.history
        if not self.gate.holders():
            self.gate.opened.set()

    def load(self, query: Query) -> None:
        with self.state.lock:
            selection = Selection(self.state, query)
            for partition in selection.partitions():
                selection.candidates(partition)
                partition.table.source.scope_name(partition.scope)

    async def page(self, query: Query, *, after: Key | None = None, limit: int, fresh: bool = False) -> Page:
        def read() -> Generator[None, None, Page]:
            page = yield from read_page(self.state, query, after, limit, fresh)
            for partition in {row.partition for row in page.rows}:
                partition.table.source.scope_name(partition.scope)  # it is served with each row
            return page

        return await self.in_slices(read())

    async def in_slices(self, steps: Generator[None, None, T]) -> T:
        def run() -> T:
            while (done := self.state.step(steps)) is None:
                check_wanted.get()()
            return done[0]

        return await self._past.in_thread(run)
