"""Group commit: one thread stores all waiting writes in one transaction, so that they share its fsync.

It is a thread of its own rather than a task, so that a shielded write still works while all else is being cancelled.
"""

import contextlib
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import trio

from cachewatch.cache import Op

from .._errors import StoreError
from .._record import Record
from ._batch import Batch
from ._database import is_busy, store_error, transaction

_MAX_BATCH = 256
#: SQLite's own waits grow to 100 ms, in which a busier process would take the lock again and again.
_LOCK_POLL_MS = 3


@attrs.define(eq=False)
class _Write:
    method: Callable[[Batch, Record, Any], Record]
    record: Record
    argument: object
    deadline: float
    #: None once the caller has been cancelled.
    task: trio.lowlevel.Task | None
    outcome: Record | StoreError | None = None

    def abort(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED


class Committer:
    def __init__(
        self, db: sqlite3.Connection, path: Path, timeout: float, committed: Callable[[int, int, list[Op]], None]
    ) -> None:
        """`committed` gets the versions before and after each transaction, and its ops, on the event loop."""
        self._db = db
        self._path = path
        self._timeout = timeout
        self._committed = committed
        self._token = trio.lowlevel.current_trio_token()
        self._waiting: deque[_Write] = deque()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="cachewatch store", daemon=True)
        self._thread.start()

    async def write(self, method: Callable[[Batch, Record, Any], Record], record: Record, argument: object) -> Record:
        await trio.lowlevel.checkpoint_if_cancelled()
        write = _Write(method, record, argument, time.monotonic() + self._timeout, trio.lowlevel.current_task())
        self._waiting.append(write)
        if not self._wake.is_set():
            self._wake.set()
        await trio.lowlevel.wait_task_rescheduled(write.abort)
        if isinstance(write.outcome, Record):
            return write.outcome
        assert write.outcome is not None
        raise write.outcome

    async def close(self) -> None:
        """Writes that wait are stored first, unless the file is locked."""
        self._closing = True
        self._wake.set()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._thread.join)

    def _run(self) -> None:
        with contextlib.closing(self._db), contextlib.suppress(trio.RunFinishedError):
            self._db.execute(f"PRAGMA busy_timeout = {_LOCK_POLL_MS}")
            while self._waiting or not self._closing:
                self._wake.clear()
                if self._waiting:
                    self._commit()
                elif not self._closing:
                    self._wake.wait()

    def _commit(self) -> None:
        writes: list[_Write] = []
        batch = None
        try:
            with transaction(self._db, "BEGIN IMMEDIATE"):
                if writes := self._take(lambda write: True):
                    batch = self._apply(writes)
        except Exception as error:
            batch = None
            if not writes:
                waits_on = is_busy(error) and not self._closing
                writes = self._take(lambda write: not waits_on or write.deadline <= time.monotonic())
            for write in writes:
                write.outcome = store_error(error, self._path)
        if writes:
            self._token.run_sync_soon(self._report, writes, batch)

    def _take(self, is_due: Callable[[_Write], bool]) -> list[_Write]:
        writes: list[_Write] = []
        while self._waiting and len(writes) < _MAX_BATCH:
            if (write := self._waiting[0]).task is not None:
                if not is_due(write):
                    break
                writes.append(write)
            self._waiting.popleft()
        return writes

    def _apply(self, writes: list[_Write]) -> Batch:
        batch = Batch(self._db, self._path, [write.record for write in writes])
        for write in writes:
            try:
                write.outcome = write.method(batch, write.record, write.argument)
            except StoreError as error:
                write.outcome = error.with_traceback(None)
        batch.store()
        return batch

    def _report(self, writes: list[_Write], batch: Batch | None) -> None:
        if batch is not None:
            self._committed(batch.after, batch.head, batch.ops)
        for write in writes:
            if write.task is not None:
                trio.lowlevel.reschedule(write.task)
