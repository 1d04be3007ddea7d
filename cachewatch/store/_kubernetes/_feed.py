"""The feed of a Kubernetes store.

It also deletes the orphans that it sees. A cluster's garbage collector does so too, but may be slow to learn of a new
resource, and a bare API server has none.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import trio

from cachewatch.cache import Bad, Ignored, Op, Put, Remove
from cachewatch.kubernetes import _errors as api
from cachewatch.kubernetes._feed import MIN_IDLE_TIMEOUT, ListWatchFeed
from cachewatch.kubernetes._kinds import ObjectKind
from cachewatch.kubernetes._resources import Resource
from cachewatch.kubernetes._watched import Watched
from cachewatch.pipeline import Backoff, FailureLog, FeedError, Signal, Sink, open_background

from .._checks import KIND_LABEL
from .._errors import Conflict, NotFound, StoreError
from .._record import Record
from ._objects import RECORDS, record_of

if TYPE_CHECKING:
    from ._store import KubernetesStore


class RecordFeed(ListWatchFeed):
    def __init__(self, store: KubernetesStore, kinds: frozenset[str]) -> None:
        selector = f"{KIND_LABEL} in ({','.join(sorted(kinds))})"
        super().__init__(store._client, Watched(RECORDS.name, label_selector=selector), store._namespace)
        self.scope = None  # records have none, wherever they are kept
        self._store = store
        self._kinds = kinds
        self._records: dict[str, Record] = {}  # these two by the object's name
        self._suspects: dict[str, None] = {}
        self._uids: set[str] = set()
        self._owned: dict[str, set[str]] = {}  # names of objects, by their owner's uid
        self._suspicion = Signal()

    async def watch(self, sink: Sink) -> None:
        self._store._check_open()
        sink.idle_timeout = max(sink.idle_timeout, MIN_IDLE_TIMEOUT)
        async with open_background() as nursery:
            nursery.start_soon(self._delete_orphans, sink)
            try:
                await super().watch(sink)
            except api.UnknownResource as error:
                raise FeedError(f"{error}; apply config/crds.yaml", retry_after=error.retry_after) from error

    async def declare(self, sink: Sink, resource: Resource) -> ObjectKind:
        return ObjectKind(resource.name, resource.api_version, resource.kind)  # the source has its kinds already

    async def before_list(self, sink: Sink) -> None:
        await sink.flush()
        self._records, self._suspects, self._uids, self._owned = {}, {}, set(), {}

    def translate(self, delta: Op) -> Op | None:
        if isinstance(delta, Remove):
            return self._remove(delta.name)
        if isinstance(delta, Bad):
            return self._bad(delta.name, delta.reason)
        if not isinstance(delta, Put):
            return delta
        try:
            record = record_of(delta.value.decode())
        except StoreError as error:
            return self._bad(delta.name, str(error))
        if record is None or record.kind not in self._kinds:
            return self._remove(delta.name) or Ignored("object that no store wrote")
        self._forget(delta.name)
        self._records[delta.name] = record
        self._uids.add(record.uid)
        for owner in record.owners:
            self._owned.setdefault(owner.uid, set()).add(delta.name)
        if record.owners:
            self._suspect(delta.name)
        return Put(record.kind, record.name, record)

    def _bad(self, name: str | None, reason: str) -> Bad:
        known = self._records.get(name or "")
        return Bad(reason) if known is None else Bad(reason, known.kind, known.name, "")

    def _remove(self, name: str) -> Remove | None:
        if (record := self._forget(name)) is None:
            return None
        for dependent in self._owned.get(record.uid, ()):
            self._suspect(dependent)
        return Remove(record.kind, record.name)

    def _forget(self, name: str) -> Record | None:
        if (record := self._records.pop(name, None)) is not None:
            self._uids.discard(record.uid)
            self._suspects.pop(name, None)
            for owner in record.owners:
                self._owned.get(owner.uid, set()).discard(name)
                if not self._owned.get(owner.uid):
                    self._owned.pop(owner.uid, None)
        return record

    def _suspect(self, name: str) -> None:
        if self._looks_orphaned(self._records[name]):
            self._suspects[name] = None
            self._suspicion.set()

    def _looks_orphaned(self, record: Record) -> bool:
        return record.deleted_at is None and not any(owner.uid in self._uids for owner in record.owners)

    async def _delete_orphans(self, sink: Sink) -> None:
        pauses, failures = Backoff(0.05, 30), FailureLog("deleting orphaned records")
        while True:
            while not self._suspects:
                await self._suspicion.wait()
            while sink.version is None:  # noqa: ASYNC110 - the owners may be later in the list under way
                await trio.sleep(0.05)
            suspects, self._suspects = list(self._suspects), {}
            try:
                while suspects:
                    if (record := self._records.get(suspects[-1])) and record.owners and self._looks_orphaned(record):
                        await self._delete_if_orphaned(record)
                    suspects.pop()
                pauses.reset()
            except StoreError as error:
                failures.record(error)
                await trio.sleep(pauses.next_delay())
            finally:
                self._suspects.update(dict.fromkeys(suspects))

    async def _delete_if_orphaned(self, record: Record) -> None:
        for owner in record.owners:  # only the server can say that one is gone: we may not watch its kind
            if (found := await self._store.get(owner.kind, owner.name)) and found.uid == owner.uid:
                return
        with contextlib.suppress(NotFound, Conflict):  # a newer version will come by here too
            await self._store.delete(record)
