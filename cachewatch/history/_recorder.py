"""Runs history for one cache: it stamps what the observer tells, and a thread of its own writes that to the file.

Nothing waits for that thread. When it fails, or falls too far behind, recording stops. It goes on as after a restart:
with a gap, and by comparing the cache with the file.
"""

from __future__ import annotations

import errno
import logging
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import trio
import zstandard

from cachewatch.base import ConfigError, PathLike, check_path, describe_error, format_duration, some_of
from cachewatch.cache import Change, FeedState, Kind, weigh_change
from cachewatch.pipeline import Engine
from cachewatch.replication import Catalog, KindFrame, kept_key, take_lock
from cachewatch.tasks import wall_clock

from ._archive import MICROSECONDS
from ._file import HistoryFile
from ._format import FEEDS, FILE_NAME, GAPS, KINDS, RESERVED, FeedRecord, GapRecord, UnusableFile
from ._observer import Known, Observer
from ._past import Past
from ._scribe import Contents, Entry, Note, Scribe
from ._settings import History

log = logging.getLogger("cachewatch")

MAX_QUEUED = 128 * 1024 * 1024
RETRY_DELAY = 5.0

_BEAT = 0.25  # between writes, in real seconds
_SLOW_BATCH = MICROSECONDS // 20
_PAUSE = 10.0  # with no beat for so long, the process was stopped or the clock has jumped
_DISTRUST = 3600.0  # after a pause, or as long an outage, nothing expires for so long: the clock may be wrong
_SLOW_WRITE = 5.0
_CLOSE_PATIENCE = 10.0
_WEIGH_EVERY = 61  # weighing a change costs more than storing it

_NOT_RUNNING = "cachewatch was not running"


