"""The history file, format 1: its tables, its values, and the look-ups that rest on how they are laid out.

Times are whole microseconds of Unix time. Changes are numbered in order, and their times never go back. What the cache
knows besides its entities is kept as entities of three reserved kinds, so it is found and trimmed in the same way.
"""

from __future__ import annotations

import sqlite3
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgpack
import msgspec
import zstandard

from cachewatch.base import CachewatchError
from cachewatch.replication import FeedFrame, Fingerprints, KindFrame, unpack_extension

FILE_NAME = "history.db"
FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"cwhi")

ADDED, UPDATED, REMOVED, FORGOTTEN = range(4)
#: As `after`: it was there when we first looked, and may be of any age.
EVER = 0

#: A `KindRecord` under each kind's name, in the empty scope of its source.
KINDS = "(kinds)"
#: A `FeedRecord` under each feed's name, in its scope; in the empty one if it has none, or finds other feeds.
FEEDS = "(feeds)"
#: One `GapRecord`, whose source, scope and name are empty.
GAPS = "(gaps)"
RESERVED = (KINDS, FEEDS, GAPS)

#: The `span` of a life that has not ended.
ALIVE = 0

SCHEMA = """
-- One row. Moments from `begins` to `seen` can be rebuilt. The changes up to `trimmed` are no longer news: those that
-- are left give the state at `begins`.
CREATE TABLE extent (begins INTEGER NOT NULL, seen INTEGER NOT NULL, trimmed INTEGER NOT NULL);
-- `record` is the latest KindRecord, as JSON; null for a reserved kind.
CREATE TABLE kinds (
    id INTEGER PRIMARY KEY, source TEXT NOT NULL, name TEXT NOT NULL, record BLOB, UNIQUE (source, name)
);
-- `view` stands for the settings that it was last seen under.
CREATE TABLE partitions (
    id INTEGER PRIMARY KEY, kind INTEGER NOT NULL, scope TEXT NOT NULL, scope_name TEXT NOT NULL, view TEXT NOT NULL,
    UNIQUE (scope, kind)
);
-- What the scope of a partition was called before its `scope_name`.
CREATE TABLE former_names (part INTEGER, scope_name TEXT, PRIMARY KEY (part, scope_name)) WITHOUT ROWID;
-- An entity, from the change that added it to the one that took it away. It lasted under 8 ** `span` changes. `tag` is
-- a short hash of its name, which an index would otherwise hold a second time.
CREATE TABLE lives (
    born INTEGER PRIMARY KEY, part INTEGER NOT NULL, name TEXT NOT NULL, tag INTEGER NOT NULL, died INTEGER,
    span INTEGER NOT NULL
);
CREATE INDEX lives_by_name ON lives (part, tag);
CREATE INDEX lives_by_span ON lives (part, span);
-- `life` is its `born`. `value` is the new one, or null; the old one is that of the life's previous change. With
-- `after`, it happened at some time between that and `time`.
CREATE TABLE changes (
    id INTEGER PRIMARY KEY, time INTEGER NOT NULL, after INTEGER, type INTEGER NOT NULL, part INTEGER NOT NULL,
    life INTEGER NOT NULL, dictionary INTEGER, value BLOB
);
-- A life's first change is found by its number.
CREATE INDEX changes_by_life ON changes (life) WHERE id != life;
CREATE INDEX changes_by_part ON changes (part);
-- `content` is a zstd dictionary, itself compressed, and `uses` counts the values that need it.
CREATE TABLE dictionaries (id INTEGER PRIMARY KEY AUTOINCREMENT, uses INTEGER NOT NULL, content BLOB NOT NULL);
"""


def last_of(life: str, among: str = "1") -> str:
    """SQL for the number of a life's last change among some, which must include its first."""
    return f"coalesce((SELECT max(id) FROM changes WHERE life = {life} AND id != life AND {among}), {life})"


VALUE_THEN = f"changes.id = {last_of('born', 'id <= :change')}"

