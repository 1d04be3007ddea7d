"""The store's interface, and every rule that does not depend on the back end.

A feed's version says how far it has read, so a write is shown once that reaches the write's own. Kubernetes doesn't
tell the version of a deletion: that is shown once the feed has passed a version that the object had, and it is absent.
"""

from __future__ import annotations

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, Unpack

import msgspec
import trio

from cachewatch.base import Closed, ConfigError, Duration, InvalidRecord, StoreError, parse_duration
from cachewatch.cache import Key, Packed, State, parse_labels, unpacked
from cachewatch.pipeline import Feed, Source, SourceOptions
from cachewatch.reading import Cache, WaitTimeout, engine_of
from cachewatch.tasks import Portal, anywhere, wall_time

from ._record import (
    EMPTY,
    MAX_SIZE,
    Owner,
    Record,
    RecordKind,
    check_key,
    check_kind,
    checked_data,
    checked_finalizers,
    checked_labels,
    conflict,
    not_found,
)

_encode = msgspec.json.Encoder().encode

FEED_NAME = "records"


class Store(ABC):
    """Versioned records, for any number of tasks and processes. Use it with `async with`.

    Every write concerns one record and is durable when it returns. One that is cancelled may still happen.
    """

    _is_open = False
    __portal__: Portal | None = None

    @anywhere
    async def get(self, kind: str, name: str) -> Record | None:
        """The record as it is now, or None."""
        check_key(kind, name)
        return unpacked(await self._get(kind, name))

    @anywhere
    async def list(self, kind: str, *, labels: str | Mapping[str, str] | None = None) -> builtins.list[Record]:
        """The records of a kind that match a label selector, as of one moment, by name."""
        check_kind(kind)
        requirements = parse_labels(checked_labels(labels) if isinstance(labels, Mapping) else labels)
        exact = {each.key: min(each.values) for each in requirements if each.operator == "in" and len(each.values) == 1}
        records = await self._list(kind, exact)
        matching = (each for each in records if all(rule.matches(each.labels) for rule in requirements))
        return sorted(map(unpacked, matching), key=lambda record: record.name)

    async def __list_packed__(self, kind: str) -> builtins.list[Record]:
        """As `list`, for cachewatch's own use."""
        return await self._list(kind, {})

    @anywhere
    async def create(
        self,
        kind: str,
        name: str,
        *,
        spec: Mapping[str, Any] | None = None,
        status: Mapping[str, Any] | None = None,
        labels: Mapping[str, str] | None = None,
        owners: Iterable[Owner] | None = None,
        finalizers: Iterable[str] | None = None,
    ) -> Record:
        """Add a record, or raise `AlreadyExists`."""
        check_key(kind, name)
        fields = checked_fields(spec, status, labels, owners, finalizers)
        record = Record(kind=kind, name=name, uid="", version=0, created_at=wall_time(), **fields)
        return unpacked(await self._create(record, _body(record)))

    @anywhere
    async def update(
        self,
        record: Record,
        *,
        spec: Mapping[str, Any] | None = None,
        status: Mapping[str, Any] | None = None,
        labels: Mapping[str, str] | None = None,
        owners: Iterable[Owner] | None = None,
        finalizers: Iterable[str] | None = None,
    ) -> Record:
        """Replace the parts that are given, if the store still holds `record`; else raise `Conflict` or `NotFound`.

        If nothing differs, the version is checked and stays as it is.
        """
        changes = _changes(record, spec, status, labels, owners, finalizers)
        return await (self.__write_changes__(record, changes) if changes else self._confirm(record))

    async def __write_changes__(self, record: Record, changes: dict[str, Any]) -> Record:
        """The rest of `update`, for changes that have been checked."""
        if record.deleted_at is not None and not set(changes.get("finalizers", ())) <= set(record.finalizers):
            raise InvalidRecord("finalizers", "none can be added to a record that is being deleted")
        new = msgspec.structs.replace(record, generation=record.generation + ("spec" in changes), **changes)
        return _held_like(record, await self._replace(new, _body(new)))

    @anywhere
    async def delete(self, record: Record, *, any_version: bool = False) -> Record:
        """Delete a record, if the store still holds it; else raise `Conflict` or `NotFound`.

        With `any_version` it may have changed, but not been replaced. A record with finalizers only gets its
        `deleted_at`, and goes with the last of them; `gone` on the result says which happened.
        """
        _check_record(record)
        return _held_like(record, await self._delete(record, any_version))

    def source(
        self, kinds: Iterable[RecordKind | str], name: str = "store", **options: Unpack[SourceOptions]
    ) -> Source:
        """A source that keeps the records of these kinds in a cache. The store must be open while it runs."""
        return StoreSource(self, self._feed, self._identity, kinds, name, **options)

    @anywhere
    async def wait_until_cached(self, cache: Cache, record: Record, *, timeout: Duration = 30) -> None:
        """Wait until the cache shows the write that returned `record`, or a later one; else raise `WaitTimeout`."""
        _check_record(record)
        if (written := as_written(self, cache, record)) is None:
            raise ConfigError("cache", f'expected it to have a source of this store with the kind "{record.kind}"')
        engine, seconds = engine_of(cache), parse_duration(timeout, "timeout", allow_zero=True)
        was_shown = False

        def look() -> bool:
            nonlocal was_shown  # the feed may start over before this task runs again
            return (was_shown := is_shown(engine.state, written))

        with trio.move_on_after(seconds):
            await engine.until(look)
        if was_shown:
            return
        if engine.closed:
            raise Closed("the cache is closed")
        raise WaitTimeout(seconds, [f"the cache does not show the write to {written.key} yet"])

    async def __aenter__(self) -> Self:
        if self._is_open:
            raise StoreError("the store is open already")
        await self._open()
        self._is_open, self.__portal__ = True, Portal(None, lambda: StoreError("the store has been closed"))
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_open = False
        if self.__portal__ is not None:
            self.__portal__.close()
        await self._close()

    def _check_open(self) -> None:
        if not self._is_open:
            raise StoreError("the store is not open: use it inside `async with`")

    async def _confirm(self, record: Record) -> Record:
        current = await self._get(record.kind, record.name)
        if current is None:
            raise not_found(record.kind, record.name)
        if (current.uid, current.version) != (record.uid, record.version):
            raise conflict(record.kind, record.name)
        return _held_like(record, current)

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...

    @abstractmethod
    async def _get(self, kind: str, name: str) -> Record | None: ...

    @abstractmethod
    async def _list(self, kind: str, labels: Mapping[str, str]) -> builtins.list[Record]:
        """At least the records that have these labels."""

    @abstractmethod
    async def _create(self, record: Record, body: bytes) -> Record:
        """Give it its uid and version. `body` is the record as JSON."""

    @abstractmethod
    async def _replace(self, record: Record, body: bytes) -> Record:
        """Write it if its uid and version are the current ones."""

    @abstractmethod
    async def _delete(self, record: Record, any_version: bool) -> Record: ...

    @abstractmethod
    def _feed(self, kinds: frozenset[str]) -> Feed:
        """The feed's version must be that of the last write that it has applied."""

    @abstractmethod
    def _identity(self) -> str: ...


