"""What a reconciler is given for one pass. It sends no write that would change nothing."""

from __future__ import annotations

import builtins
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Never, TypeVar, Unpack, cast, overload

import trio

from cachewatch.base import BadQuery, Duration, NotReady, Stale, parse_duration, some_of
from cachewatch.cache import FeedState, Filters, Key, Query, Selection
from cachewatch.kubernetes import Object, Source, choose_cluster, is_model, object_of, told_type, without_nulls
from cachewatch.reading import Cache, engine_of
from cachewatch.store import (
    AlreadyExists,
    Conflict,
    InvalidRecord,
    NotFound,
    Record,
    Store,
    StoreError,
    TrackedStore,
    Written,
    as_written,
    checked_data,
    checked_finalizers,
)
from cachewatch.tasks import FailureLog, Portal, anywhere, is_cancelled

from ._cluster import Cluster, Condition, checked_manifest, next_status, timestamp
from ._own_writes import OwnWrites

EVENT_LOG = "event-log"
_EVENTS_KEPT = 20

V = TypeVar("V")
W = TypeVar("W", bound=Record | Object)

_MAX_MESSAGE = 1024


async def log_event(store: Store, record: Record, event: Mapping[str, str]) -> None:
    """Add to the record's last few events, which are one record that it owns. A repeat of the last is skipped."""
    while True:
        log = await store.get(EVENT_LOG, record.uid)
        events = list(log.status.get("events", ())) if log else []
        if events and event.items() <= events[-1].items():
            return
        status = {"events": [*events, {**event, "time": timestamp()}][-_EVENTS_KEPT:]}
        with contextlib.suppress(AlreadyExists, Conflict):
            if log is None:
                subject = {"kind": record.kind, "name": record.name}
                await store.create(EVENT_LOG, record.uid, spec=subject, status=status, owners=[record.as_owner()])
            else:
                await store.update(log, status=status)
            return


class Shared:
    """What all reconcilers of a `Control` work with."""

    def __init__(self, cache: Cache, store: Store) -> None:
        self.cache = cache
        self.store = store
        self.engine = engine_of(cache)
        self.state = self.engine.state
        self.own_writes = OwnWrites(self.state)
        self.event_failures = FailureLog("recording an event")
        self._clusters: dict[str, Cluster] = {}
        self._layout = -1

    def cluster(self, source: str | None, value: Object | None = None) -> Cluster:
        """The Kubernetes source of that name; else the only one, or the one that holds `value`."""
        clusters = self._current_clusters()
        if source is None and value is not None and len(clusters) > 1:
            source = next((name for name, cluster in clusters.items() if cluster.holds(value)), None)
        return choose_cluster(clusters, source)

    def _current_clusters(self) -> dict[str, Cluster]:
        if self._layout != self.state.layout:  # a reload may have replaced a source
            self._layout, known = self.state.layout, {each.source: each for each in self._clusters.values()}
            sources = [each for each in self.engine.sources if isinstance(each, Source)]
            self._clusters = {
                each.name: known.get(each) or Cluster(each, self.state, self.own_writes) for each in sources
            }
        return self._clusters


