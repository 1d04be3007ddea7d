"""From a stream of deltas to the cache's ops: verbs, bad items, and the memory of removed models."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec

from cachewatch.cache import Bad, Ignored, Op, Put, Remove

from ._deltas import BUILDERS
from ._entities import Model
from ._pool import TOO_DEEP, Pool
from ._splitter import Item
from ._wire import KINDS, Status, decode_change

# A late delta follows its model's removal closely, so only the latest removals need remembering.
MAX_TOMBSTONES = 4096

_LATE = Ignored("changes to a removed model")
_decode_parts = msgspec.json.Decoder(tuple[str, str, msgspec.Raw]).decode
_KEY = re.compile(
    rb'\s*\[\s*"(\w+)"\s*,\s*"\w+"\s*,\s*\{\s*"model-uuid"\s*:\s*"([\w-]+)"(?:\s*,\s*"([\w-]+)"\s*:\s*"([\w/:@. -]+)")?'
)


def digest(item: Item) -> int:
    return hash(b"" + item)  # the cheapest way from a buffer to something hashable


class DeltaTranslator:
    """One for each feed.

    A removed model leaves a tombstone that later changes bounce off. The model may really return, after a migration.
    A feed that can ask again passes `on_return`, and takes a new snapshot when that is called. For any other, the
    model is back once it arrives alive with a status newer than the one it was removed with.
    """

    def __init__(self, pool: Pool, on_return: Callable[[str], None] | None = None) -> None:
        self._pool = pool
        self._on_return = on_return
        self._tombstones: dict[str, datetime | None] = {}
        self.reading_state = False
        """Set while the deltas are the upstream's present state rather than its history."""

    def forget_removals(self) -> None:
        self._tombstones.clear()

    def translate(self, item: Item) -> Op:
        self._pool.trim()
        try:
            body = decode_change(item).body
            op = BUILDERS[type(body)](body, self._pool)
        except (ValueError, RecursionError, OverflowError, OSError) as error:
            return self._translate_other(item, TOO_DEEP if isinstance(error, RecursionError) else str(error))
        return self.screen(op) if op.scope in self._tombstones else op

    def screen(self, op: Put | Remove, since: datetime | None = None) -> Op:
        """Apply the tombstones to an op. `since` is that of a removed model's last status."""
        if isinstance(op, Remove):
            if op.kind == "model":
                self._tombstones[op.scope] = since
                if len(self._tombstones) > MAX_TOMBSTONES:
                    del self._tombstones[next(iter(self._tombstones))]
            return op
        if op.scope in self._tombstones:
            if not (self.reading_state or (op.kind == "model" and self._has_returned(op.value))):
                return _LATE
            del self._tombstones[op.scope]
        return op

    def _has_returned(self, model: Model) -> bool:
        if model.life not in ("alive", None):
            return False
        if self._on_return is not None:
            self._on_return(model.name)
            return False
        removed_at, since = self._tombstones[model.model_uuid], model.status.since
        return since is not None and removed_at is not None and since > removed_at

    def _translate_other(self, item: Item, reason: str) -> Op:
        """Whatever is not a well-formed change: a removal, an unknown kind or a bad item."""
        try:
            tag, verb, body = _decode_parts(item)
        except (ValueError, RecursionError) as error:
            shape = isinstance(error, msgspec.ValidationError)
            return _guess_key(item, "expected [kind, verb, entity]" if shape else reason)
        if tag not in KINDS:
            return Ignored(f"deltas of kind {tag[:80]!r}")
        _, kind, name_key = KINDS[tag]
        fields = _lenient(body, dict[str, msgspec.Raw]) or {}
        scope, name = (_lenient(fields.get(key), str) or None for key in ("model-uuid", name_key))
        if verb == "remove" and scope and (name or kind == "model"):
            status = _lenient(fields.get("status"), Status) if kind == "model" else None
            return self.screen(Remove(kind, name or "", scope), status and status.since)
        if scope in self._tombstones and not self.reading_state:
            return _LATE
        if verb == "remove":
            reason = f"a removal needs `model-uuid` and `{name_key}`"
        elif verb != "change":
            reason = f'expected "change" or "remove", got {verb!r:.40}'
        return Bad(reason.replace("$[2]", "$"), kind, name, scope)


def _lenient(raw: msgspec.Raw | None, shape: Any) -> Any:
    try:
        return raw and msgspec.json.decode(raw, type=shape)
    except (ValueError, RecursionError):
        return None


def _guess_key(item: Item, reason: str) -> Bad:
    """Read the key off the start of an item that is not JSON all through. Juju writes it first."""
    found = _KEY.match(bytes(item))
    known = found and KINDS.get(found[1].decode())
    if not found or not known:
        return Bad(reason)
    name = found[4].decode() if found[3] == known[2].encode() else None
    return Bad(reason, known[1], name, found[2].decode())
