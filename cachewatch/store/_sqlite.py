"""A store in one SQLite file. One thread commits all waiting writes together, so that they share an fsync.

It is a thread of its own rather than a task, so that a shielded write still works while all else is being cancelled.
"""

from __future__ import annotations

import builtins
import contextlib
import math
import os
import sqlite3
import threading
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import msgspec
import trio

from cachewatch.base import ConfigError, Duration, StoreError, parse_duration
from cachewatch.cache import Op, Put, Remove
from cachewatch.pipeline import Feed, Sink
from cachewatch.tasks import Backoff, Signal, wall_clock, wall_time

from ._losses import INTERVAL, LossDetector
from ._record import Record
from ._sqlite_file import (
    SCHEMA,
    Batch,
    Commit,
    connect,
    is_busy,
    prepare,
    read_changes,
    read_head,
    read_record,
    read_records,
    read_snapshot,
    store_error,
    transaction,
)
from ._store import Store

_MAX_BATCH = 256
#: Bytes of JSON at which a commit is full, and that a feed keeps of commits before it reads the file instead.
_MAX_BATCH_SIZE = 4 * 2**20
_KEPT_SIZE = 8 * 2**20
#: SQLite's own waits grow to 100 ms, in which a busier process would take the lock again and again.
_LOCK_POLL_MS = 3
_COMMITS_KEPT = 64
_READERS = 4

T = TypeVar("T")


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
        self,
        db: sqlite3.Connection,
        path: Path,
        losses: LossDetector,
        timeout: float,
        committed: Callable[[Commit], None],
    ) -> None:
        """`committed` is called on the event loop."""
        self._losses = losses
        self._db = db
        self._path = path
        self._timeout = timeout
        self._committed = committed
        self._token = trio.lowlevel.current_trio_token()
        self._now = wall_clock()
        self._waiting: deque[_Write] = deque()
        self._wake = threading.Event()
        self._closing = False
        #: From a commit until those whom it wakes have run, so that their next writes share the next one.
        self._gathering = False
        self._thread = threading.Thread(target=self._run, name="cachewatch store", daemon=True)
        self._thread.start()

    async def write(self, method: Callable[[Batch, Record, Any], Record], record: Record, argument: object) -> Record:
        await trio.lowlevel.checkpoint_if_cancelled()
        write = _Write(method, record, argument, time.monotonic() + self._timeout, trio.lowlevel.current_task())
        self._waiting.append(write)
        if not self._gathering and not self._wake.is_set():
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
                if self._waiting and (self._closing or not self._gathering):
                    self._commit()
                elif not self._closing:
                    self._wake.wait()
            self._losses.mark()

    def _commit(self) -> None:
        writes: list[_Write] = []
        commit = None
        try:
            self._losses.check()
            with transaction(self._db, "BEGIN IMMEDIATE"):
                if writes := self._take(lambda write: True):
                    commit = self._apply(writes)
        except Exception as error:
            commit = None
            if not writes:
                waits_on = is_busy(error) and not self._closing
                writes = self._take(lambda write: not waits_on or write.deadline <= time.monotonic())
            for write in writes:
                write.outcome = store_error(error, self._path)
        if commit is not None:
            self._losses.committed(commit.head)
        if writes:
            self._gathering = True
            self._token.run_sync_soon(self._report, writes, commit)

    def _take(self, is_due: Callable[[_Write], bool]) -> list[_Write]:
        writes: list[_Write] = []
        size = 0
        while self._waiting and len(writes) < _MAX_BATCH and size < _MAX_BATCH_SIZE:
            if (write := self._waiting[0]).task is not None:
                if not is_due(write):
                    break
                writes.append(write)
                size += len(write.argument) if isinstance(write.argument, bytes) else 0
            self._waiting.popleft()
        return writes

    def _apply(self, writes: list[_Write]) -> Commit:
        batch = Batch(self._db, self._path, [write.record for write in writes], self._now())
        for write in writes:
            try:
                write.outcome = write.method(batch, write.record, write.argument)
            except StoreError as error:
                write.outcome = error.with_traceback(None)
        return batch.store()

    def _report(self, writes: list[_Write], commit: Commit | None) -> None:
        if commit is not None:
            self._committed(commit)
        for write in writes:
            if write.task is not None:
                trio.lowlevel.reschedule(write.task)
        with contextlib.suppress(RuntimeError):  # Trio is ending
            trio.lowlevel.spawn_system_task(self._go_on)

    async def _go_on(self) -> None:
        await trio.lowlevel.cancel_shielded_checkpoint()  # tasks of one round run in any order
        self._gathering = False
        if self._waiting:
            self._wake.set()


