"""A store in one namespace of a cluster. Records as the custom resource in `config/crds.yaml` are a stored format.

It also deletes the orphans that it sees. A cluster's garbage collector does so too, but may be slow to learn of a new
resource, and a bare API server has none.
"""

from __future__ import annotations

import builtins
import contextlib
import hashlib
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from cachewatch.base import (
    ConfigError,
    Conflict,
    Duration,
    FeedError,
    InvalidRecord,
    NeedsAttention,
    NotFound,
    StoreError,
    Unavailable,
    parse_duration,
)
from cachewatch.cache import Bad, Ignored, Op, Put, Remove
from cachewatch.kubernetes import MIN_IDLE_TIMEOUT, ListWatchFeed, ObjectKind, Watched, api
from cachewatch.kubernetes.api import Client, Params, Paths, Resource, Verb
from cachewatch.pipeline import Feed, Sink
from cachewatch.tasks import FailureLog, Signal, open_background, retry, wall_time

from ._record import KIND_LABEL, Owner, Record, already_exists, conflict, frozen, not_found
from ._store import Store

RECORDS = Resource("cachewatch.dev", "v1", "records", "Record")

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_PAGE_SIZE = 64  # records, of up to 1 MiB each
NO_DEFINITION = f"the cluster has no resource {RECORDS.name}: apply config/crds.yaml"


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    uid: str
    resource_version: str
    labels: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    deletion_timestamp: datetime | None = None


class _Header(msgspec.Struct, rename="camel"):
    kind: str
    name: str
    generation: int
    created_at: float
    owners: tuple[Owner, ...] = ()


class _Object(msgspec.Struct):
    metadata: _Metadata
    record: _Header
    spec: dict[str, Any] = {}
    status: dict[str, Any] = {}


def object_name(kind: str, name: str) -> str:
    """Valid in Kubernetes whatever the record's name, and as much like it as can be."""
    digest = hashlib.sha256(f"{kind}/{name}".encode()).hexdigest()[:32]
    return "-".join([kind, *re.findall("[a-z0-9]+", name[:60].lower()), digest])


def object_of(record: Record) -> dict[str, Any]:
    metadata = {
        "name": object_name(record.kind, record.name),
        "labels": {**record.labels, KIND_LABEL: record.kind},
        "finalizers": record.finalizers,
        "ownerReferences": [_reference(owner) for owner in record.owners],
        "managedFields": [{}],  # turns their tracking off: they would outweigh the record
    }
    if record.uid:
        metadata |= {"uid": record.uid, "resourceVersion": str(record.version)}
    return {
        "apiVersion": RECORDS.api_version,
        "kind": RECORDS.kind,
        "metadata": metadata,
        "record": _Header(record.kind, record.name, record.generation, record.created_at, record.owners),
        "spec": record.spec,
        "status": record.status,
    }


def record_of(data: Any) -> Record | None:
    """None for an object that is not where its record would be, such as a copy made by hand."""
    try:
        found = msgspec.convert(data, _Object)
        metadata, header, version = found.metadata, found.record, int(found.metadata.resource_version)
    except ValueError as error:
        raise StoreError(f"the cluster holds a record that can't be read: {error}") from None
    if metadata.name != object_name(header.kind, header.name):
        return None
    record = Record(
        kind=header.kind,
        name=header.name,
        uid=metadata.uid,
        version=version,
        generation=header.generation,
        labels={key: value for key, value in metadata.labels.items() if key != KIND_LABEL},
        spec=found.spec,
        status=found.status,
        owners=header.owners,
        finalizers=metadata.finalizers,
        created_at=header.created_at,
        deleted_at=metadata.deletion_timestamp.timestamp() if metadata.deletion_timestamp else None,
    )
    return frozen(record)


def _reference(owner: Owner) -> dict[str, Any]:
    return {
        "apiVersion": RECORDS.api_version,
        "kind": RECORDS.kind,
        "name": object_name(owner.kind, owner.name),
        "uid": owner.uid,
        "controller": owner.controller,
    }


class RecordFeed(ListWatchFeed):
    def __init__(
        self, store: Store, kinds: frozenset[str], client: Client, namespace: str, check_open: Callable[[], None]
    ) -> None:
        selector = f"{KIND_LABEL} in ({','.join(sorted(kinds))})"
        super().__init__(client, Watched(RECORDS.name, label_selector=selector), namespace)
        self.scope = None  # records have none, wherever they are kept
        self._store = store
        self._kinds = kinds
        self._check_open = check_open
        self._records: dict[str, Record] = {}  # these two by the object's name
        self._suspects: dict[str, None] = {}
        self._uids: set[str] = set()
        self._owned: dict[str, set[str]] = {}  # names of objects, by their owner's uid
        self._suspicion = Signal()

    async def watch(self, sink: Sink) -> None:
        self._check_open()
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
        failures = FailureLog("deleting orphaned records")
        while True:
            while not self._suspects:
                await self._suspicion.wait()
            await retry(lambda: self._check_suspects(sink), StoreError, failures, delays=(0.05, 30))

    async def _check_suspects(self, sink: Sink) -> None:
        while sink.version is None:  # noqa: ASYNC110 - the owners may be later in the list under way
            await trio.sleep(0.05)
        suspects, self._suspects = list(self._suspects), {}
        try:
            while suspects:
                if (record := self._records.get(suspects[-1])) and record.owners and self._looks_orphaned(record):
                    await self._delete_if_orphaned(record)
                suspects.pop()
        finally:
            self._suspects.update(dict.fromkeys(suspects))

    async def _delete_if_orphaned(self, record: Record) -> None:
        for owner in record.owners:  # only the server can say that one is gone: we may not watch its kind
            if (found := await self._store.get(owner.kind, owner.name)) and found.uid == owner.uid:
                return
        with contextlib.suppress(NotFound, Conflict):  # a newer version will come by here too
            await self._store.delete(record)


