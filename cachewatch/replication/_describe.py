"""From the cache's own objects to frames, and back. Readers never see a secret, and still learn that it changed."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from cachewatch.base import describe_error
from cachewatch.cache import REDACTED, Bad, FeedState, Kind, Put, Row, Table

from ._frames import (
    Entities,
    FeedFrame,
    Fingerprints,
    FormatError,
    KindFrame,
    Unsendable,
    entities_to_msgpack,
    new_packer,
)

Redact: TypeAlias = Callable[[Table, Any], tuple[Any, Fingerprints]]

ROWS_PER_FRAME = 250
#: A piece of a snapshot ends with the entity that takes it past this many bytes.
PIECE_SIZE = 256 * 1024


class Withheld(str):
    """A secret that another cache kept to itself. It reads `<redacted>`, yet differs from one that has changed."""

    __slots__ = ("fingerprint",)
    fingerprint: str

    def __new__(cls, fingerprint: str) -> Withheld:
        self = super().__new__(cls, REDACTED)
        self.fingerprint = fingerprint
        return self

    def __getnewargs__(self) -> tuple[str]:
        return (self.fingerprint,)

    def __eq__(self, other: object) -> bool:
        return self.fingerprint == other.fingerprint if isinstance(other, Withheld) else other == REDACTED

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Redactor:
    """Fingerprints are keyed, and the key never leaves this object, so they can't be used to test a guess."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)

    def redact(self, table: Table, value: Any) -> tuple[Any, Fingerprints]:
        if table.kind.versioned:
            return table.redacted(value), {}
        fingerprints: Fingerprints = {}

        def hide(name: str, secret: Any) -> Any:
            shown = table.source.hide(name, secret)
            if isinstance(secret, Withheld):
                fingerprints[name] = secret.fingerprint
            elif shown is not secret:
                text = repr((name, secret, fingerprints.get(name))).encode()  # a name may stand several times
                fingerprints[name] = hashlib.blake2b(text, key=self._key, digest_size=8).hexdigest()
            return shown

        return table.kind.redact(value, hide), fingerprints


def keep_secrets(table: Table, value: Any) -> tuple[Any, Fingerprints]:
    """For a snapshot file: the real value, and the fingerprints of what another cache withheld from us."""
    fingerprints: Fingerprints = {}
    if table.source.carrier is None or table.kind.versioned:
        return value, fingerprints

    def plain(name: str, secret: Any) -> Any:
        if not isinstance(secret, Withheld):
            return secret
        fingerprints[name] = secret.fingerprint
        return REDACTED

    return table.kind.redact(value, plain), fingerprints


def with_fingerprints(kind: Kind[Any], value: Any, fingerprints: Fingerprints) -> Any:
    """Put the fingerprints into a value that arrived redacted."""
    every = "".join(sorted(set(fingerprints.values())))  # for plain data, where we can't tell a secret's name

    def mark(name: str, secret: Any) -> Any:
        return Withheld(fingerprints.get(name, every)) if secret == REDACTED else secret

    return kind.redact(value, mark)


def kind_frame(table: Table, *, packed: bool, rows: bool = False) -> KindFrame:
    kind = table.kind
    fields = [list(each) for each in kind.columns.fields]  # for a replica that lacks the kind's class
    return KindFrame(
        source=table.source.name,
        kind=kind.name,
        aliases=tuple(sorted(kind.names - {kind.name})),
        parent=kind.parent,
        origin=kind.origin,
        details=kind.details() | ({"field_columns": fields} if fields else {}),
        packed=packed,
        table=kind.columns.describe() if rows else None,
    )


