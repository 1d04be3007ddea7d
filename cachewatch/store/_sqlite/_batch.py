"""One transaction's worth of writes.

They are decided in memory and stored by a fixed few statements: each call into SQLite gives up the GIL, and getting
it back from a busy event loop takes milliseconds.
"""

import sqlite3
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from cachewatch.cache import Op, Put, Remove

from .._errors import StoreError, already_exists, conflict, not_found
from .._record import Record
from . import _database
from ._database import check_schema, marks, read_record

_Key: TypeAlias = tuple[str, str]

_ROWS_PER_STATEMENT = 128
_encode = msgspec.json.Encoder().encode
_decode_found = msgspec.json.Decoder(list[tuple[str, str, str, int]]).decode


class Batch:
    """Use it inside a write transaction: any number of writes, then `store`."""

    def __init__(self, db: sqlite3.Connection, path: Path, records: Iterable[Record]) -> None:
        self._db = db
        keys = list({(record.kind, record.name) for record in records})
        self.after, self._tail, schema, found = db.execute(
            "SELECT head, tail, user_version, (SELECT json_group_array(json_array(r.kind, r.name, r.uid, r.version))"
            f" FROM (VALUES {marks(len(keys), '(?,?)')}) AS k CROSS JOIN records AS r"
            " ON r.kind = k.column1 AND r.name = k.column2) FROM log, pragma_user_version",
            list(chain.from_iterable(keys)),
        ).fetchone()
        check_schema(schema, path)  # a newer release may have migrated the file since we opened it
        self.head: int = self.after
        #: What a cache that is at `after` needs to reach `head`.
        self.ops: list[Op] = []
        self._current = {(kind, name): (uid, version) for kind, name, uid, version in _decode_found(found)}
        self._written: dict[_Key, tuple[Record, bytes] | None] = {}
        self._deletions: list[tuple[int, str, str]] = []
        self._removed_uids: list[str] = []
        self._maybe_orphans: list[_Key] = []

    def create(self, record: Record, body: bytes) -> Record:
        if (record.kind, record.name) in self._current:
            raise already_exists(record.kind, record.name)
        return self._put(record, body)

    def replace(self, record: Record, body: bytes) -> Record:
        self._check(record, any_version=False)
        return self._remove(record) if record.gone else self._put(record, body)

    def delete(self, record: Record, any_version: bool) -> Record:
        if self._check(record, any_version) != record.version:
            record = self._read((record.kind, record.name)) or record
        return self._delete(record)

    def store(self) -> None:
        while self._written:
            self._flush()
            self._delete_orphans()
        if self.head - self._tail > _database.LOG_LENGTH * 1.1:
            self._tail = self.head - _database.LOG_LENGTH
            self._db.execute("DELETE FROM deletions WHERE version <= ?", (self._tail,))
        if self.head != self.after:
            self._db.execute("UPDATE log SET head = ?, tail = ?", (self.head, self._tail))

    def _check(self, record: Record, any_version: bool) -> int:
        current = self._current.get((record.kind, record.name))
        if current is None:
            raise not_found(record.kind, record.name)
        uid, version = current
        if uid != record.uid or not (any_version or version == record.version):
            raise conflict(record.kind, record.name)
        return version

    def _read(self, key: _Key) -> Record | None:
        if key not in self._written:
            return read_record(self._db, *key)
        written = self._written[key]
        return None if written is None else written[0]

    def _delete(self, record: Record) -> Record:
        if record.deleted_at is not None:
            return record
        record = replace(record, deleted_at=time.time())
        return self._remove(record) if record.gone else self._put(record, _encode(record))

    def _put(self, record: Record, body: bytes) -> Record:
        self.head += 1
        record, key = replace(record, version=self.head), (record.kind, record.name)
        self._current[key], self._written[key] = (record.uid, self.head), (record, body)
        self.ops.append(Put(record.kind, record.name, record))
        if record.owners:
            self._maybe_orphans.append(key)
        return record

    def _remove(self, record: Record) -> Record:
        self.head += 1
        key = (record.kind, record.name)
        self._current.pop(key, None)
        self._written[key] = None
        self._deletions.append((self.head, *key))
        self._removed_uids.append(record.uid)
        self.ops.append(Remove(*key))
        if record.owners:
            links = [(owner.uid, *key) for owner in record.owners]
            self._db.executemany("DELETE FROM owners WHERE owner_uid = ? AND kind = ? AND name = ?", links)
        return replace(record, version=self.head)

    def _flush(self) -> None:
        puts = [written for written in self._written.values() if written is not None]
        if self._deletions:
            self._insert("INSERT INTO deletions", "(?,?,?)", self._deletions)
            self._db.execute(
                "DELETE FROM records WHERE (kind, name) IN (SELECT kind, name FROM deletions WHERE version >= ?)",
                (self._deletions[0][0],),
            )
        rows = [(record.version, record.kind, record.name, record.uid, body) for record, body in puts]
        self._insert("REPLACE INTO records", "(?,?,?,?,CAST(? AS TEXT))", rows)
        links = [(owner.uid, record.kind, record.name) for record, _ in puts for owner in record.owners]
        self._insert("INSERT OR IGNORE INTO owners", "(?,?,?)", links)
        self._written, self._deletions = {}, []

    def _insert(self, into: str, row_marks: str, rows: Iterable[tuple[object, ...]]) -> None:
        listed = list(rows)
        for start in range(0, len(listed), _ROWS_PER_STATEMENT):
            part = listed[start : start + _ROWS_PER_STATEMENT]
            self._db.execute(f"{into} VALUES {marks(len(part), row_marks)}", list(chain.from_iterable(part)))

    def _delete_orphans(self) -> None:
        """Delete what has lost its last owner. A link is only a hint: the record itself says who owns it."""
        candidates, self._maybe_orphans = self._maybe_orphans, []
        if self._removed_uids:
            linked = "FROM owners WHERE owner_uid IN (SELECT value FROM json_each(?))"
            uids, self._removed_uids = (_encode(self._removed_uids).decode(),), []
            if dependents := self._db.execute(f"SELECT kind, name {linked}", uids).fetchall():
                self._db.execute(f"DELETE {linked}", uids)
                candidates += dependents
        for key in dict.fromkeys(candidates):
            try:
                record = self._read(key)
            except StoreError:
                continue  # a damaged record must not make its owner undeletable
            if record is not None and record.owners and not self._has_owner(record):
                self._delete(record)

    def _has_owner(self, record: Record) -> bool:
        query = "SELECT 1 FROM records WHERE kind = ? AND name = ? AND uid = ?"
        return any(self._db.execute(query, (each.kind, each.name, each.uid)).fetchall() for each in record.owners)
