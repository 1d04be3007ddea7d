"""A store in one namespace of a cluster."""

from __future__ import annotations

import builtins
import re
import time
from typing import Any

from msgspec.structs import replace

from cachewatch.cache import ConfigError, Duration, Requirement, parse_duration
from cachewatch.kubernetes import _errors as api
from cachewatch.kubernetes._client import Client, Params, Verb
from cachewatch.kubernetes._kubeconfig import Paths
from cachewatch.pipeline import Feed, FeedError, NeedsAttention

from .._checks import KIND_LABEL
from .._errors import InvalidRecord, NotFound, StoreError, Unavailable, already_exists, conflict, not_found
from .._record import Record
from .._store import Store
from ._feed import RecordFeed
from ._objects import RECORDS, object_name, object_of, record_of

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_PAGE_SIZE = 500
NO_DEFINITION = f"the cluster has no resource {RECORDS.name}: apply config/crds.yaml"


class KubernetesStore(Store):
    """Records as custom resources, for processes on many machines. The cluster is found as a source finds it.

    `namespace` defaults to that of the context or the Pod. Opening contacts nothing.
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

    async def _list(self, kind: str, labels: tuple[Requirement, ...]) -> builtins.list[Record]:
        exact = [f"{each.key}={min(each.values)}" for each in labels if each.operator == "in" and len(each.values) == 1]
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
        return replace(record, deleted_at=time.time(), finalizers=())

    def _feed(self, kinds: frozenset[str]) -> Feed:
        return RecordFeed(self, kinds)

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
