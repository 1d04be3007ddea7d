"""The SQLite file: its format, blocking reads of it, and one transaction's worth of writes.

A record's row id is its version, so `records` is its own change log; `deletions` holds the rest, for a while.

Writes are decided in memory and stored by a fixed few statements: each call into SQLite gives up the GIL, and getting
it back from a busy event loop takes milliseconds.
"""

import os
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from cachewatch.base import StoreError, Unavailable
from cachewatch.cache import Bad, Op, Put, Remove

from ._packed import UNPACKED_SIZE
from ._record import Record, already_exists, conflict, frozen, not_found

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"cwst")
#: A reader that is more versions behind than this starts again from a snapshot.
LOG_LENGTH = 20_000

SCHEMA = (
    # `body` is the record as JSON. Its uid and version are those of the columns.
    "CREATE TABLE records (version INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL, uid TEXT NOT NULL,"
    " body TEXT NOT NULL, UNIQUE (kind, name))",
    "CREATE TABLE deletions (version INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL)",
    "CREATE TABLE owners (owner_uid TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,"
    " PRIMARY KEY (owner_uid, kind, name)) WITHOUT ROWID",
    # The last version given out, and the one up to which deletions have been forgotten.
    "CREATE TABLE log (head INTEGER NOT NULL, tail INTEGER NOT NULL)",
    "INSERT INTO log VALUES (0, 0)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)

#: Version, kind, name, uid and body. A deletion has neither of the last two.
Row: TypeAlias = tuple[int, str, str, str | None, bytes | None]
COLUMNS = "version, kind, name, uid, CAST(body AS BLOB)"

_decode = msgspec.json.Decoder(Record).decode

_Key: TypeAlias = tuple[str, str]

_ROWS_PER_STATEMENT = 128
_encode = msgspec.json.Encoder().encode
_decode_found = msgspec.json.Decoder(list[tuple[str, str, str, int]]).decode


def connect(path: Path, timeout: float) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)
    try:
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
        db.execute("PRAGMA journal_size_limit = 16777216")
    except BaseException:
        db.close()
        raise
    return db


