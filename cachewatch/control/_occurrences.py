"""An occurrence's record and the jobs that it calls for, even once its trigger is gone.

Its status only gains flags: `delivered` once its job is queued, `skipped` if that ends without having started,
`retried` if it is submitted again by hand, `ended` if the record must outlast the match, and `resolved` once the
recovery is queued.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Mapping

import msgspec
import trio
from msgspec.structs import replace

from cachewatch.base import ConfigError
from cachewatch.cache import MID_BATCH, Key
from cachewatch.store import Conflict, NotFound, Record, StoreError, held_spec, plain
from cachewatch.tasks import FailureLog

from ._election import LEASE_KIND
from ._rechecks import RECOVERIES, Rechecks
from .jobs import Handler, Origin, Receipt, Records, Submission, View, prepare

log = logging.getLogger("cachewatch.control")

OCCURRENCE_KIND = "occurrence"
#: How long after a start the feeds that only patch are given to tell again what they told before it.
PATCH_GRACE = 120


def key_of(record: Record) -> Key:
    return Key(*msgspec.convert(record.spec.get("key"), tuple[str, str, str, str]))


def receipt(record: Record, flag: str) -> Receipt:
    return Receipt(OCCURRENCE_KIND, record.name, record.uid, flag)


def has_run(record: Record) -> bool:
    """Whether its job has run, or may yet."""
    status = record.status
    return bool(status.get("delivered") and (status.get("retried") or not status.get("skipped")))


async def deliver(
    records: Records,
    job: str,
    request: Submission,
    record: Record,
    hold_back: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint,
) -> bool:
    """Queue the firing or the recovery, unless someone has. They share a name, so each follows the one before."""
    origin = request.origin
    assert origin is not None
    flag = "resolved" if origin.resolves else "delivered"

    async def is_owed() -> bool:
        current = await records.store.get(OCCURRENCE_KIND, record.name)
        await hold_back()
        if current is None or current.uid != record.uid or current.status.get(flag):
            return False
        return has_run(current) or not origin.resolves

    if is_new := await records.deliver(job, request, receipt(record, flag), is_owed):
        log.info("trigger %s: %s for %s", origin.trigger, request.action, request.subject)
    return is_new


class Orphans:
    """The occurrences of triggers that no process has any more: their recoveries are still sent, and the rest dropped.

    Another process may have the trigger, so nothing is done unless its lease has stood still all the while.
    """

    def __init__(
        self,
        view: View,
        rechecks: Rechecks,
        triggers: Container[str],
        handlers: Mapping[str, Handler],
        lease: float,
        retention: float,
    ) -> None:
        self._view = view
        self._records = view.records
        self._rechecks = rechecks
        self._triggers = triggers
        self._handlers = handlers
        self._lease = lease
        self._retention = retention
        self._failures = FailureLog("tidying up after triggers")
        #: By uid: the version of its trigger's lease and whether the entity has recovered, and since when both hold.
        self._quiet: dict[str, tuple[object, float]] = {}

    async def run(self) -> None:
        while True:
            await trio.sleep(self._lease)
            orphans = defaultdict[str, list[Record]](list)
            for row in self._view.rows(OCCURRENCE_KIND).values() if self._view.live else ():
                if (name := row.value.labels.get("trigger")) and name not in self._triggers:
                    orphans[name].append(row.value)
            uids = {record.uid for records in orphans.values() for record in records}
            self._quiet = {uid: seen for uid, seen in self._quiet.items() if uid in uids}
            try:
                for name, records in orphans.items():
                    lease = await self._records.store.get(LEASE_KIND, f"trigger/{name}")
                    for record in records:
                        await trio.lowlevel.checkpoint()
                        with contextlib.suppress(Conflict, NotFound, msgspec.ValidationError):
                            await self._attend_to(name, record, None if lease is None else lease.version)
            except (StoreError, ConfigError) as error:
                self._failures.record(error)

    async def _attend_to(self, trigger: str, record: Record, version: int | None) -> None:
        spec, now = held_spec(record), trio.current_time()
        recovery = plain(spec.get("recovery"))
        is_ours = recovery is not None and recovery["action"] in self._handlers
        has_recovered = has_ended = bool(record.status.get("ended"))
        if is_ours and not has_ended:
            objection = self._rechecks.objection(key_of(record), recovery["tests"], scope_name=spec["scope_name"])
            has_recovered = objection in RECOVERIES
            if objection == MID_BATCH:
                return
            if objection is None:
                self._quiet.pop(record.uid, None)
                return
        if record.uid not in self._quiet or self._quiet[record.uid][0] != (version, has_recovered):
            self._quiet[record.uid] = (version, has_recovered), now
        quiet_for = now - self._quiet[record.uid][1]
        if is_ours and has_recovered:
            if quiet_for >= self._lease + (PATCH_GRACE if spec.get("patched") else 0):
                await self._resolve(trigger, record, recovery["action"])
        elif quiet_for >= self._retention:
            await self._records.store.delete(record)

    async def _resolve(self, trigger: str, record: Record, action: str) -> None:
        records, spec = self._records, record.spec
        _, request = await prepare(self._handlers, records.ledger, action, spec["subject"], spec["input"])
        origin = Origin(trigger=trigger, entity=key_of(record), occurrence=receipt(record, "skipped"), resolves=True)
        await records.acknowledge(receipt(record, "ended"))
        await deliver(records, spec["job"], replace(request, origin=origin), record)
        await records.store.delete(record, any_version=True)