class Recorder:
    def __init__(self, engine: Engine, history: History, state_dir: PathLike | None, catalog: Catalog) -> None:
        self._catalog = catalog
        self._engine, self._state, self._rules = engine, engine.state, history.__rules__
        if (directory := self._rules.directory or state_dir) is None:
            raise ConfigError("history", "it needs a place for its file: give state_dir, or its own directory")
        self.path = check_path(directory, "history") / FILE_NAME
        self.now = wall_clock()
        self.past = Past(engine, self)
        #: Why nothing is being recorded.
        self.problem: str | None = None
        self._unmended: str | None = None  # the last problem, until a write has caught up
        self._failures = 0  # since then
        self._observer: Observer | None = None
        self._scribe: Scribe | None = None
        # The cache's lock guards these.
        self._queue: deque[tuple[int, list[Entry], int]] = deque()
        self._weight_in = self._held = self._unweighed = 0
        self._weight_out = 0  # only the thread adds to it
        self._held_since = self._time = self._seen = self._begins = 0
        self._stamped_at = time.time()
        self._has_started = self._is_in_gap = self._is_writing = self._closing = self._has_checked_rules = False
        self._flushes: list[threading.Event] = []
        self._gap = _NOT_RUNNING
        self._gaps = 0
        self._trusted_from = self._write_began = self._retry_at = 0.0
        self._wake = threading.Event()

    @asynccontextmanager
    async def keep(self) -> AsyncIterator[None]:
        """Enter it after a warm start, and before the feeds run."""
        self._lock = take_lock(self.path.with_suffix(".key"), "history", self.path)
        try:
            known = await trio.to_thread.run_sync(self._open_first)
            # An upstream that resumed from a saved version would replay what history has, as if it happened again.
            recorded = {source for source, _, _ in known.partitions} if known else self._state.sources
            for feed in self._state.feeds():
                feed.version = None if feed.source.name in recorded else feed.version
            if known is not None:
                self._go_on(known)
        except BaseException:
            self._release()
            raise
        thread = threading.Thread(target=self._run, name="cachewatch history", daemon=True)
        thread.start()
        self._engine.history = self
        self._engine.collectors.append(self._metrics)
        try:
            with self._engine.listen(self._settled, changed=self._changed):
                yield
        finally:
            with self._state.lock:
                self._seal(None)
                self._closing, self._observer = True, None
            self._wake.set()
            self.past.close()
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(thread.join, _CLOSE_PATIENCE)

    @property
    def _queued(self) -> int:
        return self._weight_in - self._weight_out

    def kind_of(self, frame: KindFrame) -> Kind[Any]:
        """A built-in kind, with pools apart from the cache's; else the cache's own, or plain data. It takes no lock."""
        source = self._state.sources.get(frame.source)
        table = None if source is None else source.tables.get(frame.kind)
        return self._catalog.find(frame) if table is None or frame.origin or table.kind.origin else table.kind

    def flush(self, timeout: float = 2.0) -> bool:
        """Wait until all up to now is in the file, and tell whether it is. Don't hold the cache's lock."""
        with self._state.lock:
            if self._closing:
                return not self._queued
            self._flushes.append(done := threading.Event())
        self._wake.set()
        if not done.wait(timeout):
            with self._state.lock, suppress(ValueError):
                self._flushes.remove(done)
        return done.is_set() and self.problem is None

    def trouble(self) -> str | None:
        """Why history is not as it should be, for health."""
        now = self.now()
        if self._unmended is not None:
            return f"not recording: {self._unmended}"
        if self._is_writing and (stuck := time.monotonic() - self._write_began) > _SLOW_WRITE:
            return f"the disk is slow: a write has taken {format_duration(stuck)}"
        if (behind := self._time / MICROSECONDS - now) > 1:
            return f"the clock is {format_duration(behind)} behind the last recorded time, which changes get meanwhile"
        return None

    def _release(self) -> None:
        self._close_file()
        os.close(self._lock)

    # With the cache's lock held.

    def _changed(self, changes: list[Change[Any]]) -> None:
        if (observer := self._observer) is None:
            return
        if not observer.is_waiting:
            self._held_since = self._stamp()
        held = observer.changed(changes)
        self._held += sum(map(weigh_change, held[self._unweighed :: _WEIGH_EVERY])) * _WEIGH_EVERY
        self._unweighed = (self._unweighed - len(held)) % _WEIGH_EVERY
        if self._held + self._queued > MAX_QUEUED:
            self._stop("changes came faster than the disk took them")

    def _settled(self, feed: FeedState | None) -> None:
        self._has_started = True
        self._seal(feed, everything=feed is None)

    def _seal(self, feed: FeedState | None, *, everything: bool = False) -> None:
        # Until its feeds have been added, an empty cache would pass for the truth.
        if (observer := self._observer) is None or not self._has_started:
            return
        if observer.is_waiting and self._microseconds() - self._held_since > _SLOW_BATCH:
            self._enqueue(self._time, observer.slow_start())
        moment = self._stamp()
        entries = observer.settled(feed, moment, everything=everything)
        self._enqueue(moment, [*entries, _gap("")] if self._is_in_gap else entries)
        self._is_in_gap = False
        if self._queued > MAX_QUEUED:
            self._stop("changes came faster than the disk took them")

    def _enqueue(self, moment: int, entries: list[Entry]) -> None:
        if entries:
            rows = sum(len(entry.rows) for entry in entries if type(entry) is Contents)
            weight, self._held = self._held + 300 * len(entries) + 8 * rows, 0
            self._queue.append((moment, entries, weight))
            self._weight_in += weight
            if self._queued > MAX_QUEUED // 64:
                self._wake.set()

    def _microseconds(self) -> int:
        return round(self.now() * MICROSECONDS)

    def _stamp(self) -> int:
        """The time, which never goes back. While the clock is behind, it creeps."""
        before, now = self._time, self._microseconds()
        self._time = now if now >= before else before + 1
        last, self._stamped_at = self._stamped_at, time.time()
        if self._stamped_at - last > _PAUSE:
            self._trusted_from = time.monotonic() + _DISTRUST
            if not self._is_writing and self._observer is not None and self._time > before:
                self._enqueue(before + 1, [_gap("cachewatch was suspended, or the clock jumped ahead")])
                self._enqueue(self._time, [_gap("")])
        return self._time

    def _stop(self, problem: str) -> None:
        if self._unmended is None:
            self._gap = problem
            self._gaps += 1
        if problem != self._unmended:
            log.warning("history has a gap from now on: %s; serving goes on", problem)
        self.problem = self._unmended = problem
        self._observer, self._held = None, 0

    def _go_on(self, known: Known) -> None:
        assert self._scribe is not None
        file, self.problem = self._scribe.file, None
        # A moment that was only half written lies in the gap.
        since = max(file.last_time, file.seen + 1)
        if file.last_time:
            self._enqueue(since, [] if known.is_in_gap else [_gap(self._gap)])
            self._time = max(self._time, since)
        self._seen, self._begins, self._stamped_at = file.seen, file.begins, time.time()
        self._observer, self._is_in_gap = Observer(self._state, self._rules, known), True
        self._seal(None, everything=True)

    # On the thread.

    def _open_first(self) -> Known | None:
        try:
            return self._open()
        except (sqlite3.Error, OSError, UnusableFile, zstandard.ZstdError, LookupError, TypeError, ValueError) as error:
            if _is_disk_trouble(error):
                self._fail(error)
                return None
            cause = error if isinstance(error, UnusableFile | OSError) else f"it is damaged ({describe_error(error)})"
            advice = "It is left as it is; move it away to start a new history"
            raise ConfigError("history", f"cannot use {self.path}: {cause}. {advice}") from error

    def _open(self) -> Known:
        self._close_file()
        # Fingerprints of secrets are keyed, and the key is not in the history file, so that can't test a guess.
        key = kept_key(self._lock)
        self._state.secret_key = self._state.secret_key or key
        file = HistoryFile(self.path, self._rules.max_size, self._microseconds())
        self._scribe, known = Scribe(file, key), Known(file.seen)
        if not self._has_started and self.now() - file.seen / MICROSECONDS > _DISTRUST:
            self._trusted_from = time.monotonic() + _DISTRUST
        for part, name, moment, raw in file.load():
            if part.kind.name == FEEDS:
                known.feeds[part.kind.source, part.scope, name] = msgspec.json.decode(raw, type=FeedRecord)
            elif part.kind.name == KINDS:
                known.kinds.append((part.kind.source, name))
            elif msgspec.json.decode(raw, type=GapRecord).reason:  # the write that was to end it was cut short
                known.seen, known.is_in_gap = min(known.seen, moment), True
        known.partitions = [key for key, part in file.partitions.items() if part.heads and key[1] not in RESERVED]
        file.make_room()
        return known

    def _close_file(self) -> None:
        if self._scribe is not None:
            self._scribe.file.close()
            self._scribe = None

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(_BEAT)
            self._wake.clear()
            is_last = self._beat()
        self._release()

    def _beat(self) -> bool:
        """Write what is waiting, and tell whether nothing more will come."""
        with self._state.lock:
            flushes, self._flushes, is_last = self._flushes, [], self._closing
        try:
            if self.problem and not (self._queue or is_last) and time.monotonic() >= self._retry_at:
                known = self._open()
                self._expire()  # which may make the room that was lacking
                with self._state.lock:
                    if not self._closing:
                        self._go_on(known)
            self._write()
            self._check_rules()
        except Exception as error:
            self._fail(error)
        for done in flushes:
            done.set()
        self.past.tidy()
        return is_last

    def _write(self) -> None:
        with self._state.lock:
            self._seal(None)
            count, seen = len(self._queue), self._time
            if self._scribe is None or (self.problem and not count):
                return
            if self.problem:
                seen = self._queue[-1][0] - 1
            self._is_writing, self._write_began = True, time.monotonic()
        file = self._scribe.file
        for _ in range(count):
            moment, entries, weight = self._queue.popleft()
            self._scribe.write(moment, entries)
            self._weight_out += weight
        file.commit(max(seen, file.seen))
        self._expire()
        with self._state.lock:
            self._seen, self._begins = file.seen, file.begins
            self._is_writing, self._stamped_at = False, time.time()
            if self._unmended is not None and self.problem is None:
                log.info("history is being recorded again")
                self._unmended, self._failures = None, 0

    def _expire(self) -> None:
        before = self.now() - self._rules.retention
        if self._scribe is not None and before > 0 and time.monotonic() >= self._trusted_from:
            self._scribe.file.expire(round(before * MICROSECONDS))

    def _fail(self, error: Exception) -> None:
        cause = (isinstance(error, OSError) and error.strerror) or describe_error(error)
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            cause = "the disk is full, or max_size is too small for what the cache holds now"
        with suppress(sqlite3.Error):
            self._close_file()
        delay = RETRY_DELAY * 2 ** min(self._failures, 3)  # each try compares the whole cache with the file
        self._failures += 1
        with self._state.lock:
            self._stop(f"cannot write {FILE_NAME}: {cause}")
            self._queue.clear()
            self._weight_out, self._is_writing, self._retry_at = self._weight_in, False, time.monotonic() + delay

    def _check_rules(self) -> None:
        if not self._has_checked_rules and self._engine.gate.opened.is_set():
            self._has_checked_rules = True
            with self._state.lock:
                kinds = [table.kind for table in self._state.tables(None, None)]
            if kinds and (unused := self._rules.unused(kinds)):
                log.warning("history: in kinds and ignore, %s fits no kind so far", some_of(unused))

    def _metrics(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        def gauge(name: str, meaning: str, value: float) -> Any:
            return GaugeMetricFamily(f"cachewatch_history_{name}", meaning, value)

        size = 0
        for ending in ("", "-wal"):
            with suppress(OSError):
                size += Path(f"{self.path}{ending}").stat().st_size
        lag = max(0.0, self.now() - self._seen / MICROSECONDS) if self._seen else 0.0
        begins = self._begins / MICROSECONDS
        yield gauge("recording", "1 while history is recorded, and 0 in a gap.", self._unmended is None)
        yield gauge("lag_seconds", "How far the file is behind the cache.", lag)
        yield gauge("size_bytes", "What history takes on disk.", size)
        yield gauge("begins_timestamp_seconds", "The first moment that can be asked about.", begins)
        yield CounterMetricFamily("cachewatch_history_gaps", "Times that the disk was slow or failed.", self._gaps)


def _gap(reason: str) -> Note:
    return Note(("", GAPS, ""), "", GapRecord(reason=reason))


def _is_disk_trouble(error: Exception) -> bool:
    """What may pass, and so need not keep the cache from starting."""
    if isinstance(error, sqlite3.Error):
        return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
