"""An occurrence's record, and the jobs that it calls for.

Its status only gains flags: `delivered` once its job is queued, `skipped` if that ends without having started,
`retried` if it is submitted again by hand, `ended` if the record must outlast the match, and `resolved` once the
recovery is queued.
"""

import logging
from collections.abc import Awaitable, Callable

import msgspec
import trio

from cachewatch.cache import Key
from cachewatch.store import Record

from .jobs import Receipt, Records, Submission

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