class SQLiteFeed(Feed):
    #: Seconds between two looks for other processes' writes: just after one, and when all is quiet.
    pauses = (0.002, 0.05)

    def __init__(
        self,
        kinds: frozenset[str],
        read: Callable[..., Awaitable[Any]],
        running: set[SQLiteFeed],
        problem: Callable[[], str | None],
    ) -> None:
        """The store tells the feeds that are in `running` of its commits."""
        self._read = read
        self._running = running
        self._kinds = kinds
        self._problem = problem
        self._warning: str | None = None
        self._looked_at = -math.inf
        self._commits: deque[Commit] = deque(maxlen=_COMMITS_KEPT)
        self._news = Signal()

    def committed(self, commit: Commit) -> None:
        if self._commits and sum(each.size for each in self._commits) + commit.size > _KEPT_SIZE:
            self._commits.clear()
        self._commits.append(commit)
        self._news.set()

    async def watch(self, sink: Sink) -> None:
        self._running.add(self)
        try:
            while True:
                await self._follow(sink, await self._snapshot(sink))
        finally:
            self._running.discard(self)
            self._commits.clear()

    async def _snapshot(self, sink: Sink) -> int:
        await sink.begin_snapshot()
        await self._look_at_file(sink)
        version, ops = await self._read(read_snapshot, self._kinds)
        await sink.send(ops)
        await sink.end_snapshot(version=str(version))
        return int(version)

    async def _follow(self, sink: Sink, version: int) -> None:
        """Return when the log no longer reaches back to our version."""
        pauses = Backoff(*self.pauses)
        while True:
            if not self._commits:
                with sink.resting():
                    await self._news.wait(trio.current_time() + pauses.next_delay())
            if (handed := self._take_commits(version)) is not None:
                head, ops = handed
                if head != version:
                    await sink.send(ops, version=str(head))
            else:
                await self._look_at_file(sink)
                head, changes = await self._read(read_changes, self._kinds, version)
                if changes is None:
                    return
                if head != version:
                    pauses.reset()
                    await sink.send(changes, version=str(head))
                    await sink.flush()  # so that no two reads, which have no limit but the file, are held at once
                sink.alive()
            version = head

    async def _look_at_file(self, sink: Sink) -> None:
        if (now := time.monotonic()) >= self._looked_at + INTERVAL:
            self._looked_at = now
            if (problem := await self._read(lambda db: self._problem())) != self._warning:
                self._warning = problem
                sink.warn(problem)

    def _take_commits(self, version: int) -> tuple[int, list[Op]] | None:
        """Our own commits, if there are any and nobody else wrote in between."""
        commits, ops = list(self._commits), list[Op]()
        self._commits.clear()
        for after, head, committed, _ in commits:
            if after == version:
                version = head
                ops += [op for op in committed if isinstance(op, Put | Remove) and op.kind in self._kinds]
            elif head > version:
                return None
        return (version, ops) if commits else None