@Store.register
class TrackedStore:
    """Stands in for a store, and tells of each write. An update that changes nothing costs no request."""

    def __init__(self, store: Store, wrote: Callable[[Record], None]) -> None:
        self._store = store
        self._wrote = wrote

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    @anywhere
    async def create(self, kind: str, name: str, **parts: Any) -> Record:
        return self._note(await self._store.create(kind, name, **parts))

    @anywhere
    async def update(self, record: Record, **parts: Any) -> Record:
        changes = _changes(record, **parts)
        return self._note(await self._store.__write_changes__(record, changes)) if changes else record

    @anywhere
    async def delete(self, record: Record, *, any_version: bool = False) -> Record:
        return self._note(await self._store.delete(record, any_version=any_version))

    def _note(self, record: Record) -> Record:
        self._wrote(record)
        return record


class StoreSource(Source):
    warm_start = False  # the store is on disk already, and old records must never pass for current ones

    def __init__(
        self,
        store: Store,
        make_feed: Callable[[frozenset[str]], Feed],
        identity: Callable[[], str],
        kinds: Iterable[RecordKind | str],
        name: str,
        **options: Unpack[SourceOptions],
    ) -> None:
        super().__init__(name, **options)
        if isinstance(kinds, str) or not isinstance(kinds, Iterable) or not (listed := list(kinds)):
            raise ConfigError("kinds", f"expected a list of names or RecordKind objects, got {kinds!r:.80}")
        self.store = store
        self._make_feed = make_feed
        self._store_identity = identity
        self.kinds = [kind if isinstance(kind, RecordKind) else RecordKind(kind) for kind in listed]
        self.kind_names = frozenset(kind.name for kind in self.kinds)

    def feeds(self) -> list[Feed]:
        feed = self._make_feed(self.kind_names)
        feed.name, feed.kinds = FEED_NAME, self.kind_names
        return [feed]

    def identity(self) -> str:
        return " ".join([self._store_identity(), *sorted(self.kind_names)])


