"""A cache as it stood at a past moment. Kinds and feeds are read at once, and entities when they are touched."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar, cast

import attrs

from cachewatch.base import BadQuery, NotReady, format_time, some_of
from cachewatch.cache import (
    FeedState,
    Kind,
    Partition,
    Row,
    SourceState,
    State,
    Table,
    refers_to,
)
from cachewatch.replication import KindFrame, set_coverage

from ._archive import MICROSECONDS, Archive, Transaction, decode
from ._format import EVER, FEEDS, GAPS, KINDS, FeedRecord, GapRecord, KindRecord
from ._ignoring import ignoring

T = TypeVar("T")

#: About what a row and a feed take, besides a value's own bytes.
_ROW_SIZE = 500
_FEED_SIZE = 2000


class PastState(State):
    """Kinds and feeds from their records. It looks at the live state without its lock, and changes nothing there."""

    def __init__(self, live: State, kind_of: Callable[[KindFrame], Kind[Any]], time: int) -> None:
        super().__init__(lambda: time / MICROSECONDS)
        self.as_of = self.clock()
        self._live, self._kind_of = live, kind_of
        self.user_indexes += live.user_indexes
        #: The kinds that history does not keep, with their sources.
        self.left_out: list[tuple[str, Kind[Any]]] = []

    def source(self, name: str) -> SourceState:
        if name not in self.sources:
            self.add_source(source := self._new_source(name))
            if (live := self._live.sources.get(name)) is not None:
                source.reveal = live.reveal  # what may no longer be shown is hidden in the past too
        return self.sources[name]

    def _new_source(self, name: str) -> SourceState:
        return SourceState(name)

    def restore_kind(self, record: KindRecord, make: Callable[[SourceState, Kind[Any]], Table] = Table) -> Table | None:
        source, kind = self.source(record.frame.source), self._kind_of(record.frame)
        if not record.kept:
            self.left_out.append((source.name, kind))
            return None
        table = source.tables[kind.name] = make(source, ignoring(kind, record.ignored) if record.ignored else kind)
        self.index_as_asked(table)
        if record.ignored:
            table.left_out = (f"history ignores changes to {some_of(record.ignored)} of {kind.name}",)
        if (learnt := self._live.schemas.get((source.name, kind.name))) is not None:
            self.schemas.renew(source.name, kind.name, -math.inf).schema = learnt.schema
        return table

    def restore_feeds(self, records: Iterable[tuple[int, FeedRecord]]) -> None:
        """Each record comes with its time."""
        links: list[tuple[FeedState, str]] = []
        for time, record in records:
            frame = record.frame
            feed = FeedState(source=self.source(frame.source), name=frame.feed, required=frame.required)
            set_coverage(feed, frame)
            self.add_feed(feed)
            self.set_status(feed, frame.state)
            feed.readable, feed.confirmed, feed.attempted = frame.readable, frame.confirmed, True
            feed.error, feed.warning = frame.error, frame.warning
            feed.not_live_since = not_live_since(time, record) / MICROSECONDS
            feed.set_bad(frame.undecodable, "it could not be decoded")
            links += ((feed, name) for name in record.carries)
        for link, name in links:
            link.carries[name] = carried = self.source(name)
            carried.carrier = carried.carrier or link

    def tables(self, kind: type | str | None, source: str | None) -> list[Table]:
        tables = super().tables(kind, source)
        if kind is not None and not tables and (names := self.not_kept([kind], source)):
            raise BadQuery("kind", f"history leaves out {some_of(names)}; see its `kinds`")
        return tables

    def not_kept(self, kinds: Iterable[type | str], source: str | None) -> list[str]:
        """Those of these kinds, or of all if none is given, that history leaves out."""
        sources, kinds = {each.name for each in self.sources_named(source)}, list(kinds)
        return sorted(
            f"{kind.name} of {name}"
            for name, kind in self.left_out
            if name in sources and (not kinds or any(refers_to(each, kind) for each in kinds))
        )


def not_live_since(time: int, record: FeedRecord) -> int:
    return time if record.live_until in (None, EVER) else min(time, record.live_until or time)


class Moment(PastState):
    def __init__(
        self, archive: Archive, live: State, kind_of: Callable[[KindFrame], Kind[Any]], time: int, parameter: str
    ) -> None:
        super().__init__(live, kind_of, time)
        self.reading: Callable[[], AbstractContextManager[Transaction]] = partial(archive.reading, time, parameter)
        with self.reading() as file:
            self.revision = file.last_change(time)
            #: Whether more may yet be recorded of it.
            self.is_open = time >= file.seen
            numbers = {(source, name): number for number, source, name, _ in file.kinds()}

            def records(reserved: str, cls: type[T], scopes: list[str] | None) -> list[tuple[int, T]]:
                parts = file.parts([number for (_, name), number in numbers.items() if name == reserved], scopes)
                return [each[2:] for each in file.records([part.id for part in parts], self.revision, cls)]

            kinds, feeds = records(KINDS, KindRecord, [""]), records(FEEDS, FeedRecord, None)
            gaps = [(since, gap.reason) for since, gap in records(GAPS, GapRecord, [""]) if gap.reason]
            if time > file.seen:
                gaps.append((file.seen, unrecorded(file.seen)))
        for _, record in kinds:
            number = numbers.get((record.frame.source, record.frame.kind), -1)
            self.restore_kind(record, partial(_Table, self, number))
        self.restore_feeds(feeds)
        for since, reason in gaps[:1]:
            if not feeds:
                raise NotReady(f"history has nothing for {format_time(time / MICROSECONDS)}: {reason}")
            # The gap may have cut a first moment short, and a kind with no feed would read as empty.
            for table in self.tables(None, None):
                if not any(feed.discovers or feed.has_kind(table.kind.names) for feed in table.source.feeds.values()):
                    name, names = f"(history of {table.kind.name})", frozenset(table.kind.names)
                    self.add_feed(FeedState(source=table.source, name=name, kinds=names))
            for feed in self.feeds():
                if feed.status == "live":
                    self.set_status(feed, "stale")
                    feed.not_live_since = since / MICROSECONDS
                feed.error = reason
        #: About how many bytes it has come to hold.
        self.size = _FEED_SIZE * len(feeds)

    def _new_source(self, name: str) -> SourceState:
        return _Source(self, name)


def unrecorded(seen: int) -> str:
    return f"nothing is recorded after {format_time(seen / MICROSECONDS)}"


class _Lazy(Mapping[str, T]):
    """Stands for a dict. It loads one key by itself, until something needs them all."""

    def __init__(
        self, one: Callable[[str], T | None], every: Callable[[], dict[str, T]], has_any: Callable[[], bool]
    ) -> None:
        self._one, self._every, self._has_any = one, every, has_any
        self._known: dict[str, T] = {}
        self._missed: deque[str] = deque(maxlen=8)  # a read tends to ask for the same again
        self._is_whole = False

    def __getitem__(self, key: str) -> T:
        if not (self._is_whole or key in self._known or key in self._missed):
            if (found := self._one(key)) is None:
                self._missed.append(key)
            else:
                self._known[key] = found
        return self._known[key]

    def _whole(self) -> dict[str, T]:
        if not self._is_whole:
            self._known, self._is_whole = self._every() | self._known, True
        return self._known

    def __bool__(self) -> bool:
        return bool(self._known) or self._has_any()

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def values(self) -> ValuesView[T]:
        return self._whole().values()

    def items(self) -> ItemsView[str, T]:
        return self._whole().items()


@attrs.define(eq=False, kw_only=True, repr=False)
class _Owner(FeedState):
    """Owns all the rows of a source, since history does not say which feed each came from."""

    def behind(self, partition: Partition) -> list[FeedState]:
        """What history has from before a restart is not shown for a shard that had yet to come back."""
        return [*self.source.absent_shards(partition), *partition.table.reporters(partition.scope)]


class _Table(Table):
    def __init__(self, moment: Moment, number: int, source: SourceState, kind: Kind[Any]) -> None:
        super().__init__(source, kind)
        self._moment, self.number = moment, number
        self._owner = _Owner(source=source, name="(history)", readable=True)
        self.partitions = cast(
            "Any", _Lazy(lambda scope: self._find([scope]).get(scope), partial(self._find, None), self._has_any)
        )

    def __len__(self) -> int:
        with self._moment.reading() as file:
            return sum(file.count(part.id, self._moment.revision) for part in file.parts([self.number]))

    def _has_any(self) -> bool:
        with self._moment.reading() as file:
            return any(file.count(part.id, self._moment.revision, 1) for part in file.parts([self.number]))

    def _find(self, scopes: list[str] | None) -> dict[str, Partition]:
        with self._moment.reading() as file:
            parts = [
                part for part in file.parts([self.number], scopes) if file.count(part.id, self._moment.revision, 1)
            ]
        found = {part.scope: Partition(self, part.scope, {}, {self._owner}) for part in parts}
        for part in parts:
            place = found[part.scope], part.id
            place[0].rows = cast(
                "Any", _Lazy(partial(self._one_row, *place), partial(self._rows, *place), lambda: True)
            )
        return found

    def _one_row(self, partition: Partition, part: int, name: str) -> Row | None:
        with self._moment.reading() as file:
            raw = file.value(part, name, self._moment.revision)
        return None if raw is None else self._row(partition, name, raw)

    def _rows(self, partition: Partition, part: int) -> dict[str, Row]:
        with self._moment.reading() as file:
            return {name: self._row(partition, name, raw) for name, raw in file.state(part, self._moment.revision)}

    def _row(self, partition: Partition, name: str, raw: bytes) -> Row:
        self._moment.size += _ROW_SIZE + len(raw)
        return Row(partition, name, decode(self, partition.scope, name, raw), self._owner, self._owner.generation)


class _Source(SourceState):
    """Finds a scope by its name, and a name by its scope, without loading every entity that names one."""

    def __init__(self, moment: Moment, name: str) -> None:
        super().__init__(name)
        self._moment = moment
        self.scope_names = cast("Any", _Lazy(self._name_of, self._all_names, lambda: bool(self._all_names())))
        self._called: tuple[str, dict[str, str]] = "", {}

    def _numbers(self) -> list[int]:
        return [cast("_Table", table).number for table in self.tables.values()]

    def _naming_tables(self) -> list[Table]:
        return [table for table in self.tables.values() if table.kind.owns_scope]

    def _name_of(self, scope: str) -> str | None:
        for table in self._naming_tables():
            if (partition := table.partitions.get(scope)) is not None:
                return table.kind.scope_name(next(reversed(partition.rows.values())).value)
        return self._noted_names([scope]).get(scope)

    def _all_names(self) -> dict[str, str]:
        scopes = [scope for table in self._naming_tables() for scope in table.partitions]
        return self._noted_names(None) | {scope: name for scope in scopes if (name := self._name_of(scope))}

    def _noted_names(self, scopes: list[str] | None) -> dict[str, str]:
        """For when history leaves out the kind that gives the names."""
        if not any(name == self.name and kind.owns_scope for name, kind in self._moment.left_out):
            return {}
        with self._moment.reading() as file:
            parts = (part for part in file.parts(self._numbers(), scopes) if part.scope_name)
            return {part.scope: part.scope_name for part in parts if file.count(part.id, self._moment.revision, 1)}

    def scopes_called(self, text: str) -> dict[str, str]:
        if self._called[0] != text:
            self._called = text, self._find_called(text)
        return self._called[1]

    def _find_called(self, text: str) -> dict[str, str]:
        with self._moment.reading() as file:
            parts = file.parts_called(text)
        scopes = {part.scope for part in parts}
        scopes.update(feed.scope for feed in self.feeds.values() if feed.scope and _goes_by(feed.scope_name, text))
        return {scope: name for scope in scopes if (name := self.scope_name(scope)) and _goes_by(name, text)}


def _goes_by(name: str | None, text: str) -> bool:
    return name is not None and text in (name, name.rpartition("/")[2])