class SQLiteStore(Store):
    """Records in a file on a local disk, which is made if it is missing. Processes of one machine may share it.

    A call raises `Unavailable` once another process has kept the file locked for `timeout`.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: Duration = 10) -> None:
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:") or "\0" in os.fspath(path):
            raise ConfigError("path", f"expected the path of a file, got {path!r:.80}")
        self._path = Path(path).absolute()
        self._timeout = min(parse_duration(timeout, "timeout"), 86400)
        self._committer: Committer | None = None
        self._losses: LossDetector | None = None
        self._idle_readers: builtins.list[sqlite3.Connection] = []
        self._reader_slots = trio.CapacityLimiter(_READERS)
        self._feeds: set[SQLiteFeed] = set()

    def __repr__(self) -> str:
        return f"<SQLiteStore {self._path}>"

    async def _open(self) -> None:
        def open_file() -> tuple[sqlite3.Connection, LossDetector]:
            losses = LossDetector(self._path)
            with contextlib.ExitStack() as on_error:
                db = on_error.enter_context(contextlib.closing(prepare(self._path, self._timeout)))
                losses.opened(read_head(db))
                on_error.pop_all()
            return db, losses

        try:
            db, self._losses = await trio.to_thread.run_sync(open_file)
        except (sqlite3.Error, OSError) as error:
            raise store_error(error, self._path) from error
        self._committer = Committer(db, self._path, self._losses, self._timeout, self._committed)

    async def _close(self) -> None:
        committer, self._committer = self._committer, None
        while self._idle_readers:
            self._idle_readers.pop().close()
        if committer is not None:
            await committer.close()

    async def _get(self, kind: str, name: str) -> Record | None:
        return await self._read(read_record, kind, name)

    async def _list(self, kind: str, labels: Mapping[str, str]) -> builtins.list[Record]:
        # Labels need no escaping, so a search of the JSON spares decoding most records that don't match.
        return await self._read(read_records, kind, next((f'"{key}":"{value}"' for key, value in labels.items()), ""))

    async def _create(self, record: Record, body: bytes) -> Record:
        return await self._writer().write(Batch.create, msgspec.structs.replace(record, uid=str(uuid.uuid4())), body)

    async def _replace(self, record: Record, body: bytes) -> Record:
        return await self._writer().write(Batch.replace, record, body)

    async def _delete(self, record: Record, any_version: bool) -> Record:
        return await self._writer().write(Batch.delete, record, any_version)

    def _feed(self, kinds: frozenset[str]) -> Feed:
        return SQLiteFeed(kinds, self._read, self._feeds, lambda: self._losses.problem() if self._losses else None)

    def _identity(self) -> str:
        return f"sqlite {self._path}"

    def _writer(self) -> Committer:
        self._check_open()
        assert self._committer is not None
        return self._committer

    def _committed(self, commit: Commit) -> None:
        for feed in self._feeds:
            feed.committed(commit)

    async def _read(self, read: Callable[..., T], *arguments: object) -> T:
        def in_thread() -> T:
            try:
                db = self._idle_readers.pop()
            except IndexError:
                db = connect(self._path, self._timeout)
            try:
                return read(db, *arguments)
            finally:
                if self._committer is None:
                    db.close()
                else:
                    self._idle_readers.append(db)

        self._check_open()
        try:
            return await trio.to_thread.run_sync(in_thread, limiter=self._reader_slots)
        except sqlite3.Error as error:
            raise store_error(error, self._path) from error


class MemoryStore(SQLiteStore):
    """The same SQL on a database in memory, with no thread and no polling: for tests on virtual time."""

    def __init__(self) -> None:
        super().__init__("memory")

    async def _open(self) -> None:
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        for statement in SCHEMA:
            self._db.execute(statement)

    async def _close(self) -> None:
        self._db.close()

    def _writer(self) -> Any:
        return self

    def _feed(self, kinds: frozenset[str]) -> Feed:
        feed = SQLiteFeed(kinds, self._read, self._feeds, lambda: None)
        feed.pauses = (math.inf, math.inf)
        return feed

    async def _read(self, read: Callable[..., T], *arguments: object) -> T:
        await trio.lowlevel.checkpoint()
        return read(self._db, *arguments)

    async def write(self, method: Callable[[Batch, Record, Any], Record], record: Record, argument: object) -> Record:
        batch = await self._read(Batch, self._path, [record], wall_time())
        result = method(batch, record, argument)
        self._committed(batch.store())
        await trio.lowlevel.cancel_shielded_checkpoint()
        return result
