"""A store in one SQLite file."""

from __future__ import annotations

import builtins
import os
import sqlite3
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
import trio

from cachewatch.cache import ConfigError, Duration, Op, Requirement, parse_duration
from cachewatch.pipeline import Feed

from .._record import Record
from .._store import Store
from ._batch import Batch
from ._committer import Committer
from ._database import connect, prepare, read_record, read_records, store_error
from ._feed import SQLiteFeed

T = TypeVar("T")

_READERS = 4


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
        self._idle_readers: builtins.list[sqlite3.Connection] = []
        self._reader_slots = trio.CapacityLimiter(_READERS)
        self._feeds: set[SQLiteFeed] = set()

    def __repr__(self) -> str:
        return f"<SQLiteStore {self._path}>"

    async def _open(self) -> None:
        try:
            db = await trio.to_thread.run_sync(prepare, self._path, self._timeout)
        except (sqlite3.Error, OSError) as error:
            raise store_error(error, self._path) from error
        self._committer = Committer(db, self._path, self._timeout, self._committed)

    async def _close(self) -> None:
        committer, self._committer = self._committer, None
        while self._idle_readers:
            self._idle_readers.pop().close()
        if committer is not None:
            await committer.close()

    async def _get(self, kind: str, name: str) -> Record | None:
        return await self._read(read_record, kind, name)

    async def _list(self, kind: str, labels: tuple[Requirement, ...]) -> builtins.list[Record]:
        # Labels need no escaping, so a search of the JSON spares decoding most records that don't match.
        exact = (each for each in labels if each.operator == "in" and len(each.values) == 1)
        return await self._read(read_records, kind, next((f'"{e.key}":"{min(e.values)}"' for e in exact), ""))

    async def _create(self, record: Record, body: bytes) -> Record:
        return await self._writer().write(Batch.create, msgspec.structs.replace(record, uid=str(uuid.uuid4())), body)

    async def _replace(self, record: Record, body: bytes) -> Record:
        return await self._writer().write(Batch.replace, record, body)

    async def _delete(self, record: Record, any_version: bool) -> Record:
        return await self._writer().write(Batch.delete, record, any_version)

    def _feed(self, kinds: frozenset[str]) -> Feed:
        return SQLiteFeed(self, kinds)

    def _identity(self) -> str:
        return f"sqlite {self._path}"

    def _writer(self) -> Committer:
        self._check_open()
        assert self._committer is not None
        return self._committer

    def _committed(self, after: int, head: int, ops: builtins.list[Op]) -> None:
        for feed in self._feeds:
            feed.committed(after, head, ops)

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
