"""Everything that a cache holds, and the look-up of kinds and scopes in it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar, is_typeddict

import attrs

from cachewatch.base import BadQuery, some_of, suggest

from ._changes import Change
from ._coverage import Coverage
from ._kind import IndexFunction, Kind
from ._tables import FeedState, Reading, SourceState, Status, Table, not_ready
from .fields import Schemas

#: A kind, given by its class or by any of its names.
KindRef: TypeAlias = type | str
#: Is told of changes in order, a slice at a time, by the writer. It must not block, raise or keep the list.
Observer: TypeAlias = Callable[[list[Change[Any]]], None]


@attrs.define
class ReadSet:
    """What a wait's condition has read, so that its verdict counts only if there is no doubt about any of it."""

    began: float
    feeds: set[FeedState] = attrs.Factory(set)
    #: Feeds that the condition can do without, as `any` can. Their rows are hidden from it while they are in doubt.
    spare_feeds: set[FeedState] = attrs.Factory(set)
    rows: int = 0
    #: What is unknown about the answers that it was given.
    doubts: dict[str, None] = attrs.Factory(dict)
    uses_time: bool = False
    #: The quiet period and the result of each steady condition that it found to hold.
    steady: list[tuple[float, object]] = attrs.Factory(list)
    #: The scopes whose sampled fields it rests on, each with what its readings are called.
    sampled: dict[tuple[SourceState, str], str] = attrs.Factory(dict)
    #: What it rests on that no one reads.
    unchecked: dict[str, None] = attrs.Factory(dict)

    def doubt(self, doubts: Iterable[str]) -> None:
        self.doubts |= dict.fromkeys(doubts)


_T = TypeVar("_T")


class State:
    """One task writes, holding `lock` for a slice at a time; any thread may read while holding it."""

    def __init__(self, clock: Callable[[], float], wall_clock: Callable[[], float] = time.time) -> None:
        self.clock, self.wall_clock = clock, wall_clock
        self.as_of: float | None = None  # the Unix time that it stands for, if that is not the present
        self.lock = threading.RLock()
        self.sources: dict[str, SourceState] = {}
        self.schemas = Schemas()
        self.secret_key: bytes | None = None  # for the fingerprints of secrets, if one outlasts restarts
        self.revision = 0
        self.layout = 0  # moves when sources, kinds, feeds or the names of scopes change
        self.not_live: set[FeedState] = set()
        self.unready: dict[FeedState, str] = {}  # why a feed fails readiness even while it is live
        self._applying: set[FeedState] = set()
        self.observers: dict[Observer, None] = {}
        self.read_set: ReadSet | None = None  # set while a wait evaluates its condition
        self.last_reading: Reading | None = None
        self.user_indexes: list[tuple[KindRef, str, str | IndexFunction[Any]]] = []
        self._tables: dict[tuple[KindRef | None, str | None], list[Table]] = {}

    def feeds(self) -> Iterator[FeedState]:
        for source in self.sources.values():
            yield from source.feeds.values()

    def step(self, steps: Generator[None, None, _T]) -> tuple[_T] | None:
        """Do one slice of work under the lock. If it was the last, give the result, which may itself be None."""
        try:
            with self.lock:
                next(steps)
        except StopIteration as stop:
            return (stop.value,)
        return None

    def in_slices(self, steps: Generator[None, None, _T]) -> _T:
        """`Engine.in_slices`, for callers without an event loop."""
        while (done := self.step(steps)) is None:
            time.sleep(0.0001)  # locks are not fair: without a pause, this thread would get it back before the writer
        return done[0]

    def add_source(self, source: SourceState) -> None:
        self.sources[source.name] = source
        self.catalog_changed()

    def add_feed(self, feed: FeedState) -> None:
        feed.source.feeds[feed.name] = feed
        feed.source.feeds_changed()
        feed.not_live_since = self.clock()
        self.not_live.add(feed)
        self.layout += 1

    def drop_feed(self, feed: FeedState) -> None:
        del feed.source.feeds[feed.name]
        feed.source.feeds_changed()
        self.not_live.discard(feed)
        self._applying.discard(feed)
        self.unready.pop(feed, None)
        self.layout += 1

    def set_coverage(self, feed: FeedState, coverage: Coverage) -> None:
        if feed.coverage != coverage:
            feed.coverage = coverage
            feed.source.feeds_changed()
            self.layout += 1

    def note_reading(self, reading: Reading) -> None:
        if reading.source.scope_name(reading.scope):
            self.last_reading = reading.source.readings[reading.scope] = reading

    def note_doubts(self, doubts: Iterable[str]) -> None:
        """Tell the wait under way, if any, what is unknown about an answer. Hold the lock, or it may be another's."""
        if self.read_set is not None:
            self.read_set.doubt(doubts)

    def begin_batch(self, feed: FeedState) -> None:
        feed.in_batch = True
        self._applying.add(feed)

    def at_boundary(self) -> bool:
        """Whether no live feed is in the middle of a batch."""
        self._applying = {feed for feed in self._applying if feed.in_batch}
        return not any(feed.status == "live" for feed in self._applying)

    def set_status(self, feed: FeedState, status: Status) -> None:
        if status == "live":
            feed.readable = feed.confirmed = feed.attempted = True
            feed.error = None
            self.not_live.discard(feed)
        elif feed.status == "live":
            feed.not_live_since = self.clock()
            self.not_live.add(feed)
        if status != "live":  # even if it was syncing: what it carries goes live just before it does
            for other in [other for source in feed.carries.values() for other in source.feeds.values()]:
                if other.status == "live" and other.link is feed:
                    self.set_status(other, "stale")
                    other.error = f"{feed} is not live"
        feed.status = status

    def declare(self, source: SourceState, kind: Kind[Any]) -> Table:
        """Add a kind to a source, or describe one anew."""
        table = source.tables.get(kind.name)
        if table is None:
            table = source.tables[kind.name] = Table(source, kind)
        elif table.kind is kind:
            return table
        else:
            table.describe(kind)
        self.index_as_asked(table)
        self.catalog_changed()
        return table

    def index_as_asked(self, table: Table) -> None:
        for reference, name, index in self.user_indexes:
            if refers_to(reference, table.kind):
                table.add_index(name, _index_for(reference, table.kind, index))

    def add_index(self, kind: KindRef, name: str, index: str | IndexFunction[Any]) -> None:
        """Index a kind in every source, including those that learn of it later."""
        tables = [table for table in self.tables(None, None) if refers_to(kind, table.kind)]
        if any(name in table.indexes for table in tables):
            raise BadQuery("name", f'there is already an index "{name}"')
        problems = [table.kind.check_index(index) for table in tables]
        if problems and all(problems):
            raise BadQuery("index", str(problems[0]))
        self.user_indexes.append((kind, name, index))
        for table in tables:
            table.add_index(name, _index_for(kind, table.kind, index))

    def catalog_changed(self) -> None:
        self._tables.clear()
        for source in self.sources.values():
            source.reaches.clear()
        self.layout += 1

    def sources_named(self, name: str | None) -> list[SourceState]:
        if name is None:
            return list(self.sources.values())
        if name in self.sources:
            return [self.sources[name], *self.sources[name].carried()]
        if unheard := [feed for feed in self.not_live if not (feed.readable or feed.source.tables or feed.kinds)]:
            raise not_ready(unheard)  # one may yet carry it
        raise BadQuery("source", f'unknown source "{name}"{suggest(name, self.sources)}')

    def tables(self, kind: KindRef | None, source: str | None) -> list[Table]:
        """The tables of a kind (of all, with None) in key order. A kind's own name wins over another's alias."""
        if (tables := self._tables.get((kind, source))) is not None:
            return tables
        tables = [table for state in self.sources_named(source) for table in state.tables.values()]
        if kind is not None:
            exact = [table for table in tables if table.kind.name == kind or _holds(table.kind, kind)]
            tables = exact or [table for table in tables if refers_to(kind, table.kind)]
            if isinstance(kind, str) and len(names := {table.kind.name for table in tables}) > 1:
                raise BadQuery("kind", f'"{kind}" is ambiguous: it may be {some_of(sorted(names))}')
        tables.sort(key=lambda table: (table.source.name, table.kind.name))
        if tables:  # misses come from outside, without bound
            self._tables[kind, source] = tables
        return tables

    def table(self, source: str, kind: str) -> Table:
        return self.sources[source].tables[kind]


