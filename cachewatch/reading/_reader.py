"""The synchronous reads of the present, the past and health, and their answers: the same on every kind of handle."""

from __future__ import annotations

import builtins
from collections.abc import Hashable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any, Literal, Protocol, TypeVar, Unpack, cast, overload

import attrs

from cachewatch.base import BadQuery, NotReady, When
from cachewatch.cache import (
    FeedState,
    Filters,
    Freshness,
    FrozenDict,
    IndexFunction,
    Key,
    Query,
    Row,
    SourceState,
    State,
    Status,
    Table,
    all_unpacked,
    as_asked,
    asks_for_class,
    count_rows,
    describe_bad,
    get_row,
    list_rows,
    rows_as_asked,
    unpacked,
)
from cachewatch.pipeline import Engine

V = TypeVar("V")

_MAX_LISTED = 100
_WORST_FIRST: tuple[Status, ...] = ("starting", "stale", "syncing", "live")


@attrs.frozen(kw_only=True)
class FeedHealth:
    """How one feed of a source is doing.

    Attributes:
        name: Its name within the source.
        state: `starting`, `syncing`, `live` or `stale`.
        required: Whether it can fail readiness.
        last_contact: When the upstream last answered; None if it never has.
        restarts: How often it has been restarted.
        error: Why it last failed, until it is live again.
        warning: A problem that leaves the data live.
        stale_for: Seconds since it was last live, or since it was added; None while it is live.
        received: How many items of the snapshot under way have been applied; None outside one.
        undecodable: Why each undecodable item (up to 100) could not be read.
    """

    name: str
    state: Status
    required: bool
    last_contact: datetime | None
    restarts: int
    error: str | None
    warning: str | None
    stale_for: float | None
    received: int | None
    undecodable: Mapping[str, str]


@attrs.frozen(kw_only=True)
class SourceHealth:
    """How a source is doing, as `/v1/sources` shows it.

    Attributes:
        name: The source's name.
        state: The worst state among the feeds that the source can't do without.
        required: Whether readiness and fleet-wide reads wait for it.
        feeds: The health of each of its feeds.
    """

    name: str
    state: Status
    required: bool
    feeds: tuple[FeedHealth, ...]


@attrs.frozen(kw_only=True)
class Readiness:
    """The verdict of `/readyz`. It is true when ready.

    Attributes:
        ready: Whether every required source has synced, and none has been stale for longer than `max_staleness`.
        lines: A line per feed: `[+]source/feed live`, `[-]...` for one that fails the check, `[!]...` for one that does
            not.
    """

    ready: bool
    lines: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ready


def source_health(state: State, source: SourceState) -> SourceHealth:
    feeds = sorted(source.feeds.values(), key=lambda feed: feed.name)
    essential = [feed for feed in feeds if feed.required] or [feed for feed in feeds if feed.parent is None]
    return SourceHealth(
        name=source.name,
        state=min((feed.status for feed in essential), key=_WORST_FIRST.index, default="live"),
        required=source.required,
        feeds=tuple(_feed_health(state, feed) for feed in feeds),
    )


def _feed_health(state: State, feed: FeedState) -> FeedHealth:
    bad = islice(feed.undecodable().items(), _MAX_LISTED)
    return FeedHealth(
        name=feed.name,
        state=feed.status,
        required=feed.required,
        last_contact=None if feed.last_contact is None else datetime.fromtimestamp(feed.last_contact, UTC),
        restarts=feed.restarts,
        error=feed.error,
        warning=feed.warning,
        stale_for=None if feed.status == "live" else state.clock() - feed.not_live_since,
        received=feed.received if feed.in_snapshot else None,
        undecodable=FrozenDict({describe_bad(key): why for key, why in bad}),
    )


class Listing(list[V]):
    """A list in key order, which also says how far to trust it.

    Attributes:
        stale: Some of it comes from a feed that is not live.
        incomplete: The feeds (`source/feed`) that are left out, then why each entity that may or may not belong is
            unknown.
        narrowed: What its sources leave out on purpose, as by a selector.
        revision: The cache's revision when it was read.
    """

    stale: bool
    incomplete: tuple[str, ...]
    narrowed: tuple[str, ...]
    revision: int


def listing(items: Iterable[V], freshness: Freshness, revision: int) -> Listing[V]:
    found = Listing(items)
    found.stale, found.incomplete, found.revision = freshness.stale, freshness.incomplete, revision
    found.narrowed = freshness.narrowed
    return found


class Counts(dict[Hashable, int]):
    """A count for each key of an index, which says how far to trust it as a `Listing` does."""

    stale: bool
    incomplete: tuple[str, ...]
    narrowed: tuple[str, ...]