class KubernetesStore(Store):
    """Records as custom resources, for processes on many machines. Opening it contacts nothing.

    Args:
        kubeconfig: The kubeconfig file. By default the cluster is found as a Kubernetes source finds it.
        context: The kubeconfig's context, in place of its current one.
        namespace: The namespace, which holds one store; by default that of the context or the Pod.
        timeout: For each request.
    """

    def __init__(
        self,
        *,
        kubeconfig: Paths | None = None,
        context: str | None = None,
        namespace: str | None = None,
        timeout: Duration = 10,
    ) -> None:
        if namespace is not None and not (isinstance(namespace, str) and _NAMESPACE.fullmatch(namespace)):
            raise ConfigError("namespace", f"expected the name of a namespace, got {namespace!r:.80}")
        self._timeout = parse_duration(timeout, "timeout")
        self._client = Client(kubeconfig, context)
        self._namespace = namespace or self._client.namespace or "default"

    def __repr__(self) -> str:
        return f"<KubernetesStore {self._namespace}>"

    async def _open(self) -> None:
        pass

    async def _close(self) -> None:
        await self._client.aclose()

    async def _get(self, kind: str, name: str) -> Record | None:
        try:
            return _record(await self._call("get", kind, name))
        except NotFound:
            return None

    async def _list(self, kind: str, labels: Mapping[str, str]) -> builtins.list[Record]:
        exact = [f"{key}={value}" for key, value in labels.items()]
        params = {"labelSelector": ",".join([f"{KIND_LABEL}={kind}", *exact])}
        records: builtins.list[Record] = []
        token = None
        while True:
            page = await self._call("list", kind, "", params={**params, "limit": _PAGE_SIZE, "continue": token})
            records += [each for each in map(record_of, page["items"] or ()) if each and each.kind == kind]
            if not (token := page["metadata"].get("continue")):
                return records

    async def _create(self, record: Record, body: bytes) -> Record:
        return _record(await self._call("create", record.kind, record.name, object_of(record)))

    async def _replace(self, record: Record, body: bytes) -> Record:
        answer = await self._call("update", record.kind, record.name, object_of(record))
        return record if record.gone else _record(answer)

    async def _delete(self, record: Record, any_version: bool) -> Record:
        preconditions = {"uid": record.uid} | ({} if any_version else {"resourceVersion": str(record.version)})
        answer = await self._call("delete", record.kind, record.name, {"preconditions": preconditions})
        if answer.get("kind") == RECORDS.kind and answer["metadata"].get("finalizers"):
            return _record(answer)
        return replace(record, deleted_at=wall_time(), finalizers=())

    def _feed(self, kinds: frozenset[str]) -> Feed:
        return RecordFeed(self, kinds, self._client, self._namespace, self._check_open)

    def _identity(self) -> str:
        return f"kubernetes {self._client.session.cluster_id} {self._namespace}"

    async def _call(self, verb: Verb, kind: str, name: str, body: Any = None, params: Params | None = None) -> Any:
        self._check_open()
        target = None if verb in ("create", "list") else object_name(kind, name)
        try:
            return await self._client.call(
                verb, RECORDS, self._namespace, target, body=body, params=params, timeout=self._timeout
            )
        except FeedError as error:
            raise _store_error(error, kind, name, is_named=target is not None) from error


def _record(data: Any) -> Record:
    if (record := record_of(data)) is None:
        raise StoreError(f"record.kind or record.name of {data['metadata']['name']} has been edited by hand")
    return record


def _store_error(error: FeedError, kind: str, name: str, *, is_named: bool) -> StoreError:
    match error:
        case api.NotFound() if not error.reason:
            return StoreError(NO_DEFINITION)
        case api.NotFound():
            return not_found(kind, name) if is_named else StoreError(str(error))  # the namespace is missing
        case api.AlreadyExists():
            return already_exists(kind, name)
        case api.Conflict():
            return conflict(kind, name)
        case api.APIError(code=400 | 413 | 422):
            return InvalidRecord("record", str(error))
        case NeedsAttention():
            return StoreError(str(error))
    return Unavailable(str(error))
