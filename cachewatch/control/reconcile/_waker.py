"""Finds the keys of a reconciler, and puts them into its queue: on changes, on resyncs, and when the program asks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import attrs
import trio

from cachewatch.base import BadQuery, NotReady
from cachewatch.cache import (
    Added,
    Change,
    FeedState,
    Forgotten,
    Key,
    Query,
    Removed,
    Selection,
    State,
    Updated,
)
from cachewatch.kubernetes import Object, ObjectKind
from cachewatch.reading import Watch
from cachewatch.store import Record
from cachewatch.tasks import FailureLog, call_soon, jittered, retry

from .._standing import StandingQuery
from ._context import Shared
from ._own_writes import Unknowable
from ._queue import Scheduler
from ._reconciler import Definition, Interest, MapKeys, Unconverted

#: The name of the tasks that run `background` functions.
BACKGROUND_TASK = "cachewatch reconciler's background"

#: Is told of the end of each pass, by reconciler, key and error; and, with no key, of an error in what wakes it.
Observer = Callable[[str, Key | None, BaseException | None], None]


class Targets:
    """Finds a reconciler's keys in the cache, and the feeds behind them."""

    def __init__(self, reconciler: Definition, state: State) -> None:
        self._state = state
        self.own = StandingQuery(state, reconciler.own.query)
        self._related = [interest.query for interest in reconciler.related]
        self._layout = -1
        self._feeds: dict[tuple[str, str], list[FeedState] | None] = {}

    @property
    def selection(self) -> Selection | None:
        """The reconciler's own objects; None while the cache refuses its query, or can't check it yet."""
        return self.own.selection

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
        if self._layout != self._state.layout:
            self._layout, self._feeds = self._state.layout, {}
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
        try:
            near = Selection(self._state, Query(query.kinds, query.source, key.scope)).feeds()
        except BadQuery:  # the kind is watched only in other scopes
            return feeds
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


class _WakingFailures(FailureLog):
    def __init__(self, name: str, observe: Observer) -> None:
        super().__init__(f"waking the reconciler {name}")
        self._observe = partial(observe, name, None)

    def record(self, error: BaseException) -> None:
        super().record(error)
        self._observe(error)


class Waker:
    """Turns changes, resyncs and outside events into keys to run."""

    def __init__(
        self, reconciler: Definition, shared: Shared, targets: Targets, scheduler: Scheduler, observe: Observer
    ) -> None:
        #: Last values that `on_gone` has yet to be given.
        self.gone: dict[Key, Any] = {}
        self._reconciler = reconciler
        self._shared = shared
        self._targets = targets
        self._scheduler = scheduler
        self._failures = _WakingFailures(reconciler.name, observe)
        self._token = trio.lowlevel.current_trio_token()

    def start(self, nursery: trio.Nursery) -> None:
        """What fails is the user's code, or a kind that an optional source has yet to bring."""
        reconciler = self._reconciler
        for interest in (reconciler.own, *reconciler.related):
            nursery.start_soon(retry, partial(self._follow, interest), Exception, self._failures)
        for function in reconciler.background:
            nursery.start_soon(retry, function, Exception, self._failures, name=BACKGROUND_TASK)
        nursery.start_soon(self._resync)

    def wake_from_any_thread(self, wanted: Key | str, after: float) -> None:
        def wake() -> None:
            for key in self._targets.keys(wanted):
                if after:
                    self._scheduler.add_after(key, after)
                else:
                    self._scheduler.add(key)

        call_soon(self._token, wake)

    async def _resync(self) -> None:
        while True:
            await trio.sleep(jittered(self._reconciler.resync))
            await self._targets.own.visit(lambda row: self._scheduler.add(row.key, routine=True))

    async def _follow(self, interest: Interest) -> None:
        async with Watch[Any](self._shared.engine, interest.query, converts=False) as changes:
            is_first_pass = True
            async for change in changes:
                try:
                    self._take_in(interest, change, routine=is_first_pass and isinstance(change, Added))
                except Exception as error:  # the user's predicate or mapping: it costs this change alone
                    self._failures.record(error)
                is_first_pass = not changes.synced

    def _take_in(self, interest: Interest, change: Change[Any], *, routine: bool) -> None:
        is_own = interest is self._reconciler.own
        if is_own and isinstance(change, Removed):
            self._scheduler.failures.clear_terminal(change.key)
        if isinstance(change, Forgotten):  # it may well exist still, so no pass may take it for deleted
            if is_own:
                self._scheduler.drop(change.key)
                self.gone.pop(change.key, None)
        elif not self._matters(interest, change):
            pass
        elif is_own:
            if isinstance(change, Removed) and self._reconciler.on_gone and self._is_deletion(change):
                self.gone.setdefault(change.key, change.value)  # of several, only the first was reconciled
            self._scheduler.add(change.key, routine=routine)
        else:
            for value in (change.old, change.new) if isinstance(change, Updated) else (change.value,):
                if interest.keys is not None:
                    keys = self._mapped(interest.query, interest.keys, change.key, value)
                else:
                    keys = self._targets.owners(change.key, value, every=interest.owners == "all")
                for key in keys:
                    self._scheduler.add(key, routine=routine)

    def _matters(self, interest: Interest, change: Change[Any]) -> object:
        if interest.when is None or isinstance(interest.when, Unconverted):
            return interest.when is None or interest.when(change)
        convert = partial(self._shared.own_writes.as_asked, interest.query, change.key)
        try:
            if isinstance(change, Updated):
                return interest.when(attrs.evolve(change, old=convert(change.old), new=convert(change.new)))
            return interest.when(attrs.evolve(change, value=convert(change.value)))
        except Unknowable:
            return True

    def _mapped(self, query: Query, keys: MapKeys, key: Key, value: Any) -> Iterable[Key]:
        try:
            value = self._shared.own_writes.as_asked(query, key, value)
        except Unknowable as error:  # it may concern any of them
            self._failures.record(error)
            return [row.key for row in self._targets.own.rows()]
        return self._targets.keys(keys(key, value, self._shared.cache), key)

    def _is_deletion(self, change: Removed[Any]) -> bool:
        """It may also have merely left the filter."""
        selection = self._targets.selection
        table = None if selection is None else selection.table_of(change.key)
        if selection is None or table is None or not selection.query.looks_at_values:
            return True
        now = self._shared.own_writes.at(change.key)
        return now is None or table.kind.identity(now) != table.kind.identity(change.value)
