"""Leader election on one record of the store.

No clock is compared with another: a contender times the lease on its own, from when it saw the record last change.
The leader gives up sooner than that, counted from before its last write. This is not fencing: check `leading` again
after anything that may have taken long.
"""

import contextlib
import logging
import math
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from cachewatch.base import ConfigError, Duration, parse_duration
from cachewatch.store import AlreadyExists, Conflict, NotFound, Record, Store, StoreError
from cachewatch.tasks import FailureLog, jittered, open_background

log = logging.getLogger("cachewatch.control")

T = TypeVar("T")

LEASE_KIND = "lease"
_RELEASE_TIMEOUT = 5


def process_name() -> str:
    """How people can tell which process holds something."""
    return f"{socket.gethostname()}:{os.getpid()}"


class Election:
    def __init__(self, store: Store, name: str, *, lease: Duration, renew_deadline: Duration, retry: Duration) -> None:
        self._lease = parse_duration(lease, "lease")
        self._renew_deadline = parse_duration(renew_deadline, "renew_deadline")
        self._retry = parse_duration(retry, "retry")
        if self._lease <= self._renew_deadline:
            raise ConfigError("lease", "expected it to be longer than renew_deadline")
        if self._renew_deadline <= 1.2 * self._retry:
            raise ConfigError("renew_deadline", "expected it to be longer than 1.2 times retry")
        self._store = store
        self._name = name
        self._holder = f"{process_name()}:{secrets.token_hex(4)}"
        self._failures = FailureLog(f"the election for {name}")
        self._seen: tuple[str, int] | None = None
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
            log.warning("lost the lease for %s", self._name)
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
            record = await self._store.get(LEASE_KIND, self._name)
            if self._is_taken(record):
                self._term.cancel()
                return None
            spec = {"holder": self._holder, "lease": self._lease, "renewal": secrets.token_hex(4)}
            if record is None:
                await self._store.create(LEASE_KIND, self._name, spec=spec)
            else:
                await self._store.update(record, spec=spec)
        except (AlreadyExists, Conflict, NotFound):
            return None
        except StoreError as error:
            self._failures.record(error)
            return None
        return began

    def _is_taken(self, record: Record | None) -> bool:
        if record is not None and record.spec.get("holder") in (None, self._holder):
            record = None
        now, seen = trio.current_time(), None if record is None else (record.uid, record.version)
        if seen != self._seen:
            if self._seen is not None and not self._outwaited:
                self.rival_seen_at = now
            self._seen, self._seen_at = seen, now
        lease = None if record is None else record.spec.get("lease")
        self._outwaited = now >= self._seen_at + (lease if isinstance(lease, int | float) else self._lease)
        return record is not None and not self._outwaited

    async def _release(self) -> None:
        """Spare the next leader the wait."""
        with trio.CancelScope(shield=True, relative_deadline=_RELEASE_TIMEOUT):
            try:
                for _ in range(3):  # a renewal that was cancelled may land in between
                    record = await self._store.get(LEASE_KIND, self._name)
                    if record is None or record.spec.get("holder") != self._holder:
                        return
                    with contextlib.suppress(Conflict, NotFound):
                        await self._store.delete(record)
                        return
            except StoreError as error:
                self._failures.record(error)