class Context:
    """Reads see live data with this process's reconcilers' writes laid over it; what can't be known pauses the key.

    A write helper does nothing if nothing would change, and returns the new value. It raises the store's errors for
    Kubernetes objects too. It may be given a value from before this pass's own writes, and by several tasks at once.
    An object may be an instance of a class, and comes back as one. `kubernetes.Client(context)` has other writes.

    A plain function calls the async methods without `await`.

    Attributes:
        cache: The cache itself, for reads that may be stale.
        writes: How many writes of this pass have changed something.
    """

    def __init__(self, shared: Shared, reconciler: str, wake: Callable[[], None], own: Query) -> None:
        self.cache: Cache = shared.cache
        self.writes = 0
        self.__portal__ = shared.engine.portal
        self._shared = shared
        self._reconciler = reconciler
        self._wake = wake
        self._own = own
        self._requeue_after = math.inf
        self._requeue_with_backoff = False
        self._waits_on: set[FeedState] = set()  # the feeds behind reads that were refused
        self._newest: dict[str, Any] = {}  # these three by uid
        self._sources: dict[str, str] = {}
        self._locks: dict[str, trio.Lock] = {}

    @property
    def cancelled(self) -> bool:
        """Whether the pass should stop. An async function is cancelled; a plain one has to look."""
        return is_cancelled(self.__portal__)

    def __cancelled__(self, closed: Portal) -> None:
        """Threads that a cancelled function has started are not known as its own, but they do use its context."""
        self.__portal__ = closed
        vars(self.store)["__portal__"] = closed

    @cached_property
    def store(self) -> Store:
        """The store. What is written through it is seen by `get`, `list` and `items` at once."""
        store = self._shared.store
        return cast(Store, TrackedStore(store, lambda new: self._wrote(as_written(store, self.cache, new), new)))

    @overload
    def get(self, kind: type[V], name: str, *, scope: str | None = None, source: str | None = None) -> V | None: ...
    @overload
    def get(self, kind: Key[Never]) -> Any: ...  # a bare `Key` fits this and the next, and so gives `Any`
    @overload
    def get(self, kind: Key[V]) -> V | None: ...
    @overload
    def get(self, kind: str, name: str, *, scope: str | None = None, source: str | None = None) -> Any: ...
    @anywhere
    def get(
        self, kind: Key | type | str, name: str | None = None, *, scope: str | None = None, source: str | None = None
    ) -> Any:
        """One entity, by its key or as the cache's `get` finds it; None if it is absent.

        A key of the reconciler's own kind gives the class that the reconciler was registered with.
        """
        if isinstance(kind, Key):
            return self._shared.own_writes.as_asked(self._own, kind, self._at(kind))
        if name is None:
            raise BadQuery("name", "expected a Key, or a kind and a name")
        found = self._read(Query(kind, source, scope, name))
        if len(found) > 1:
            raise BadQuery("name", f'"{name}" is ambiguous: it may be {some_of(str(key) for key, _ in found)}')
        return found[0][1] if found else None

    @overload
    def list(self, kind: type[V], **filters: Unpack[Filters]) -> builtins.list[V]: ...
    @overload
    def list(self, kind: str, **filters: Unpack[Filters]) -> builtins.list[Any]: ...
    def list(self, kind: type | str, **filters: Unpack[Filters]) -> builtins.list[Any]:
        """The values that pass the filters, in key order."""
        return [value for _, value in self.items(kind, **filters)]

    @overload
    def items(self, kind: type[V], **filters: Unpack[Filters]) -> builtins.list[tuple[Key, V]]: ...
    @overload
    def items(self, kind: str, **filters: Unpack[Filters]) -> builtins.list[tuple[Key, Any]]: ...
    @anywhere
    def items(self, kind: type | str, **filters: Unpack[Filters]) -> builtins.list[tuple[Key, Any]]:
        """As `list`, with each value's key."""
        return self._read(Query(kind, **filters))

    def requeue(self, *, after: Duration | None = None) -> None:
        """Run this key again after so long, or else with backoff. Of two times, the earlier wins."""
        if after is None:
            self._requeue_with_backoff = True
        else:
            self._requeue_after = min(self._requeue_after, parse_duration(after, "after", allow_zero=True))

    @overload
    async def apply(
        self, manifest: Mapping[str, Any], *, owner: object = None, source: str | None = None
    ) -> Object: ...
    @overload
    async def apply(self, manifest: V, *, owner: object = None, source: str | None = None) -> V: ...
    @anywhere
    async def apply(self, manifest: object, *, owner: object = None, source: str | None = None) -> Any:
        """Create or update a Kubernetes object by server-side apply. Fields that were applied before and are left out
        now are removed. An object that another owner controls raises `AlreadyExists`. An owner with a namespace can't
        own an object without one.

        `owner` becomes the controlling owner. With several Kubernetes sources, it or `source` says which is meant. The
        kind need not be cached, but then each call costs a read. The annotation `shape.cachewatch.dev/RECONCILER` is a
        fingerprint of which fields were set, without their values.
        """
        wanted, owner = checked_manifest(manifest), None if owner is None else await self._identified(owner, "owner")
        cluster = self._cluster(owner) if source is None and owner else self._shared.cluster(source)
        result = await cluster.apply(wanted, owner, self._reconciler, self._wrote)
        self._sources[result.uid] = cluster.source.name
        return _like(manifest, result)

    @anywhere
    async def apply_record(
        self,
        kind: str,
        name: str,
        *,
        spec: Mapping[str, Any],
        labels: Mapping[str, str] | None = None,
        owner: Record | None = None,
    ) -> Record:
        """Create a record, or give it this spec and these labels. One that `owner` doesn't control already raises
        `AlreadyExists`.
        """
        if not isinstance(owner, Record | None):
            raise InvalidRecord("owner", f"expected a Record, got a {type(owner).__name__}")
        owners = [owner.as_owner()] if owner else []
        place = as_written(self._shared.store, self.cache, Record(kind=kind, name=name, uid="", version=0))
        current = self.get(place.key) if place else await self.store.get(kind, name)
        if current is None:
            return await self.store.create(kind, name, spec=spec, labels=labels, owners=owners)
        if not set(owners) <= set(current.owners):
            raise AlreadyExists(f'{kind} "{name}" exists, and does not belong to {owners[0].kind} "{owners[0].name}"')
        async with self._writing(current) as newest:
            return await self.store.update(newest, spec=spec, labels=labels)

    @anywhere
    async def set_status(
        self, value: V, fields: Mapping[str, Any] | None = None, *, conditions: Iterable[Condition] = ()
    ) -> V:
        """Set these top-level fields of the status (None removes one) and these conditions, in one write."""
        given = checked_data("status", {} if fields is None else fields)
        async with self._writing(value) as newest:
            if isinstance(newest, Record):
                status = next_status(newest.status, given, conditions, newest.generation)
                return cast(V, await self.store.update(newest, status=status))
            cluster = self._cluster(newest)
            whole = await cluster.whole(newest)
            old, listed = whole.get("status") or {}, builtins.list(conditions)
            generation = whole.metadata.generation if listed else 0

            def status_after(raised_by: int) -> Any:
                return without_nulls(next_status(old, given, listed, generation and generation + raised_by))

            return _like(value, await cluster.set_status(whole, old, status_after, self._wrote))

    @anywhere
    async def add_finalizer(self, value: V, finalizer: str) -> V:
        """Add a finalizer, which holds back the object's deletion. Raises `Conflict` if it has changed meanwhile."""
        return await self._set_finalizer(value, finalizer, present=True)

    @anywhere
    async def remove_finalizer(self, value: V, finalizer: str) -> V:
        """Remove a finalizer. Raises `Conflict` if the object has changed meanwhile."""
        return await self._set_finalizer(value, finalizer, present=False)

    @anywhere
    async def delete(self, value: object) -> None:
        """Delete it, unless that has begun or happened. A successor of the same name raises `Conflict`."""
        with contextlib.suppress(NotFound):
            async with self._writing(value, any_version=True) as newest:
                if isinstance(newest, Record):
                    if newest.deleted_at is None:
                        await self.store.delete(newest, any_version=True)
                elif newest.metadata.deletion_timestamp is None:
                    await self._cluster(newest).delete(newest, self._wrote)

    @anywhere
    async def record_event(self, value: object, reason: str, message: str = "", *, warning: bool = False) -> None:
        """Tell people what happened to it. A repeat of its last event is skipped, and a failure is only logged.

        A Kubernetes object gets a core `Event`, whose repeats are counted once ten minutes have passed. A record's last
        20 are in the record of kind `event-log` that is named after its uid, and goes with it.
        """
        subject = _check_writable(value)
        event = {"type": "Warning" if warning else "Normal", "reason": reason[:128], "message": message[:_MAX_MESSAGE]}
        try:
            if isinstance(subject, Record):
                await log_event(self.store, subject, event)
            else:
                subject = await self._identified(value, "value")
                await self._cluster(subject).record_event(subject, event, self._reconciler, self._wrote)
        except StoreError as error:
            self._shared.event_failures.record(error)

    def _at(self, key: Key) -> Any:
        value = self._shared.own_writes.beyond_doubt(key)
        return self.get(key.kind, key.name, scope=key.scope, source=key.source) if value is None else value

    def _read(self, query: Query) -> builtins.list[tuple[Key, Any]]:
        try:
            return self._shared.own_writes.items(query)
        except (NotReady, Stale):
            self._waits_on.update(Selection(self._shared.state, query).feeds())
            raise

    async def _set_finalizer(self, value: V, finalizer: str, *, present: bool) -> V:
        checked_finalizers([finalizer])
        async with self._writing(value) as newest:
            if isinstance(newest, Record):
                return cast(V, await self.store.update(newest, finalizers=_with(newest.finalizers, finalizer, present)))
            cluster = self._cluster(newest)
            whole = await cluster.whole(newest)
            if (finalizer in (finalizers := whole.metadata.finalizers)) == present:
                return _like(value, newest)
            return _like(value, await cluster.set_finalizers(whole, _with(finalizers, finalizer, present), self._wrote))

    @contextlib.asynccontextmanager
    async def _writing(self, value: object, *, any_version: bool = False) -> AsyncIterator[Any]:
        """Give the object's turn, and its value after this pass's own writes."""
        given = _check_writable(value)
        if given is not value and isinstance(given, Object):  # its class may lack fields, and it may have been edited
            version, given = given.resource_version, await self._cluster(given).stored(given)
            is_ours = given.uid in self._newest and _version(self._newest[given.uid]) == _version(given)
            if not (any_version or is_ours or version in ("", given.resource_version)):
                raise Conflict(f"{given.kind} {given.name} has changed since it was read")
        lock = self._locks.setdefault(given.uid, trio.Lock())
        try:
            lock.acquire_nowait()  # the usual case, without a pass through the scheduler
        except trio.WouldBlock:
            await lock.acquire()
        try:
            ours = self._newest.get(given.uid)
            yield ours if ours is not None and _version(ours) >= _version(given) else given
        finally:
            lock.release()

    async def _identified(self, value: object, field: str) -> Object:
        """With its uid, which its class may lack."""
        given = object_of(value, field)
        return await self._cluster(given).stored(given) if is_model(value) and not given.uid else given

    def _cluster(self, value: Object) -> Cluster:
        cluster = self._shared.cluster(self._sources.get(value.uid), value)
        if value.uid:
            self._sources[value.uid] = cluster.source.name
        return cluster

    def __wrote__(self, value: Object | None) -> None:
        """A `kubernetes.Client` of this context has changed something. It waits for the cache by itself."""
        self._wrote(None, value)

    def _wrote(self, written: Written | None, value: Any) -> None:
        self.writes += 1
        if value is not None:
            self._newest[value.uid] = value
        if written is not None:
            self._shared.own_writes.add(written, value, self._wake)


