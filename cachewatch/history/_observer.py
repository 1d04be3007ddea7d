"""Decides, at each of the cache's boundaries, what history is to be told. It runs under the cache's lock, with no I/O.

The changes of a live feed are passed on as they come. Those of any other are not: a snapshot may be cut short, and a
warm start may be older than history. Their partitions are noted, and told whole once their feeds are live.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import attrs

from cachewatch.base import printable
from cachewatch.cache import (
    Change,
    FeedState,
    Forgotten,
    Key,
    Kind,
    SourceState,
    State,
    Status,
    Table,
    admits,
    all_reporters,
    late_feeds,
    status_of,
)
from cachewatch.replication import feed_frame, kind_frame

from ._format import EVER, FEEDS, FORGOTTEN, KINDS, REMOVED, FeedRecord, KindRecord
from ._scribe import Changes, Contents, Entry, Note, PartitionKey, Place
from ._settings import Rules

#: Source, scope and name.
_FeedKey = tuple[str, str, str]


@attrs.define
class Known:
    """What the file held when recording went on."""

    #: Until when it vouches for the feeds that it has as live.
    seen: int
    is_in_gap: bool = False
    partitions: list[PartitionKey] = attrs.Factory(list)
    kinds: list[tuple[str, str]] = attrs.Factory(list)
    feeds: dict[_FeedKey, FeedRecord] = attrs.Factory(dict)

    def live_until(self, record: FeedRecord) -> int:
        return self.seen if record.live_until is None else record.live_until

    def vouched_for(self) -> Iterable[tuple[PartitionKey, int]]:
        """Each partition, and until when all the feeds that may have reported it were live."""
        near: dict[tuple[str, str], list[FeedRecord]] = {}
        for key, record in self.feeds.items():
            near.setdefault(key[:2], []).append(record)
        for source, kind, scope in self.partitions:
            feeds = near.get((source, scope), []) + near.get((source, ""), [])
            # One that has delivered nothing reports no kind, but may stand for the shard that a partition is in.
            own = [it for it in feeds if it.frame.readable and (it.frame.kinds is None or kind in it.frame.kinds)]
            # With no feed on record, an earlier run never heard of it either, and so can't vouch for any time.
            yield (source, kind, scope), min(map(self.live_until, own or feeds), default=EVER)


@attrs.define(eq=False)
class _Route:
    place: Place
    feeds: Sequence[FeedState] = ()
    late: Sequence[FeedState] = ()
    kept: bool = False
    followed: bool = False


class Observer:
    def __init__(self, state: State, rules: Rules, known: Known) -> None:
        self._state, self._rules = state, rules
        self._layout = self._kinds_layout = self._scanned = -1
        self._routes: dict[PartitionKey, _Route] = {}
        self._entries: list[Entry] = []
        self._touched: dict[_Route, None] = {}  # those that the entries are about
        self._mid_batch: set[FeedState] = set()  # as last told
        self._kinds: dict[tuple[str, str], Kind[Any] | None] = dict.fromkeys(known.kinds)
        self._records: dict[Kind[Any], tuple[bool, tuple[str, ...]]] = {}
        self._feeds: dict[_FeedKey, object] = dict.fromkeys(known.feeds)  # how each stood when it was last told
        self._readable = {key for key, record in known.feeds.items() if record.frame.readable}
        #: Of the feeds that are not live: when they last were.
        self._live_until = {key: known.live_until(record) for key, record in known.feeds.items()}
        #: By source, scope and kind: the partitions that history may differ on, and since when.
        self._behind: dict[str, dict[str, dict[str, int | None]]] = {}
        self._to_examine: set[tuple[str, str | None]] = set()
        for key, after in known.vouched_for():
            self._fall_behind(key, after)
        for source_state in state.sources.values():
            for table in source_state.tables.values():
                for scope in table.partitions if self._judge(table.kind)[0] else ():
                    route = self._route(table, scope)
                    self._fall_behind(route.place.key, self._unseen_since([*route.feeds, *route.late]))

    @property
    def is_waiting(self) -> bool:
        """Whether it holds changes whose batch has not ended."""
        return bool(self._entries)

    def changed(self, changes: list[Change[Any]]) -> list[Change[Any]]:
        """Take a slice of changes, and give those that are held."""
        self._check_layout()
        known = self._routes.get
        routes = [known(change.key[:3]) or self._route_of(change.key) for change in changes]
        distinct, held = dict.fromkeys(routes), changes[:]
        if not all(route.followed for route in distinct):
            for route in distinct:
                if route.kept and not route.followed:
                    self._fall_behind(route.place.key, route.place.after)
            wanted = [r.followed or (r.kept and type(c) is Forgotten) for r, c in zip(routes, changes, strict=True)]
            routes, held = list(compress(routes, wanted)), list(compress(changes, wanted))
            distinct = dict.fromkeys(routes)
        if held:
            self._entries.append(Changes.of([route.place for route in routes], held))
            self._touched |= distinct
        return held

    def slow_start(self) -> list[Entry]:
        """For the time at which the held changes began to come, if that was long before their batch ended."""
        feeds = {feed for route in self._touched for feed in route.feeds}
        self._mid_batch |= feeds
        return [note for feed in feeds for note in self._tell_feed(feed, None, "live")]

    def settled(self, feed: FeedState | None, time: int, *, everything: bool = False) -> list[Entry]:
        """All that has happened since the last call. `everything` is for when no feed is named, and any may be new."""
        state, feeds = self._state, self._mid_batch
        self._mid_batch = set() if state.at_boundary() else set(self._half_told())
        self._check_layout()
        entries, self._entries, self._touched = self._entries, [], {}
        if self._kinds_layout != state.layout:
            entries[:0] = self._tell_kinds()
        standings: list[Entry] = []
        if everything or (feed is None and self._scanned != state.layout):
            self._scanned, feeds = state.layout, set()
            present = {_key_of(each): each for each in state.feeds()}
            for key in self._feeds.keys() - present.keys():
                standings += self._drop_feed(key)
            told: Iterable[FeedState] = present.values()
        else:
            told = [*filter(None, [feed]), *feeds, *self._mid_batch]
        for each in told:
            if notes := self._tell_feed(each, time):
                mirrors = [other for source in each.carries.values() for other in source.feeds.values()]
                standings += notes + [note for mirror in mirrors for note in self._tell_feed(mirror, time)]
                if each.kinds is None:  # it may be a link, which has now shown what sources it brings
                    self._to_examine.update((name, None) for name in self._behind if name != each.source.name)
        while self._to_examine:
            entries += self._examine(*self._to_examine.pop())
        return entries + standings  # a write that is cut short must not leave a feed live without its snapshot

    def _check_layout(self) -> None:
        if self._layout != self._state.layout:
            self._layout = self._state.layout
            self._routes.clear()

    def _half_told(self) -> Iterable[FeedState]:
        """The feeds that have given part of a batch."""
        for feed in {*self._mid_batch, *(feed for route in self._touched for feed in route.feeds)}:
            patchers = [other for other in feed.source.feeds_of_scope(None) if other.only_patches]
            if any(each is not None and each.in_batch for each in (feed, feed.link, *patchers)):
                yield feed

    def _judge(self, kind: Kind[Any]) -> tuple[bool, tuple[str, ...]]:
        if kind not in self._records:
            self._records[kind] = self._rules.keeps(kind), self._rules.ignored(kind)
        return self._records[kind]

    def _tell_kinds(self) -> list[Entry]:
        self._kinds_layout = self._state.layout
        tables = {
            (name, kind): table for name, each in self._state.sources.items() for kind, table in each.tables.items()
        }
        notes: list[Entry] = [Note((key[0], KINDS, ""), key[1], None) for key in self._kinds if key not in tables]
        for (source, name), table in tables.items():
            if self._kinds.get((source, name)) is not table.kind:
                kept, ignored = self._judge(table.kind)
                record = KindRecord(frame=kind_frame(table, packed=True), kept=kept, ignored=ignored)
                notes.append(Note((source, KINDS, ""), name, record))
        if notes:
            self._kinds = {key: table.kind for key, table in tables.items()}
            self._records = {table.kind: self._judge(table.kind) for table in tables.values()}
        return notes

    def _drop_feed(self, key: _FeedKey) -> list[Entry]:
        if self._feeds.pop(key, None) is not None:  # else it is from before the restart, and may yet be found
            self._live_until.pop(key, None)
            self._readable.discard(key)
        self._routes.clear()
        self._to_examine.add((key[0], key[1] or None))
        return [Note((key[0], FEEDS, key[1]), key[2], None)]

    def _tell_feed(self, feed: FeedState, time: int | None, status: Status | None = None) -> list[Entry]:
        """With no `time`, only that it is in the middle of a batch."""
        key = _key_of(feed)
        if feed.retired:
            is_gone = key in self._feeds and feed.name not in feed.source.feeds
            return self._drop_feed(key) if is_gone and time is not None else []
        status = status or status_of(feed)
        mid_batch = status == "live" and feed in self._mid_batch
        covered = feed.kinds, feed.scope_name, feed.coverage, feed.required, tuple(feed.carries)
        standing = status, mid_batch, feed.readable, feed.confirmed, feed.error, feed.bad_keys(), covered
        if (before := self._feeds.get(key)) == standing:
            return []
        self._feeds[key] = standing
        if status == "live":
            self._live_until.pop(key, None)
        elif key not in self._live_until and time is not None:
            self._live_until[key] = time if before is not None else self._first_seen(feed, time)
        self._routes.clear()
        self._to_examine.add((key[0], key[1] or None))
        frame = feed_frame(feed, 0.0)
        frame.state, frame.readable = "syncing" if mid_batch else status, feed.readable or key in self._readable
        if frame.readable and frame.state == "starting":
            frame.state = "stale"
        frame.warning = frame.last_contact = frame.version = frame.polled_ago = None
        frame.restarts, frame.stale_for = 0, 0.0
        record = FeedRecord(
            frame=frame,
            live_until=self._live_until.get(key),
            mid_batch=mid_batch,
            mirror=not feed.runs_here,
            carries=tuple(feed.carries),
        )
        return [Note((key[0], FEEDS, key[1]), key[2], record)]

    def _unseen_since(self, feeds: Iterable[FeedState], known: int | None = None) -> int | None:
        """What these feeds tell next may have happened at any time since the first of them was last live."""
        times = [self._live_until.get(_key_of(feed), self._first_seen(feed, EVER)) for feed in feeds]
        return min(times if known is None else [known, *times], default=None)

    def _first_seen(self, feed: FeedState, time: int) -> int:
        """What a new feed finds came about after the feed that found it last saw no such scope."""
        if feed.parent is None or feed.scope is None or (parent := feed.source.feeds.get(feed.parent)) is None:
            return EVER
        return self._live_until.get(_key_of(parent), time if status_of(parent) == "live" else EVER)

    def _route_of(self, key: Key) -> _Route:
        return self._route(self._state.table(key.source, key.kind), key.scope)

    def _route(self, table: Table, scope: str) -> _Route:
        source, feeds = table.source, all_reporters(table, scope)
        kept, ignored = self._judge(table.kind)
        late = late_feeds(feeds)
        followed = not late
        if not feeds:
            late = [f for f in source.feeds_of_scope(None) if (f.discovers or f.carries) and status_of(f) != "live"]
        key, after = (source.name, table.kind.name, scope), self._unseen_since(late)
        place = Place(key, table, printable(source.scope_name(scope) or ""), _view(source, feeds), ignored, after)
        route = self._routes[key] = _Route(place, feeds, late, kept, kept and followed)
        return route

    def _fall_behind(self, key: PartitionKey, after: int | None) -> None:
        source, kind, scope = key
        kinds = self._behind.setdefault(source, {}).setdefault(scope, {})
        if kinds.get(kind) is None:  # one with an undecodable entity stays listed, even while it is followed
            kinds[kind] = after
        self._to_examine.add((source, scope))

    def _examine(self, name: str, only: str | None) -> list[Entry]:
        """Tell the partitions that are behind, and that their feeds now vouch for."""
        scopes, entries = self._behind.get(name, {}), list[Entry]()
        source = self._state.sources.get(name)
        for scope in list(scopes) if only is None else [only] if only in scopes else ():
            for kind, after in list(scopes[scope].items()):
                if contents := self._contents(source, (name, kind, scope), after):
                    entries.append(contents)
                    # An undecodable one may go, or come back as the cache has it, with no change to tell of it.
                    if contents.absence is not None and not contents.spared:
                        del scopes[scope][kind]
                elif source is not None and kind in source.tables:
                    # A link may have named a feed that has been stale for longer than the link itself.
                    late = [feed for feed in late_feeds(all_reporters(source.tables[kind], scope)) if feed.readable]
                    scopes[scope][kind] = self._unseen_since(late, after)
            if not scopes[scope]:
                del scopes[scope]
        if not scopes:
            self._behind.pop(name, None)
        return entries

    def _contents(self, source: SourceState | None, key: PartitionKey, after: int | None) -> Contents | None:
        _, kind, scope = key
        if source is None:  # unless a link has yet to bring it, it is no longer configured
            unheard = any(not (feed.confirmed or feed.source.tables or feed.kinds) for feed in self._state.not_live)
            return None if unheard else Contents(Place(key, after=after), [], FORGOTTEN)
        table = source.tables.get(kind)
        if table is not None and not self._judge(table.kind)[0]:
            return Contents(Place(key, after=after), [], FORGOTTEN)
        feeds = [] if table is None else all_reporters(table, scope)
        partition = None if table is None else table.partitions.get(scope)
        if table is None or not feeds:
            near = [*source.feeds_near(scope), *source.stand_ins]
            unsure = [f for f in near if f.discovers or f.carries or (table is None and f.has_kind({kind}))]
            if not near or any(status_of(feed) != "live" for feed in unsure):
                return None
            if table is not None and partition is not None:
                if any(feed.retired for feed in partition.feeds):
                    return None
                place = attrs.evolve(self._route(table, scope).place, after=after)
                return Contents(place, list(partition.rows.values()), FORGOTTEN)
            finders = [feed for feed in near if feed.discovers and not feed.coverage.blind_spot]
            gone = table is not None and scope and not source.feeds_of_scope(scope)
            how = REMOVED if gone and any(feed.may_share(scope) for feed in finders) else FORGOTTEN
            return Contents(Place(key, view=_view(source, ()), after=after), [], how)
        route = self._routes.get(key) or self._route(table, scope)
        if not route.followed:
            return None
        place, rows = attrs.evolve(route.place, after=after), list(partition.rows.values() if partition else ())
        if any(status_of(feed) != "live" for feed in feeds):
            return Contents(place, [row for row in rows if row.feed.status == "live"], None)
        owners = [*feeds, *source.stand_ins.values()]
        spared = {bad[2] for feed in owners for bad in feed.bad if bad[0] in (None, kind) and bad[1] in (None, scope)}
        in_sight = any(admits(feed.coverage, scope, held=feed.coverage.scopes is None) or rows for feed in feeds)
        is_read = any(feed.only_patches and not feed.discovers for feed in source.feeds_of_scope(None))
        unread = is_read and scope not in source.readings
        if spared:  # what the cache has of an undecodable one may come from a warm start, and be older than history
            rows = [row for row in rows if row.name not in spared]
        return Contents(place, rows, REMOVED if in_sight else FORGOTTEN, frozenset(spared), unread)


def _key_of(feed: FeedState) -> _FeedKey:
    return feed.source.name, "" if feed.discovers else printable(feed.scope or ""), printable(feed.name)


def _view(source: SourceState, feeds: Iterable[FeedState]) -> str:
    """Under other settings, what a snapshot leaves out may only be out of sight."""
    filters = {(feed.coverage.labels, *feed.coverage.where) for feed in feeds} - {("",)}
    identity = source.identity if source.carrier is None else source.carrier.source.identity
    return hashlib.sha256(repr((identity, sorted(filters))).encode()).hexdigest()[:12]
