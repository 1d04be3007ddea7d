"""From the cache's own objects to frames, and back. Readers never see a secret, and still learn that it changed."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from cachewatch.base import describe_error
from cachewatch.cache import REDACTED, Bad, FeedState, Kind, Put, Row, Table, Withheld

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


def kept_key(file: int) -> bytes:
    """The key for a `Redactor` that this open file holds, or is now given."""
    if len(key := os.pread(file, 32, 0)) < 32:
        os.pwrite(file, key := secrets.token_bytes(32), 0)
    return key


class Redactor:
    """Fingerprints are keyed, so without the key they can't be used to test a guess.

    Each starts with a tag of its key, as those of two keys can't be compared.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or secrets.token_bytes(32)
        self._tag = hashlib.blake2b(key=self._key, digest_size=3).hexdigest()

    def redact(self, table: Table, value: Any) -> tuple[Any, Fingerprints]:
        fingerprints: Fingerprints = {}

        def hide(name: str, secret: Any) -> Any:
            shown = table.source.hide(name, secret)
            if isinstance(secret, Withheld):
                _note(fingerprints, name, secret.fingerprint)
            elif shown is not secret and not (table.kind.versioned and secret == REDACTED):
                digest = hashlib.blake2b(repr((name, secret)).encode(), key=self._key, digest_size=8)
                _note(fingerprints, name, f"{self._tag}.{digest.hexdigest()}")
            return shown

        return table.kind.redact(value, hide), fingerprints


def _note(fingerprints: Fingerprints, name: str, fingerprint: str) -> None:
    """A name may stand several times in one value."""
    fingerprints[name] = f"{fingerprints[name]},{fingerprint}" if name in fingerprints else fingerprint


def keep_secrets(table: Table, value: Any) -> tuple[Any, Fingerprints]:
    """For a snapshot file: the real value, and the fingerprints of what another cache withheld from us."""
    fingerprints: Fingerprints = {}
    if table.source.carrier is None:
        return value, fingerprints

    def plain(name: str, secret: Any) -> Any:
        if not isinstance(secret, Withheld):
            return secret
        _note(fingerprints, name, secret.fingerprint)
        return REDACTED

    return table.kind.redact(value, plain), fingerprints


def with_fingerprints(kind: Kind[Any], value: Any, fingerprints: Fingerprints) -> Any:
    """Put the fingerprints into a value that arrived redacted."""
    every = "".join(sorted(set(fingerprints.values())))  # for plain data, where we can't tell a secret's name
    each = _by_place(kind, value, fingerprints) if "," in every else {}

    def mark(name: str, secret: Any) -> Any:
        if secret != REDACTED:
            return secret
        return Withheld(next(each[name]) if name in each else fingerprints.get(name, every))

    return kind.redact(value, mark)


def _by_place(kind: Kind[Any], value: Any, fingerprints: Fingerprints) -> dict[str, Iterator[str]]:
    """For the names that have one fingerprint for each place where they stand."""
    places: Counter[str] = Counter()

    def count(name: str, secret: Any) -> Any:
        places[name] += secret == REDACTED
        return secret

    kind.redact(value, count)
    return {name: iter(text.split(",")) for name, text in fingerprints.items() if text.count(",") + 1 == places[name]}


def fingerprint_fields(kind: Kind[Any], fingerprints: Any) -> dict[str, Any]:
    """Release 0.1 can't put fingerprints into a versioned kind's values, so these go in a field that it ignores."""
    return {"secrets" if kind.versioned else "fingerprints": fingerprints} if fingerprints else {}


def kind_frame(table: Table, *, packed: bool) -> KindFrame:
    kind = table.kind
    # For a replica that lacks the kind's class.
    plain: dict[str, Any] = {"field_columns": [list(each) for each in kind.columns.fields]}
    if not kind.origin:
        plain |= {"noise": kind.noise, "item_keys": kind.item_keys != Kind.item_keys and kind.item_keys}
    return KindFrame(
        source=table.source.name,
        kind=kind.name,
        aliases=tuple(sorted(kind.names - {kind.name})),
        parent=kind.parent,
        origin=kind.origin,
        details=kind.details() | {name: list(each) for name, each in plain.items() if each},
        packed=packed,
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
    where: dict[str, Any] = {"source": table.source.name, "kind": table.kind.name, "scope": scope}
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
    marks = fingerprint_fields(table.kind, fingerprints)
    frame = Entities(**where, names=names, values=tuple(values), owner=owner, **marks)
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
        if not (fingerprints := frame.secrets or frame.fingerprints):
            with suppress(Exception):  # then find out which
                return [Put(kind, name, decode(data), scope) for name, data in zip(names, values, strict=True)]
        return [self.put(scope, name, data, fingerprints.get(name)) for name, data in zip(names, values, strict=True)]