class PassContext(Context):
    """The context as the runner and the steps see it."""

    def requests(self) -> tuple[float, bool]:
        """After how long the pass has asked to run again, and whether with backoff."""
        return self._requeue_after, self._requeue_with_backoff

    def unconverted(self, key: Key) -> Any:
        return self._at(key)

    def as_declared(self, parent: Any) -> Any:
        """One of the reconciler's own objects, as the class that it was registered with."""
        (cls,) = self._own.kinds
        return parent.decode(cls) if isinstance(parent, Object) and isinstance(cls, type) and told_type(cls) else parent

    def refused_by(self) -> set[FeedState]:
        return self._waits_on

    def newest(self, value: W) -> W:
        """As this pass last wrote it. Later writes start from that or from `value`, whatever copy they are given."""
        return cast(W, self._newest.setdefault(value.uid, value))

    async def whole(self, value: Object) -> Object:
        return await self._cluster(value).whole(value)


def _check_writable(value: object) -> Record | Object:
    if isinstance(value, Record | Object):
        return value
    if is_model(value) and hasattr(value, "metadata"):
        return object_of(value, "value")
    raise InvalidRecord("value", f"expected a record or a Kubernetes object, got a {type(value).__name__}")


def _like(given: V, result: Object) -> V:
    return result.decode(type(given)) if is_model(given) else cast(V, result)


def _version(value: Record | Object) -> int:
    if isinstance(value, Record):
        return value.version
    return int(value.resource_version) if value.resource_version.isdecimal() else 0


def _with(finalizers: tuple[str, ...], finalizer: str, present: bool) -> list[str]:
    return list(dict.fromkeys([*finalizers, finalizer])) if present else [f for f in finalizers if f != finalizer]