def prepare(path: Path, timeout: float) -> sqlite3.Connection:
    """Connect, having made the file if it is new. One that is not ours to write is left untouched."""
    if not path.exists():  # closing any descriptor of the file would drop this process's locks on it
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    db, deadline = connect(path, timeout), time.monotonic() + timeout
    try:
        while True:
            try:
                _set_up(db, path)
                return db
            except sqlite3.OperationalError as error:  # the switch to WAL doesn't wait for its lock
                if not is_busy(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
    except BaseException:
        db.close()
        raise


def _set_up(db: sqlite3.Connection, path: Path) -> None:
    is_new = _is_new(db, path)
    if db.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
        raise StoreError(f"{path} is on a file system where SQLite has no write-ahead log")
    if is_new:
        with transaction(db, "BEGIN IMMEDIATE"):
            for statement in SCHEMA if _is_new(db, path) else ():
                db.execute(statement)


def _is_new(db: sqlite3.Connection, path: Path) -> bool:
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, tables = db.execute(query).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return True
    if application != _APPLICATION_ID:
        raise StoreError(f"{path} is another program's database, not a cachewatch store")
    check_schema(version, path)
    return False


def check_schema(version: int, path: Path) -> None:
    if version != SCHEMA_VERSION:
        raise StoreError(f"{path} has schema version {version}, not {SCHEMA_VERSION}: it needs a newer cachewatch")


@contextmanager
def transaction(db: sqlite3.Connection, begin: str = "BEGIN") -> Iterator[None]:
    db.execute(begin)
    try:
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


def is_busy(error: BaseException) -> bool:
    codes = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def store_error(error: Exception, path: Path) -> StoreError:
    if isinstance(error, StoreError):
        return type(error)(*error.args)
    if is_busy(error):
        return Unavailable(f"{path} is locked by another process, which may be paused")
    if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        return Unavailable(f"cannot use {path}: {error}")
    return StoreError(f"cannot use {path}: {getattr(error, 'strerror', None) or error}")


def record_of(row: Row) -> Record:
    version, kind, name, uid, body = row
    try:
        return frozen(replace(_decode(body or b""), uid=uid, version=version))
    except (ValueError, RecursionError) as error:
        raise StoreError(f'{kind} "{name}" is damaged: {error}') from None


def op_of(row: Row) -> Op:
    _, kind, name, uid, _ = row
    try:
        return Remove(kind, name) if uid is None else Put(kind, name, record_of(row))
    except StoreError as error:
        return Bad(str(error), kind, name, "")


def read_record(db: sqlite3.Connection, kind: str, name: str) -> Record | None:
    rows = db.execute(f"SELECT {COLUMNS} FROM records WHERE kind = ? AND name = ?", (kind, name)).fetchall()
    return record_of(rows[0]) if rows else None


def read_records(db: sqlite3.Connection, kind: str, containing: str) -> list[Record]:
    rows = db.execute(f"SELECT {COLUMNS} FROM records WHERE kind = ? AND instr(body, ?)", (kind, containing))
    return [record_of(row) for row in rows]


def read_head(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT head FROM log").fetchall()[0][0])


def read_snapshot(db: sqlite3.Connection, kinds: Collection[str]) -> tuple[int, list[Op]]:
    """Rows are decoded one by one, so a read holds only what the cache is about to."""
    with transaction(db):
        head = read_head(db)
        query = f"SELECT {COLUMNS} FROM records WHERE kind IN ({marks(len(kinds))}) ORDER BY +version"
        return head, list(map(op_of, db.execute(query, tuple(kinds))))


def read_changes(db: sqlite3.Connection, kinds: Collection[str], after: int) -> tuple[int, list[Op] | None]:
    """The newest version, and the changes that lead to it; None if they are no longer all known."""
    if read_head(db) == after:
        return after, []
    with transaction(db):
        head, tail = db.execute("SELECT head, tail FROM log").fetchone()
        if not tail <= after <= head:
            return head, None
        wanted = f"version > ? AND +kind IN ({marks(len(kinds))})"  # the plus keeps SQLite off the index of kinds
        query = (
            f"SELECT {COLUMNS} FROM records WHERE {wanted}"
            f" UNION ALL SELECT version, kind, name, NULL, NULL FROM deletions WHERE {wanted} ORDER BY 1"
        )
        return head, list(map(op_of, db.execute(query, (after, *kinds) * 2)))


def marks(count: int, each: str = "?") -> str:
    return ",".join([each] * count)


class Commit(NamedTuple):
    #: The versions before and after it.
    after: int
    head: int
    #: What a cache that is at `after` needs to reach `head`, and their bytes as JSON.
    ops: list[Op]
    size: int


class Batch:
    """Use it inside a write transaction: any number of writes, then `store`."""

    def __init__(self, db: sqlite3.Connection, path: Path, records: Iterable[Record], now: float) -> None:
        self._db = db
        self._now = now
        keys = list({(record.kind, record.name) for record in records})
        self._after, self._tail, schema, found = db.execute(
            "SELECT head, tail, user_version, (SELECT json_group_array(json_array(r.kind, r.name, r.uid, r.version))"
            f" FROM (VALUES {marks(len(keys), '(?,?)')}) AS k CROSS JOIN records AS r"
            " ON r.kind = k.column1 AND r.name = k.column2) FROM log, pragma_user_version",
            list(chain.from_iterable(keys)),
        ).fetchone()
        check_schema(schema, path)  # a newer release may have migrated the file since we opened it
        self._head: int = self._after
        self._ops: list[Op] = []
        self._size = 0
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

    def store(self) -> Commit:
        while self._written:
            self._flush()
            self._delete_orphans()
        if self._head - self._tail > LOG_LENGTH * 1.1:
            self._tail = self._head - LOG_LENGTH
            self._db.execute("DELETE FROM deletions WHERE version <= ?", (self._tail,))
        if self._head != self._after:
            self._db.execute("UPDATE log SET head = ?, tail = ?", (self._head, self._tail))
        return Commit(self._after, self._head, self._ops, self._size)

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
        record = replace(record, deleted_at=self._now)
        return self._remove(record) if record.gone else self._put(record, _encode(record))

    def _put(self, record: Record, body: bytes) -> Record:
        self._head += 1
        record, key = replace(record, version=self._head), (record.kind, record.name)
        self._current[key], self._written[key] = (record.uid, self._head), (record, body)
        self._ops.append(Put(record.kind, record.name, frozen(record) if len(body) > UNPACKED_SIZE else record))
        self._size += len(body)
        if record.owners:
            self._maybe_orphans.append(key)
        return record

    def _remove(self, record: Record) -> Record:
        self._head += 1
        key = (record.kind, record.name)
        self._current.pop(key, None)
        self._written[key] = None
        self._deletions.append((self._head, *key))
        self._removed_uids.append(record.uid)
        self._ops.append(Remove(*key))
        if record.owners:
            links = [(owner.uid, *key) for owner in record.owners]
            self._db.executemany("DELETE FROM owners WHERE owner_uid = ? AND kind = ? AND name = ?", links)
        return replace(record, version=self._head)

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

    def _insert(self, into: str, row_marks: str, rows: Sequence[tuple[object, ...]]) -> None:
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            part = rows[start : start + _ROWS_PER_STATEMENT]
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