@attrs.frozen(kw_only=True)
class PastChange:
    """One change in history. Its values are as history keeps them, with secrets redacted.

    Attributes:
        key: The entity that changed.
        scope_name: What its scope was called.
        type: What happened. A `found` entity was there when history first looked, and may be of any age. A
            `forgotten` one went out of sight, and may well still exist.
        old: The value before; None if the entity was found or added.
        new: The value after; None if it was removed or forgotten.
        time: When the cache saw the change.
        after: Set if a resync found the change: it happened at some point between this and `time`.
    """

    key: Key
    scope_name: str
    type: Literal["found", "added", "updated", "removed", "forgotten"]
    old: Any
    new: Any
    time: datetime
    after: datetime | None
    __table__: Table = attrs.field(eq=False, repr=False, alias="table")  # for the other packages


@attrs.frozen(kw_only=True)
class Gap:
    """A span in which history was not looking, so that changes may be missing or be dated late.

    Attributes:
        start: When it began.
        end: When it ended; None if it lasted beyond the span that was asked for.
        feed: The feed that was not live, as SOURCE/FEED; the SOURCE alone if none of its feeds covered the selection;
            None if nothing at all was recorded.
        reason: Why.
    """

    start: datetime
    end: datetime | None
    feed: str | None
    reason: str


class PastChanges(list[PastChange]):
    """A page of changes, which also says how far to trust it.

    Attributes:
        since: Where the span begins. That is later than was asked if history begins later.
        until: Where the span ends.
        gaps: The gaps in the whole span that concern the selection, oldest first.
        incomplete: Why changes may be missing that no gap accounts for, as when a filter can't tell.
        narrowed: What history or its sources leave out on purpose.
        next: The `page` argument for the following page; None on the last. A page that is not the last may be short.
    """

    since: datetime
    until: datetime
    gaps: tuple[Gap, ...]
    incomplete: tuple[str, ...]
    narrowed: tuple[str, ...]
    next: str | None