def checked_fields(
    spec: Mapping[str, Any] | None = None,
    status: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    owners: Iterable[Owner] | None = None,
    finalizers: Iterable[str] | None = None,
) -> dict[str, Any]:
    """Those that are given, as they will be read back."""
    fields: dict[str, Any] = {}
    if spec is not None:
        fields["spec"] = checked_data("spec", spec) or EMPTY
    if status is not None:
        fields["status"] = checked_data("status", status) or EMPTY
    if labels is not None:
        fields["labels"] = checked_labels(labels) or EMPTY
    if owners is not None:
        fields["owners"] = _checked_owners(owners)
    if finalizers is not None:
        fields["finalizers"] = checked_finalizers(finalizers)
    return fields


def _held_like(given: Record, result: Record) -> Record:
    """Only cachewatch itself has packed records to give."""
    return result if isinstance(given, Packed) else unpacked(result)


def _changes(record: Record, *parts: Any, **named: Any) -> dict[str, Any]:
    _check_record(record)
    fields = checked_fields(*parts, **named)
    return {name: value for name, value in fields.items() if not same_data(getattr(record, name), value)}


def same_data(one: Any, other: Any) -> bool:
    """Equality as JSON has it, where `true` is not 1."""
    if one != other:
        return False
    if isinstance(one, dict):
        return all(same_data(item, other[key]) for key, item in one.items())
    if isinstance(one, list):
        return all(map(same_data, one, other))
    return isinstance(one, bool) == isinstance(other, bool)


def _checked_owners(owners: Iterable[Owner]) -> tuple[Owner, ...]:
    listed = tuple(owners) if isinstance(owners, Iterable) else (owners,)
    for owner in listed:
        if not (isinstance(owner, Owner) and owner.uid and (type(owner.uid), type(owner.controller)) == (str, bool)):
            raise InvalidRecord("owners", f"expected a list of what Record.as_owner() gives, got {owner!r:.80}")
        check_key(owner.kind, owner.name)
    if len({owner.uid for owner in listed}) < len(listed):
        raise InvalidRecord("owners", "one is listed twice")
    if sum(owner.controller for owner in listed) > 1:
        raise InvalidRecord("owners", "expected at most one controller")
    return listed


def _check_record(record: Record) -> None:
    if not isinstance(record, Record) or not record.uid or not record.version:
        raise InvalidRecord("record", f"expected a Record that came from the store, got {record!r:.80}")


def _body(record: Record) -> bytes:
    try:
        body = _encode(record)
    except UnicodeEncodeError:
        raise InvalidRecord("record", "it holds text that is not valid Unicode") from None
    if len(body) > MAX_SIZE:
        raise InvalidRecord("record", f"expected at most {MAX_SIZE} bytes as JSON, got {len(body)}")
    return body


class Written(NamedTuple):
    key: Key
    feed: str
    uid: str
    version: int
    gone: bool = False


def as_written(store: Store, cache: Cache, record: Record) -> Written | None:
    """Where the cache will show a write, if it will."""
    for source in engine_of(cache).sources:
        if isinstance(source, StoreSource) and source.store is store and record.kind in source.kind_names:
            key = Key(source.name, record.kind, "", record.name)
            return Written(key, FEED_NAME, record.uid, record.version, record.gone)
    return None


def is_shown(state: State, written: Written) -> bool:
    key = written.key
    source = state.sources.get(key.source)
    if source is None or (feed := source.feeds.get(written.feed)) is None:
        return True  # it has left the cache, so nothing older can be read either
    if feed.version is None or not feed.version.isdecimal() or int(feed.version) < written.version:
        return False
    if not written.gone:
        return True
    row = source.rows(key.kind, key.scope).get(key.name)
    return row is None or row.value.uid != written.uid
