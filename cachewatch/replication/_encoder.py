"""Encodes what one reader is sent, in the form that it asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec

from cachewatch.cache import Added, Change, Forgotten, Removed, Row, Table, Updated
from cachewatch.pipeline import Engine, describe_error

from ._codec import to_json, to_msgpack
from ._describe import entity_frames, kind_frame
from ._frames import AddedFrame, ChangeFrame, ForgottenFrame, Frame, RemovedFrame, Unsendable, UpdatedFrame
from ._log import Entry
from ._secrets import Redactor

_FRAMES: dict[type, type[ChangeFrame]] = {
    Added: AddedFrame,
    Updated: UpdatedFrame,
    Removed: RemovedFrame,
    Forgotten: ForgottenFrame,
}


class Encoder:
    def __init__(self, engine: Engine, redactor: Redactor, *, binary: bool, packed: Collection[str]) -> None:
        self._engine = engine
        self._redactor = redactor
        self._packed = frozenset(packed if binary else ()) - {""}
        self.binary = binary
        self.frame = to_msgpack if binary else to_json

    def kind(self, table: Table) -> bytes:
        return self.frame(kind_frame(table, packed=table.kind.origin in self._packed))

    def rows(self, rows: Sequence[Row], revision: int) -> Iterable[bytes]:
        """Part of one partition in a snapshot."""
        table = rows[0].partition.table
        if self.binary:
            frames = entity_frames(rows, self._redactor.redact, packed=table.kind.origin in self._packed)
            return [self.frame(frame) if isinstance(frame, Frame) else frame for frame in frames]
        scope = rows[0].partition.scope
        scope_name = table.source.scope_name(scope) or scope
        return [self._change(Added(row.key, row.value, revision), table, scope_name) for row in rows]

    def entry(self, entry: Entry, change: Change[Any] | None = None) -> bytes:
        """A log entry; for a change, as this reader's filter has made it."""
        table = entry.table
        form = (self.binary, table is not None and table.kind.origin in self._packed, type(change))
        if entry.encoded is None:
            entry.encoded = {}
        if (data := entry.encoded.get(form)) is None:
            if change is not None and table is not None:
                data = self._change(change, table, entry.scope_name)
            else:
                assert entry.frame is not None
                data = self.frame(entry.frame)
            entry.encoded[form] = data
        return data

    def _change(self, change: Change[Any], table: Table, scope_name: str) -> bytes:
        kind, key = table.kind, change.key._asdict()
        cls, revision = _FRAMES[type(change)], self._engine.revision_text(change.revision)
        try:
            value, fingerprints = self._redactor.redact(table, change.value)
            if self.binary:
                data = kind.pack(value) if kind.origin in self._packed else kind.encode(value)
            else:
                data = msgspec.Raw(_on_one_line(kind.to_json(value)))
            return self.frame(
                cls(**key, scope_name=scope_name, revision=revision, value=data, fingerprints=fingerprints)
            )
        except Exception as error:
            if isinstance(change, Added | Updated):
                return self.frame(Unsendable(**key, reason=describe_error(error)))
            return self.frame(cls(**key, scope_name=scope_name, revision=revision, value=None))


def _on_one_line(json: bytes) -> bytes:
    """A kind may keep JSON as its upstream indented it."""
    return msgspec.json.format(json, indent=-1) if b"\n" in json else json