class Reader:
    """Reads of a cache, safe on any thread. A kind is a class or a name.

    For Kubernetes the class may be lightkube's, or one of your own that `Object.decode` takes and that has defaults for
    `apiVersion` and `kind`. Values are then new instances of it, also for predicates and index functions. An object
    that does not fit it is unknown: `get` raises `NotReady`, and a list or watch names it in `incomplete`.

    A read raises `NotReady` before the feeds that it depends on have synced, and with `fresh=True` raises `Stale`
    unless they are all live.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = self.__engine__ = engine  # the second is for `engine_of`
        self._state = engine.state

    @property
    def revision(self) -> int:
        """The revision of the latest change."""
        return self._state.revision

    @overload
    def get(
        self, kind: type[V], name: str, *, scope: str | None = None, source: str | None = None, fresh: bool = False
    ) -> V | None: ...
    @overload
    def get(
        self, kind: str, name: str, *, scope: str | None = None, source: str | None = None, fresh: bool = False
    ) -> Any: ...
    def get(
        self, kind: type | str, name: str, *, scope: str | None = None, source: str | None = None, fresh: bool = False
    ) -> Any:
        """One entity, or None if it is absent. Without a scope or source, the name must be unique among them.

        If it may exist, but could not be decoded, this raises `NotReady`. If a `kubernetes.Client` of this cache has
        written it, and its feed is too late to have that, this raises `Stale`.
        """
        with self._state.lock:
            row = get_row(self._state, kind, name, scope, source, fresh)
        if row is None:
            return None
        if isinstance(kind, str) or type(row.value) is kind:
            return unpacked(row.value)
        return as_asked((kind,), row.partition.table, row.key, row.value)

    @overload
    def list(self, kind: type[V], *, fresh: bool = False, **filters: Unpack[Filters]) -> Listing[V]: ...
    @overload
    def list(self, kind: str, *, fresh: bool = False, **filters: Unpack[Filters]) -> Listing[Any]: ...
    def list(self, kind: type | str, *, fresh: bool = False, **filters: Unpack[Filters]) -> Listing[Any]:
        """The values that pass the filters."""
        with self._state.lock:
            rows, freshness = list_rows(self._state, Query(kind, **filters), fresh=fresh)
            revision = self._state.revision
        if asks_for_class((kind,), rows):
            items, freshness = self._converted(kind, rows, freshness)
            return listing([value for _, value in items], freshness, revision)
        return listing(all_unpacked([row.value for row in rows]), freshness, revision)

    @overload
    def items(self, kind: type[V], *, fresh: bool = False, **filters: Unpack[Filters]) -> Listing[tuple[Key, V]]: ...
    @overload
    def items(self, kind: str, *, fresh: bool = False, **filters: Unpack[Filters]) -> Listing[tuple[Key, Any]]: ...
    def items(self, kind: type | str, *, fresh: bool = False, **filters: Unpack[Filters]) -> Listing[tuple[Key, Any]]:
        """As `list`, with each value's key."""
        with self._state.lock:
            rows, freshness = list_rows(self._state, Query(kind, **filters), fresh=fresh)
            revision = self._state.revision
        if asks_for_class((kind,), rows):
            return listing(*self._converted(kind, rows, freshness), revision)
        return listing([(row.key, unpacked(row.value)) for row in rows], freshness, revision)

    def _converted(
        self, kind: type | str, rows: builtins.list[Row], freshness: Freshness
    ) -> tuple[Sequence[tuple[Key, Any]], Freshness]:
        unknown: list[str] = []
        items = rows_as_asked((kind,), rows, unknown)
        with self._state.lock:
            self._state.note_doubts(unknown)
        return items, freshness.with_unknown(unknown)

    def count(self, kind: type | str, *, by: str, fresh: bool = False, **filters: Unpack[Filters]) -> Counts:
        """How many entities stand under each key of the index `by`. The counts are kept as changes arrive."""
        with self._state.lock:
            total, freshness = count_rows(self._state, Query(kind, **filters), by, fresh=fresh)
        counts = Counts(total)
        counts.stale, counts.incomplete, counts.narrowed = freshness.stale, freshness.incomplete, freshness.narrowed
        return counts

    def at(self, time: When) -> Reader:
        """The cache as it was at a past moment, with secrets redacted. It needs `history`.

        Reads are `stale` if the moment lies in a gap, and `now` in an expression is that moment. Each reads from disk
        what it touches, and blocks meanwhile. That stays in memory for as long as the reader does, so reading a whole
        fleet takes about as much as the cache itself. A moment before history begins raises `BadQuery`.

        Args:
            time: A datetime with a zone, a timedelta as an age, or text: RFC 3339, a local `03:00` for its latest
                occurrence, or an age such as `90m`.
        """
        return past_of(self).at(time)

    def history(  # type: ignore[misc]  # the filter `name` may also be given by position
        self,
        kind: type | str | Sequence[type | str] | None = None,
        name: str | None = None,
        *,
        since: When | None = None,
        until: When | None = None,
        limit: int = 1000,
        newest_first: bool = False,
        page: str | None = None,
        **filters: Unpack[Filters],
    ) -> PastChanges:
        """A page of the changes that history keeps, and its gaps. It reads from disk, and blocks meanwhile.

        A change passes the filters if its old or its new value does. A scope's name stands for every scope that had it.

        Args:
            kind: One kind, several, or None for all.
            name: Only the entities of this name.
            since: Only changes after this time, written as for `at`. By default, from where history begins.
            until: Only changes up to this time. By default, up to now.
            limit: The most changes on a page.
            newest_first: Go back in time from `until`.
            page: The `next` of the previous page. Give the same filters; the span and the order are those of the first.
        """
        query = Query(kind, name=name, **filters)
        found = past_of(self).changes(query, since, until, limit, newest_first, page)
        for place, change in reversed(builtins.list(enumerate(found))):
            convert = partial(as_asked, query.kinds, change.__table__, change.key)
            try:
                old, new = (None if value is None else convert(value) for value in (change.old, change.new))
                found[place] = attrs.evolve(change, old=old, new=new)
            except NotReady as error:
                found.incomplete += (str(error),)
                del found[place]
        return found

    def add_index(self, kind: type[V] | str, name: str, index: str | IndexFunction[V]) -> None:
        """Index a kind by a field path or a function, for `index={name: key}` and `count(by=name)`."""
        with self._state.lock:
            self._state.add_index(kind, name, index)

    def health(self) -> tuple[SourceHealth, ...]:
        """The state of every source and feed."""
        with self._state.lock:
            return tuple(source_health(self._state, source) for _, source in sorted(self._state.sources.items()))

    def readiness(self) -> Readiness:
        """The verdict that `/readyz` gives, for a probe of your own."""
        engine = self._engine
        with self._state.lock:
            lines = engine.rule.lines(self._state, engine.gate.opened.is_set())
            if engine.history is not None and (trouble := engine.history.trouble()):
                lines += (f"[!]history: {trouble}",)
            return Readiness(ready=engine.is_ready(), lines=lines)


def engine_of(reader: Reader) -> Engine:
    """The machinery behind a cache, for the other packages of cachewatch."""
    return reader.__engine__


class _Past(Protocol):
    def at(self, time: When) -> Reader: ...

    def changes(
        self, query: Query, since: When | None, until: When | None, limit: int, newest_first: bool, page: str | None
    ) -> PastChanges: ...


def past_of(reader: Reader) -> _Past:
    """The `history.Past` of a cache, for the other packages of cachewatch."""
    if (history := engine_of(reader).history) is None:
        how = "`[history]` in the config, `serve --history`, or `history=True` in Python"
        raise BadQuery("history", f"no history is kept; turn it on with {how}")
    return cast(_Past, history.past)
