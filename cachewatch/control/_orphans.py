"""The occurrences of triggers that no process has any more: their recoveries are still sent, and the rest dropped.

Another process may have the trigger, so nothing is done unless its lease has stood still all the while.
"""

import contextlib
from collections import defaultdict
from collections.abc import Container, Mapping

import msgspec
import trio
from msgspec.structs import replace as changed

from cachewatch.base import ConfigError
from cachewatch.cache import MID_BATCH
from cachewatch.store import Conflict, NotFound, Record, StoreError, held_spec, plain
from cachewatch.tasks import FailureLog

from ._leases import LEASE_KIND
from ._occurrences import OCCURRENCE_KIND, PATCH_GRACE, deliver, key_of, receipt
from ._rechecks import RECOVERIES, Rechecks
from .jobs import Handler, Origin, View, prepare


class Orphans:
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
        await deliver(records, spec["job"], changed(request, origin=origin), record)
        await records.store.delete(record, any_version=True)