_SPANS = ", ".join(f"({span}, {8**span})" for span in range(1, 16))
# Within a span, few of the lives that were born late enough have ended, so churn at other times costs nothing.
_LIVING = f"""
WITH spans (span, longest) AS (VALUES ({ALIVE}, :change), {_SPANS})
SELECT name, born FROM spans
CROSS JOIN lives INDEXED BY lives_by_span
    ON lives.part = :part AND lives.span = spans.span AND born BETWEEN :change - longest AND :change
WHERE died IS NULL OR died > :change
"""
_STATE = f"""
SELECT name, dictionary, value FROM ({_LIVING})
CROSS JOIN changes ON {VALUE_THEN}
"""
_BISECT = """
WITH RECURSIVE bounds (low, high) AS (
    SELECT 0, coalesce(max(id), 0) FROM changes
    UNION ALL
    SELECT iif(early, (low + high + 1) / 2, low), iif(early, high, (low + high + 1) / 2 - 1) FROM bounds
    JOIN (SELECT 0 AS early UNION ALL SELECT 1) ON early =
        coalesce((SELECT time FROM changes WHERE id <= (low + high + 1) / 2 ORDER BY id DESC LIMIT 1) <= :time, 1)
    WHERE low < high
)
SELECT max(low) FROM bounds
"""


class UnusableFile(CachewatchError):
    """The file is no history that this release can read."""


class KindRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    frame: KindFrame
    #: False if `kinds` leaves it out.
    kept: bool = True
    #: Changes to these paths alone were not recorded, so what a value has there may be out of date.
    ignored: tuple[str, ...] = ()


class FeedRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    #: Without what changes all the time: contact, restarts, ages and version. It is live only between its batches.
    frame: FeedFrame
    #: While it is not live: when it last was, or `EVER`.
    live_until: int | None = None
    #: It is live, but only part of its batch is in. That is stale, yet no gap: no change is missed.
    mid_batch: bool = False
    #: It runs in another cache; it brings these sources.
    mirror: bool = False
    carries: tuple[str, ...] = ()


class GapRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    #: Why nothing was recorded from this change to the next. Empty once recording goes on.
    reason: str = ""


def tag_of(name: bytes) -> int:
    return zlib.crc32(name) & 0x7FFF


def span_of(born: int, died: int) -> int:
    return ((died - born).bit_length() + 2) // 3


def check_format(db: sqlite3.Connection) -> bool:
    """Whether the file has its tables yet. Raises UnusableFile."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application or version or tables):
        return False
    if application != APPLICATION_ID:
        raise UnusableFile("it is not a cachewatch history")
    if version != FORMAT_VERSION:
        raise UnusableFile(f"it has format {version}, and this release reads format {FORMAT_VERSION}")
    return True


def open_to_read(path: Path) -> sqlite3.Connection:
    """A transaction sees one state of the file, whatever is trimmed. Keep it short: the log grows until it ends."""
    return sqlite3.connect(
        f"{path.absolute().as_uri()}?mode=ro", uri=True, isolation_level=None, check_same_thread=False
    )


def last_change(db: sqlite3.Connection, time: int) -> int:
    """The number that parts the changes up to and at this time from the later ones."""
    number: int = db.execute(_BISECT, {"time": time}).fetchone()[0]
    return number


def state_of(db: sqlite3.Connection, partition: int, change: int) -> list[tuple[str, int, bytes]]:
    """The name, dictionary and value of each entity that was in the partition after this change."""
    return db.execute(_STATE, {"part": partition, "change": change}).fetchall()


def count_of(db: sqlite3.Connection, partition: int, change: int, most: int) -> int:
    """How many `state_of` would give, counted up to `most`; with -1, to the end."""
    given = {"part": partition, "change": change, "most": most}
    count: int = db.execute(f"SELECT count(*) FROM ({_LIVING} LIMIT :most)", given).fetchone()[0]
    return count


class Values:
    """Reads the values of one connection, on one thread at a time."""

    def __init__(self, db: sqlite3.Connection) -> None:
        @lru_cache(maxsize=128)
        def decompressor(dictionary: int) -> zstandard.ZstdDecompressor:
            (content,) = db.execute("SELECT content FROM dictionaries WHERE id = ?", (dictionary,)).fetchone()
            content = zstandard.ZstdCompressionDict(zstandard.decompress(content))
            return zstandard.ZstdDecompressor(dict_data=content, format=zstandard.FORMAT_ZSTD1_MAGICLESS)

        self._decompressor = decompressor

    def raw(self, dictionary: int, value: bytes) -> bytes:
        """For a reserved kind, its record as JSON."""
        return self._decompressor(dictionary).decompressobj().decompress(value)


def unpack_entity(raw: bytes) -> tuple[Any, Fingerprints]:
    data, fingerprints = msgpack.unpackb(
        raw, use_list=False, strict_map_key=False, ext_hook=unpack_extension, unicode_errors="surrogatepass"
    )
    return data, fingerprints or {}