def refers_to(reference: KindRef, kind: Kind[Any]) -> bool:
    if isinstance(reference, str):
        return reference in kind.names
    return _holds(kind, reference) or kind.__reads_as__(reference)


def class_for(references: Iterable[KindRef], kind: Kind[Any]) -> type | None:
    """The class among these that the kind's values are to be converted to."""
    for each in references:
        if each is not kind.cls and not isinstance(each, str) and kind.__reads_as__(each):
            return each
    return None


def _holds(kind: Kind[Any], reference: KindRef) -> bool:
    return not isinstance(reference, str) and not is_typeddict(reference) and issubclass(kind.cls, reference)


def _index_for(reference: KindRef, kind: Kind[Any], index: str | IndexFunction[Any]) -> str | IndexFunction[Any]:
    if isinstance(index, str) or (cls := class_for([reference], kind)) is None:
        return index
    return lambda value: index(kind.__convert__(value, cls))


def resolve_scope(text: str, sources: list[SourceState]) -> tuple[list[SourceState], str]:
    """Find the scope that `text` stands for, itself or as `[SOURCE:][OWNER/]NAME`, and the sources that may hold it.

    Text that names nothing is taken as it is: a namespace needs no owner, and a model may come later.
    """
    owners = [source for source in sources if source.scope_name(text)]
    prefix, _, rest = text.partition(":")
    if rest and not owners and (named := [source for source in sources if source.name == prefix]):
        return resolve_scope(rest, named)
    others = [source for source in sources if source not in owners]
    found = [(source, scope, name) for source in others for scope, name in source.scopes_called(text).items()]
    if owners and not found:
        return owners, text
    # A status file has no UUID, so its model's name is its scope too.
    found += [(source, text, source.name_or_id(text)) for source in owners]
    if len(found) > 1:
        candidates = some_of(sorted(f"{source.name}:{name} ({scope})" for source, scope, name in found))
        raise BadQuery("scope", f'"{text}" is ambiguous: it may be {candidates}')
    return ([found[0][0]], found[0][1]) if found else (sources, text)
