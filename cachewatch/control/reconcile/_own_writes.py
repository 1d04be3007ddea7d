"""Reading one's own writes: what has been written but has yet to reach the cache is laid over it."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any

import attrs
import trio

from cachewatch.base import NotReady, Stale, some_of
from cachewatch.cache import FeedState, Key, Query, Selection, State, Unknown, as_asked, bad_items, list_rows, unpacked
from cachewatch.kubernetes import Object
from cachewatch.store import Written, is_shown


class Unknowable(Stale):
    """The feeds are live, yet an entity may or may not belong in the answer."""


@attrs.define(eq=False)
class _Pending:
    written: Written
    value: Any
    at: float
    #: Called if the cache passes the write without holding the object: a reader may have seen it come and never go.
    vanished: Callable[[], None]


class OwnWrites:
    """Shared by all reconcilers of a cache, so that each also reads the writes of the others."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._by_kind: dict[tuple[str, str], dict[Key, _Pending]] = {}
        self._by_feed: dict[tuple[str, str], list[tuple[int, int, _Pending]]] = {}  # heaps, by version
        self._count = 0

    def add(self, written: Written, value: Any, vanished: Callable[[], None]) -> None:
        if is_shown(self._state, written):
            return
        key, pending = written.key, _Pending(written, value, trio.current_time(), vanished)
        of_kind = self._by_kind.setdefault((key.source, key.kind), {})
        if (known := of_kind.get(key)) is None or _supersedes(written, known.written):
            if known is not None:
                known.value = None  # it stays in its heap for as long as the feed lags, and nobody reads it there
            of_kind[key] = pending
            self._count += 1
            heap = self._by_feed.setdefault((key.source, written.feed), [])
            heapq.heappush(heap, (written.version, self._count, pending))

    def feed_settled(self, feed: FeedState | None) -> None:
        """Drop what the cache has caught up with."""
        for place in list(self._by_feed) if feed is None else [(feed.source.name, feed.name)]:
            if (heap := self._by_feed.get(place)) is None:
                continue
            unshown = []
            while heap and self._is_settled((first := heap[0][2]).written._replace(gone=False), first.at, feed):
                entry = heapq.heappop(heap)
                if first.written.gone and not self._is_settled(first.written, first.at, feed):
                    unshown.append(entry)
                else:
                    self._retire(first)
            for entry in unshown:
                heapq.heappush(heap, entry)
            if not heap:
                del self._by_feed[place]

    def items(self, query: Query) -> list[tuple[Key, Any]]:
        """What the query selects, in key order. Raises `NotReady` or `Stale` unless all of it is live and known."""
        return [(key, self.as_asked(query, key, value)) for key, value in self._unconverted(query)]

    def as_asked(self, query: Query, key: Key, value: Any) -> Any:
        """A value as the class that the query gives for its kind, if it gives one."""
        if not isinstance(value, Object) or all(isinstance(kind, str) for kind in query.kinds):
            return value
        try:
            return as_asked(query.kinds, self._state.tables(key.kind, key.source)[0], key, value)
        except NotReady as error:
            raise Unknowable(str(error)) from None

    def _unconverted(self, query: Query) -> list[tuple[Key, Any]]:
        rows, freshness = list_rows(self._state, query, fresh=True)
        if freshness.incomplete:
            raise Unknowable(f"the read of {query.describe()} is incomplete: {some_of(freshness.incomplete)}")
        found = [(row.key, unpacked(row.value)) for row in rows]
        if not self._by_kind:
            return found
        selection = Selection(self._state, query)
        if not (relevant := self._relevant(selection)):
            return found
        merged = dict(found)
        for key, pending in relevant.items():
            table = selection.table_of(key)
            verdict = table is not None and not pending.written.gone and selection.verdict(table, pending.value)
            if isinstance(verdict, Unknown):
                raise Unknowable(f"{key}: {verdict.reason}")
            if verdict:
                merged[key] = pending.value
            else:
                merged.pop(key, None)
        return sorted(merged.items(), key=lambda item: item[0])

    def at(self, key: Key) -> Any:
        """The value under an exact key, or None, whatever the health of its feed."""
        pending = self._by_kind.get((key.source, key.kind), {}).get(key)
        if pending is not None:
            return None if pending.written.gone else pending.value
        return self._cached(key)

    def beyond_doubt(self, key: Key) -> Any:
        """As `at`, but None unless it takes only a glance to see that the value is current."""
        if self._state.not_live or (value := self.at(key)) is None:
            return None
        source = self._state.sources.get(key.source)
        return None if source is None or bad_items(source, source.feeds_near(key.scope), key.scope) else value

    def _relevant(self, selection: Selection) -> dict[Key, _Pending]:
        relevant: dict[Key, _Pending] = {}
        for table in selection.tables:
            of_kind = self._by_kind.get((table.source.name, table.kind.name), {})
            if selection.query.name is not None and selection.scope is not None:
                key = Key(table.source.name, table.kind.name, selection.scope, selection.query.name)
                of_kind = {key: of_kind[key]} if key in of_kind else {}
            relevant |= of_kind
        return relevant

    def _cached(self, key: Key) -> Any:
        try:
            return unpacked(self._state.table(key.source, key.kind).partitions[key.scope].rows[key.name].value)
        except KeyError:
            return None

    def _is_settled(self, written: Written, at: float, feed: FeedState | None) -> bool:
        """A later snapshot settles it even if versions have gone backwards, as after a restore."""
        return is_shown(self._state, written) or (feed is not None and feed.observed_at > at)

    def _retire(self, pending: _Pending) -> None:
        key = pending.written.key
        of_kind = self._by_kind.get((key.source, key.kind), {})
        if of_kind.get(key) is pending:
            del of_kind[key]
            if not of_kind:
                del self._by_kind[key.source, key.kind]
            if not pending.written.gone and self._cached(key) is None:
                pending.vanished()


def _supersedes(new: Written, old: Written) -> bool:
    """Answers may arrive out of order, and a deletion may carry any version that its object had."""
    if new.uid == old.uid and (new.gone or old.gone):
        return not old.gone
    return new.version > old.version
