"""What a record may hold: only what every back end gives back unchanged."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from cachewatch.cache import FrozenDict, FrozenList

from ._errors import InvalidRecord

MAX_NAME_LENGTH = 1024
#: Bytes of JSON. etcd takes half as much again, which leaves room for what Kubernetes adds.
MAX_SIZE = 2**20
_MAX_DEPTH = 64

_KIND = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")
_WORD = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_KEY = re.compile(rf"((?=[^/]{{1,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_WORD}")
_VALUE = re.compile(rf"({_WORD})?")
_WORD_RULE = "up to 63 letters, digits, '.', '_' and '-', with a letter or digit at each end"

#: The label by which Kubernetes selects a kind's records.
KIND_LABEL = "cachewatch.dev/kind"
#: Kubernetes itself acts on these.
_RESERVED_FINALIZERS = ("orphan", "foregroundDeletion")


def check_kind(kind: str) -> None:
    if not isinstance(kind, str) or not _KIND.fullmatch(kind):
        expected = "up to 63 lower-case letters, digits and '-', starting with a letter"
        raise InvalidRecord("kind", f"expected {expected}, got {kind!r:.80}")


def check_key(kind: str, name: str) -> None:
    check_kind(kind)
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InvalidRecord("name", f"expected 1 to {MAX_NAME_LENGTH} printable characters, got {name!r:.80}")


def checked_labels(labels: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(labels, Mapping):
        raise InvalidRecord("labels", f"expected a mapping, got {labels!r:.80}")
    for key, value in labels.items():
        if not isinstance(key, str) or not _KEY.fullmatch(key):
            raise InvalidRecord("labels", f"expected keys of [DOMAIN/] and {_WORD_RULE}, got {key!r:.80}")
        if key == KIND_LABEL:
            raise InvalidRecord("labels", f"{KIND_LABEL} is the store's own")
        if not isinstance(value, str) or not _VALUE.fullmatch(value):
            raise InvalidRecord(f"labels.{key}", f"expected {_WORD_RULE}, got {value!r:.80}")
    return FrozenDict(labels)


def checked_finalizers(finalizers: Iterable[str]) -> tuple[str, ...]:
    if isinstance(finalizers, str) or not isinstance(finalizers, Iterable):
        raise InvalidRecord("finalizers", f"expected a list of names, got {finalizers!r:.80}")
    names = tuple(finalizers)
    for name in names:
        if not isinstance(name, str) or not _KEY.fullmatch(name) or name in _RESERVED_FINALIZERS:
            raise InvalidRecord("finalizers", f'expected names such as "example.com/clean-up", got {name!r:.80}')
    return tuple(dict.fromkeys(names))


def checked_data(field: str, data: Mapping[str, Any]) -> Mapping[str, Any]:
    """An immutable copy of a spec or status, as it will be read back."""
    if not isinstance(data, dict | Mapping):
        raise InvalidRecord(field, f"expected a mapping, got a {type(data).__name__}")
    try:
        copy: Mapping[str, Any] = _plain(data, _MAX_DEPTH)
    except InvalidRecord as error:
        raise InvalidRecord((field + error.field)[:200], error.problem) from None
    return copy


def _plain(value: Any, depth: int) -> Any:
    if value is None or type(value) is str or type(value) is bool:
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise InvalidRecord("", "expected a whole number that fits 64 bits")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidRecord("", f"expected a finite number, got {value}")
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)
    if not depth:
        raise InvalidRecord("", f"expected at most {_MAX_DEPTH} levels")
    if isinstance(value, list | tuple):
        return FrozenList([_plain(item, depth - 1) for item in value])
    if not isinstance(value, dict | Mapping):
        raise InvalidRecord("", f"expected what JSON can hold, got a {type(value).__name__}")
    copy = {}
    for key, item in value.items():
        if not isinstance(key, str):
            raise InvalidRecord("", f"expected text keys, got {key!r:.80}")
        try:
            copy[key] = item if type(item) is str else _plain(item, depth - 1)
        except InvalidRecord as error:
            raise InvalidRecord(f".{key}{error.field}", error.problem) from None
    return FrozenDict(copy)
