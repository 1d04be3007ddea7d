"""A pass's view of the store: it tells of each write, and sends none that would change nothing."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping

from cachewatch.cache import Requirement
from cachewatch.pipeline import Cache, Feed
from cachewatch.store import AlreadyExists, Conflict, Record, Store
from cachewatch.store._visibility import Written

from ._conditions import timestamp

EVENT_LOG = "event-log"
_EVENTS_KEPT = 20


class TrackedStore(Store):
    def __init__(self, store: Store, wrote: Callable[[Record], None]) -> None:
        self._store = store
        self._wrote = wrote
        self._is_open = True

    async def _confirm(self, record: Record) -> Record:
        return record

    async def _get(self, kind: str, name: str) -> Record | None:
        return await self._store._get(kind, name)

    async def _list(self, kind: str, labels: tuple[Requirement, ...]) -> builtins.list[Record]:
        return await self._store._list(kind, labels)

    async def _create(self, record: Record, body: bytes) -> Record:
        return self._note(await self._store._create(record, body))

    async def _replace(self, record: Record, body: bytes) -> Record:
        return self._note(await self._store._replace(record, body))

    async def _delete(self, record: Record, any_version: bool) -> Record:
        return self._note(await self._store._delete(record, any_version))

    def _as_written(self, cache: Cache, record: Record) -> Written | None:
        return self._store._as_written(cache, record)

    def _feed(self, kinds: frozenset[str]) -> Feed:
        return self._store._feed(kinds)

    def _identity(self) -> str:
        return self._store._identity()

    async def _open(self) -> None:
        """The store is its opener's to open and close."""

    async def _close(self) -> None:
        """As `_open`."""

    def _note(self, record: Record) -> Record:
        self._wrote(record)
        return record


async def log_event(store: Store, record: Record, event: Mapping[str, str]) -> None:
    """Add to the record's last few events, which are one record that it owns. A repeat of the last is skipped."""
    while True:
        log = await store.get(EVENT_LOG, record.uid)
        events = list(log.status.get("events", ())) if log else []
        if events and event.items() <= events[-1].items():
            return
        status = {"events": [*events, {**event, "time": timestamp()}][-_EVENTS_KEPT:]}
        try:
            if log is None:
                subject = {"kind": record.kind, "name": record.name}
                await store.create(EVENT_LOG, record.uid, spec=subject, status=status, owners=[record.as_owner()])
            else:
                await store.update(log, status=status)
            return
        except (AlreadyExists, Conflict):
            continue