def feed_frame(feed: FeedState, now: float) -> FeedFrame:
    return FeedFrame(
        source=feed.source.name,
        feed=feed.name,
        state=feed.status,
        readable=feed.readable,
        confirmed=feed.confirmed,
        required=feed.required,
        error=feed.error,
        warning=feed.warning,
        undecodable=feed.bad_keys(),
        last_contact=feed.last_contact,
        restarts=feed.restarts,
        stale_for=0.0 if feed.status == "live" else now - feed.not_live_since,
        kinds=None if feed.kinds is None else tuple(sorted(feed.kinds)),
        scope=feed.scope,
        scope_name=feed.scope_name,
        parent=feed.parent,
        discovers=feed.discovers,
        polled=feed.polled,
        coverage=feed.coverage,
        leftovers=feed.has_leftovers,
        version=feed.version if _has_exact_version(feed) else None,
        polled_ago=now - feed.observed_at if feed.polled and feed.confirmed else None,
    )


def _has_exact_version(feed: FeedState) -> bool:
    """Only where values have versions too, from which a replica can keep it current."""
    is_versioned = any(table.kind.versioned for table in feed.source.tables.values())
    return is_versioned and (feed.status == "live" or not feed.in_batch)


def set_coverage(feed: FeedState, frame: FeedFrame) -> bool:
    """Make the feed cover what the frame says, and tell whether that is a change."""
    kinds = None if frame.kinds is None else frozenset(frame.kinds)
    new = (kinds, frame.scope, frame.scope_name, frame.parent, frame.discovers, frame.polled, frame.coverage)
    changed = new != (feed.kinds, feed.scope, feed.scope_name, feed.parent, feed.discovers, feed.polled, feed.coverage)
    feed.kinds, feed.scope, feed.scope_name, feed.parent, feed.discovers, feed.polled, feed.coverage = new
    return changed


def entity_frame(
    rows: Sequence[Row], redact: Redact, *, packed: bool, owner: int = -1
) -> tuple[int, bytes | Unsendable]:
    """As many rows of one partition as make a piece, and their msgpack. A value that can't be encoded comes alone."""
    table, scope = rows[0].partition.table, rows[0].partition.scope
    where = {"source": table.source.name, "kind": table.kind.name, "scope": scope}
    plain, pack = table.kind.pack if packed else table.kind.encode, new_packer().pack
    may_have_secrets = type(table.kind).redact is not Kind.redact
    values: list[bytes] = []
    fingerprints, size = {}, 0
    for row in rows:
        try:
            value, prints = redact(table, row.value) if may_have_secrets else (row.value, None)
            data = pack(plain(value))
        except Exception as error:
            if values:
                break
            return 1, Unsendable(**where, name=row.name, reason=describe_error(error))
        values.append(data)
        if prints:
            fingerprints[row.name] = prints
        if (size := size + len(data)) >= PIECE_SIZE:
            break
    names = tuple([row.name for row in rows[: len(values)]])
    frame = Entities(**where, names=names, values=tuple(values), fingerprints=fingerprints, owner=owner)
    return len(values), entities_to_msgpack(frame)


class Decoder:
    """Turns the values of one kind back into entities."""

    def __init__(self, kind: Kind[Any], *, packed: bool) -> None:
        self.kind = kind
        self._decode = kind.unpack if packed else lambda data: Kind.unpack(kind, data)

    def put(self, scope: str, name: str, data: Any, fingerprints: Fingerprints | None) -> Put | Bad:
        try:
            value = self._decode(data)
            if fingerprints:
                value = with_fingerprints(self.kind, value, fingerprints)
        except Exception as error:
            return Bad(describe_error(error), self.kind.name, name, scope)
        return Put(self.kind.name, name, value, scope)

    def puts(self, frame: Entities) -> list[Put | Bad]:
        if len(frame.names) != len(frame.values):
            raise FormatError("a frame of type entities has not as many values as names")
        kind, scope, names, values, decode = self.kind.name, frame.scope, frame.names, frame.values, self._decode
        if not frame.fingerprints:
            with suppress(Exception):  # then find out which
                return [Put(kind, name, decode(data), scope) for name, data in zip(names, values, strict=True)]
        return [
            self.put(scope, name, data, frame.fingerprints.get(name)) for name, data in zip(names, values, strict=True)
        ]
