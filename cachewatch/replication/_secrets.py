"""Secrets across the process boundary: readers never see one, and still learn that it changed."""

from __future__ import annotations

import hashlib
import secrets
from typing import Any

from cachewatch.cache import REDACTED, Kind, Table, Withheld

from ._frames import Fingerprints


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
    if table.source.link is None or table.kind.versioned:
        return value, fingerprints

    def plain(name: str, secret: Any) -> Any:
        if not isinstance(secret, Withheld):
            return secret
        fingerprints[name] = secret.fingerprint
        return REDACTED

    return table.kind.redact(value, plain), fingerprints


def has_secrets(kind: Kind[Any]) -> bool:
    return type(kind).redact is not Kind.redact


def with_fingerprints(kind: Kind[Any], value: Any, fingerprints: Fingerprints) -> Any:
    """Put the fingerprints into a value that arrived redacted."""
    every = "".join(sorted(set(fingerprints.values())))  # for plain data, where we can't tell a secret's name

    def mark(name: str, secret: Any) -> Any:
        return Withheld(fingerprints.get(name, every)) if secret == REDACTED else secret

    return kind.redact(value, mark)
