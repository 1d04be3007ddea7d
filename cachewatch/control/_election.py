"""Leader election on one record of the store or on a Kubernetes `Lease`, by client-go's rules.

No clock is compared with another: a contender times the lease on its own, from when it saw it last change.
The leader gives up sooner than that, counted from before its last write. This is not fencing: check `leading` again
after anything that may have taken long.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import trio

from cachewatch.base import ConfigError, Duration, check_name, parse_duration
from cachewatch.kubernetes import Requests, is_object_name
from cachewatch.kubernetes.api import Resource, Verb
from cachewatch.pipeline import Engine
from cachewatch.store import AlreadyExists, Conflict, NotFound, SQLiteStore, Store, StoreError
from cachewatch.tasks import FailureLog, jittered, open_background

log = logging.getLogger("cachewatch.control")

T = TypeVar("T")

STORE_SOURCE = "store"
LEASE_KIND = "lease"

_LEASES = Resource("coordination.k8s.io", "v1", "leases", "Lease")
_RELEASE_TIMEOUT = 5


def process_name() -> str:
    """How people can tell which process holds something."""
    return f"{socket.gethostname()}:{os.getpid()}"


class Timing(NamedTuple):
    lease: float
    renew_deadline: float
    retry: float


def checked_timing(lease: Duration, renew_deadline: Duration, retry: Duration) -> Timing:
    timing = Timing(*map(parse_duration, (lease, renew_deadline, retry), Timing._fields))
    if timing.lease <= timing.renew_deadline:
        raise ConfigError("lease", "expected it to be longer than renew_deadline")
    if timing.renew_deadline <= 1.2 * timing.retry:
        raise ConfigError("renew_deadline", "expected it to be longer than 1.2 times retry")
    return timing


@attrs.frozen
class Candidacy:
    """What `Control.elect_leader` was told."""

    name: str
    timing: Timing
    source: str | None
    namespace: str | None

    def __attrs_post_init__(self) -> None:
        check_name(self.name, "name")
        if self.source in (None, STORE_SOURCE):
            if self.namespace is not None:
                raise ConfigError("namespace", "only a Lease has one; name its Kubernetes source as `source`")
        elif self.name == "default" or not is_object_name(self.name):  # two programs would keep each other from running
            raise ConfigError("name", 'a Lease needs a lower-case name of its own, such as "site-operator"')

    def election(self, engine: Engine, store: Store) -> Election:
        if self.source is not None and self.source != STORE_SOURCE:
            Requests.of(engine, self.source)  # refuses a source that there isn't
            return Election(ClusterLease(engine, self.source, self.namespace, self.name), self.timing)
        if self.source is None and isinstance(store, SQLiteStore):
            log.warning(
                "the election is held in a SQLite file, so replicas with files of their own will all lead; set its "
                '`source` to a Kubernetes source to elect on a Lease, or to "store" if they do share the file'
            )
        return Election(StoreLease(store, f"reconcilers/{self.name}"), self.timing)


class Election:
    def __init__(self, lease: Lease, timing: Timing) -> None:
        self._seconds, self._renew_deadline, self._retry = timing
        self._lease = lease
        self._holder = f"{process_name()}:{secrets.token_hex(4)}"
        self._failures = FailureLog(f"the election for {lease.name}")
        self._seen: object = None
        self._seen_at = 0.0
        self._outwaited = False
        self._term = trio.CancelScope(deadline=-math.inf)
        #: When another was last seen to renew or release the lease.
        self.rival_seen_at = -math.inf

    @property
    def leading(self) -> bool:
        return not self._term.cancel_called and trio.current_time() < self._term.deadline

    async def lead(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Wait to become the leader, and run `work`. If the lease is lost first, cancel it and return None."""
        try:
            while (since := await self._try_to_hold()) is None:  # noqa: ASYNC110
                await trio.sleep(jittered(self._retry))
            with trio.CancelScope(deadline=since + self._renew_deadline) as self._term:
                async with open_background() as nursery:
                    nursery.start_soon(self._keep_renewing)
                    await trio.lowlevel.checkpoint_if_cancelled()
                    return await work()
            log.warning("lost the lease for %s", self._lease.name)
            return None
        finally:
            self._term.cancel()
            await self._release()

    async def _keep_renewing(self) -> None:
        while True:
            await trio.sleep(self._retry)
            if (since := await self._try_to_hold()) is not None:
                self._term.deadline = since + self._renew_deadline

    async def _try_to_hold(self) -> float | None:
        """Take or renew the lease, and return the time from which it runs."""
        began = trio.current_time()
        try:
            if self._is_taken(tenure := await self._lease.read()):
                self._term.cancel()
                return None
            await self._lease.hold(tenure, self._holder, self._seconds)
        except (AlreadyExists, Conflict, NotFound):
            return None
        except StoreError as error:
            self._failures.record(error)
            return None
        return began

    def _is_taken(self, tenure: Tenure) -> bool:
        is_rivals = tenure.holder not in (None, self._holder)
        now, seen = trio.current_time(), tenure.mark if is_rivals else None
        if seen != self._seen:
            if self._seen is not None and not self._outwaited:
                self.rival_seen_at = now
            self._seen, self._seen_at = seen, now
        seconds = tenure.seconds if is_rivals and isinstance(tenure.seconds, int | float) else self._seconds
        self._outwaited = now >= self._seen_at + seconds
        return is_rivals and not self._outwaited

    async def _release(self) -> None:
        """Spare the next leader the wait."""
        with trio.CancelScope(shield=True, relative_deadline=_RELEASE_TIMEOUT):
            try:
                for _ in range(3):  # a renewal that was cancelled may land in between
                    if (tenure := await self._lease.read()).holder != self._holder:
                        return
                    with contextlib.suppress(Conflict, NotFound):
                        await self._lease.release(tenure)
                        return
            except StoreError as error:
                self._failures.record(error)


class Tenure(NamedTuple):
    """A lease as it was read."""

    holder: object = None
    seconds: object = None
    #: Differs after each renewal.
    mark: object = None
    stored: Any = None


class Lease(Protocol):
    """Where an election is held. Each write is a compare-and-swap, and the methods raise the store's errors."""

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
