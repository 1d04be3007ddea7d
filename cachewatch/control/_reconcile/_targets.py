"""Which of a reconciler's keys a change concerns, and which feeds a key depends on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from cachewatch.cache import BadQuery, FeedState, Key, NotReady, Query, Selection, State
from cachewatch.kubernetes import Object
from cachewatch.kubernetes._kinds import ObjectKind
from cachewatch.store import Record

from ._reconciler import Reconciler


class Targets:
    def __init__(self, reconciler: Reconciler, state: State) -> None:
        self._state = state
        self._query = reconciler._own.query
        self._related = [trigger.query for trigger in reconciler._related]
        self._layout = -1
        self._selection: Selection | None = None
        self._feeds: dict[tuple[str, str], list[FeedState] | None] = {}

    @property
    def selection(self) -> Selection | None:
        """The reconciler's own objects; None while the cache has no such kind."""
        if self._layout != self._state.layout:
            self._layout, self._feeds = self._state.layout, {}
            try:
                self._selection = Selection(self._state, self._query)
            except (NotReady, BadQuery):
                self._selection = None
        return self._selection

    def everything(self) -> Iterator[Key]:
        if (selection := self.selection) is not None:
            for partition in selection.partitions():
                yield from [row.key for row in selection.candidates(partition)]

    def keys(self, wanted: Key | str | Iterable[Key | str] | None, origin: Key | None = None) -> Iterator[Key]:
        """The keys in the reconciler's scope that are meant. A name is sought beside `origin`, else anywhere."""
        if wanted is None or (selection := self.selection) is None:
            return
        for each in [wanted] if isinstance(wanted, Key | str) else wanted:
            if isinstance(each, str):
                found = self._named(selection, each, origin)
            elif isinstance(each, Key):
                found = [self._spelled_out(selection, each)]
            else:
                raise TypeError(f"expected a Key or a name, got {each!r:.80}")
            yield from (key for key in found if selection.table_of(key) is not None)

    def owners(self, key: Key, value: Any, *, every: bool) -> Iterator[Key]:
        if isinstance(value, Record):
            for owner in value.owners:
                if every or owner.controller:
                    yield from self._selected(Key(key.source, owner.kind, "", owner.name))
        elif not isinstance(value, Object):
            raise TypeError(f"only records and Kubernetes objects have owners, and {key.kind} is neither")
        elif b'"ownerReferences"' in value.json and (selection := self.selection) is not None:
            for reference in value.metadata.owner_references:
                wanted = (reference.api_version.rpartition("/")[0], reference.kind)
                for table in selection.tables if every or reference.controller else ():
                    kind = table.kind
                    if isinstance(kind, ObjectKind) and (kind.api_version.rpartition("/")[0], kind.api_kind) == wanted:
                        scope = "" if "" in table.partitions else key.scope  # the owner's kind has no namespaces
                        yield from self._selected(Key(table.source.name, kind.name, scope, reference.name), key.source)

    def feeds(self, key: Key) -> list[FeedState] | None:
        """The feeds of the key's own kind and of the related ones; None while one of those kinds is unknown.

        Within the key's source only its scope counts, so that one stale model doesn't pause the others.
        """
        place = (key.source, key.scope)
        if self.selection is None:
            return None
        if place not in self._feeds:
            try:
                own = Selection(self._state, Query(key.kind, key.source, key.scope or None)).feeds()
                self._feeds[place] = own + [feed for query in self._related for feed in self._near(query, key)]
            except (NotReady, BadQuery):
                self._feeds[place] = None
        return self._feeds[place]

    def _near(self, query: Query, key: Key) -> list[FeedState]:
        feeds = Selection(self._state, query).feeds()
        if query.scope is not None or not key.scope or all(feed.source.name != key.source for feed in feeds):
            return feeds
        near = Selection(self._state, Query(query.kinds, query.source, key.scope)).feeds()
        return [feed for feed in feeds if feed.source.name != key.source] + near

    def _selected(self, key: Key, source: str | None = None) -> list[Key]:
        selection = self.selection
        return [key] if selection and source in (None, key.source) and selection.table_of(key) is not None else []

    @staticmethod
    def _spelled_out(selection: Selection, key: Key) -> Key:
        """The key under its kind's own name, where it was given an alias."""
        tables = (
            table for table in selection.tables if table.source.name == key.source and key.kind in table.kind.names
        )
        return next((key._replace(kind=table.kind.name) for table in tables), key)

    @staticmethod
    def _named(selection: Selection, name: str, origin: Key | None) -> list[Key]:
        if origin is not None and (beside := [t for t in selection.tables if t.source.name == origin.source]):
            scopes = ["" if "" in table.partitions else origin.scope for table in beside]
            return [Key(origin.source, t.kind.name, scope, name) for t, scope in zip(beside, scopes, strict=True)]
        return [partition.key(name) for partition in selection.partitions() if name in partition.rows]
