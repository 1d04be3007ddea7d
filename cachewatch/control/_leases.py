"""Where an election is held: on a record of the store, or on a Kubernetes `Lease`. Each write is a compare-and-swap."""

from __future__ import annotations

import math
import secrets
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

from cachewatch.base import ConfigError
from cachewatch.kubernetes import Requests
from cachewatch.kubernetes.api import Resource, Verb
from cachewatch.pipeline import Engine
from cachewatch.store import NotFound, Store, StoreError

LEASE_KIND = "lease"

_LEASES = Resource("coordination.k8s.io", "v1", "leases", "Lease")


class Tenure(NamedTuple):
    """A lease as it was read."""

    holder: object = None
    seconds: object = None
    #: Differs after each renewal.
    mark: object = None
    stored: Any = None


class Lease(Protocol):
    """Its methods raise the store's errors."""

    name: str

    async def read(self) -> Tenure: ...

    async def hold(self, before: Tenure, holder: str, seconds: float) -> None: ...

    async def release(self, before: Tenure) -> None: ...


class StoreLease:
    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self._store = store

    async def read(self) -> Tenure:
        if (record := await self._store.get(LEASE_KIND, self.name)) is None:
            return Tenure()
        return Tenure(record.spec.get("holder"), record.spec.get("lease"), (record.uid, record.version), record)

    async def hold(self, before: Tenure, holder: str, seconds: float) -> None:
        spec = {"holder": holder, "lease": seconds, "renewal": secrets.token_hex(4)}
        if before.stored is None:
            await self._store.create(LEASE_KIND, self.name, spec=spec)
        else:
            await self._store.update(before.stored, spec=spec)

    async def release(self, before: Tenure) -> None:
        await self._store.delete(before.stored)


class ClusterLease:
    """Written as client-go writes it, so that the two can compete."""

    def __init__(self, engine: Engine, source: str, namespace: str | None, name: str) -> None:
        self.name = name
        self._engine = engine
        self._source = source
        self._namespace = namespace
        self._last = Tenure()

    async def read(self) -> Tenure:
        try:
            lease = await self._call("get", self.name)
        except NotFound:  # its holder may not know yet that someone has deleted it
            return self._last._replace(stored=None)
        spec = lease.get("spec") or {}
        self._last = Tenure(spec.get("holderIdentity") or None, spec.get("leaseDurationSeconds"), spec, lease)
        return self._last

    async def hold(self, before: Tenure, holder: str, seconds: float) -> None:
        spec = {"holderIdentity": holder, "leaseDurationSeconds": math.ceil(seconds), "renewTime": (now := _now())}
        if before.stored is None:
            spec |= {"acquireTime": now, "leaseTransitions": 0}
            lease = {"apiVersion": _LEASES.api_version, "kind": "Lease", "metadata": {"name": self.name}, "spec": spec}
            try:
                await self._call("create", None, body=lease)
            except NotFound as error:  # of the namespace, which is no lost race
                raise StoreError(str(error)) from None
        elif before.holder == holder:
            await self._update(before, spec)
        else:
            transitions = (before.stored.get("spec") or {}).get("leaseTransitions", 0) + 1
            await self._update(before, {**spec, "acquireTime": now, "leaseTransitions": transitions})

    async def release(self, before: Tenure) -> None:
        if before.stored is not None:
            await self._update(before, {"holderIdentity": "", "leaseDurationSeconds": 1, "renewTime": _now()})

    async def _update(self, before: Tenure, changes: dict[str, Any]) -> None:
        lease = before.stored
        await self._call("update", self.name, body={**lease, "spec": {**(lease.get("spec") or {}), **changes}})

    async def _call(self, verb: Verb, name: str | None, **options: Any) -> Any:
        try:
            requests = Requests.of(self._engine, self._source)
        except ConfigError as error:
            raise StoreError(error.problem) from None
        return await requests.call(verb, _LEASES, requests.namespace(_LEASES, self._namespace), name, **options)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
