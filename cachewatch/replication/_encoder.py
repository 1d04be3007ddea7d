"""Turns kinds, rows and log entries into the bytes of one reader's stream."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import msgspec

from cachewatch.base import describe_error
from cachewatch.cache import (
    Added,
    Change,
    Forgotten,
    Removed,
    Row,
    Table,
    Updated,
)
from cachewatch.pipeline import Engine
from cachewatch.reading import Entry

from . import _frames as frames
from ._describe import PIECE_SIZE, Redactor, entity_frame, feed_frame, fingerprint_fields, kind_frame
from ._frames import Frame, to_json, to_msgpack
from ._sharing import Encodings

_FRAMES: dict[type, type[frames.ChangeFrame]] = {
    Added: frames.AddedFrame,
    Updated: frames.UpdatedFrame,
    Removed: frames.RemovedFrame,
    Forgotten: frames.ForgottenFrame,
}


class Encoder:
    def __init__(
        self,
        engine: Engine,
        redactor: Redactor,
        shared: Encodings,
        *,
        binary: bool,
        packed: Collection[str],
    ) -> None:
        self._engine = engine
        self._redactor = redactor
        self._shared = shared
        self._packed = frozenset(packed if binary else ()) - {""}
        self.binary = binary
        self.frame = to_msgpack if binary else to_json

    def kind(self, table: Table) -> bytes:
        return self.frame(kind_frame(table, packed=table.kind.origin in self._packed))

    def rows(self, rows: Sequence[Row], revision: int) -> tuple[int, bytes]:
        """As many of one partition's rows as make a piece of a snapshot, and the piece."""
        table = rows[0].partition.table
        if self.binary:
            count, frame = entity_frame(rows, self._redactor.redact, packed=table.kind.origin in self._packed)
            return count, self.frame(frame) if isinstance(frame, Frame) else frame
        scope = rows[0].partition.scope
        scope_name = table.source.name_or_id(scope)
        lines, size = [], 0
        for row in rows:
            lines.append(self.change(Added(row.key, row.value, revision), table, scope_name))
            if (size := size + len(lines[-1])) >= PIECE_SIZE:
                break
        return len(lines), b"".join(lines)

    def form(self, table: Table | None) -> Hashable:
        """Encoders that agree on this give the same bytes for the table."""
        return self.binary, table is not None and table.kind.origin in self._packed

    def entry(self, position: int, entry: Entry, change: Change[Any] | None = None) -> bytes:
        """A log entry; for a change, as this reader's filter has made it."""
        key = position, self.form(entry.table), type(change).__name__
        if (known := self._shared.get(key)) is not None:
            return known[1]
        if change is not None and entry.table is not None:
            data = self.change(change, entry.table, entry.scope_name)
        else:
            data = self.frame(self._news(entry))
        self._shared.keep(key, 1, data)
        return data

    def _news(self, entry: Entry) -> Frame:
        if (reading := entry.reading) is not None:
            ago = entry.at - reading.at
            return frames.ReadingFrame(
                source=reading.source.name, scope=reading.scope, ago=ago, problem=reading.problem
            )
        if entry.health is not None:
            return feed_frame(entry.health, entry.at)
        if entry.feed is not None:
            return frames.FeedRemoved(source=entry.feed.source.name, feed=entry.feed.name)
        return frames.Commit(revision=self._engine.revision_text(entry.revision))

    def change(self, change: Change[Any], table: Table, scope_name: str) -> bytes:
        kind, key = table.kind, change.key._asdict()
        cls, revision = _FRAMES[type(change)], self._engine.revision_text(change.revision)
        try:
            value, prints = self._redactor.redact(table, change.value)
            if self.binary:
                data = kind.pack(value) if kind.origin in self._packed else kind.encode(value)
            else:
                data = msgspec.Raw(_on_one_line(kind.to_json(value)))
            marks = fingerprint_fields(kind, prints)
            frame = cls(**key, scope_name=scope_name, revision=revision, time=change.time, value=data, **marks)
            if isinstance(frame, frames.RemovedFrame) and isinstance(change, Removed):
                frame.version = change.version
            return self.frame(frame)
        except Exception as error:
            if isinstance(change, Added | Updated):
                return self.frame(frames.Unsendable(**key, reason=describe_error(error)))
            return self.frame(cls(**key, scope_name=scope_name, revision=revision, time=change.time, value=None))


def _on_one_line(json: bytes) -> bytes:
    """A kind may keep JSON as its upstream indented it."""
    return msgspec.json.format(json, indent=-1) if b"\n" in json else json
