"""What an index and a record say. No I/O, and no clock of its own."""

import hashlib
import math
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs

from cachewatch.cache import ConfigError, parse_duration, suggest
from cachewatch.store import InvalidRecord
from cachewatch.store._checks import check_kind

from ._source import PART_RULE, is_part

MAX_LIVE_ENTRIES = 256
DEFAULT_INDEX = "self"

_DNS_PART = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_DNS_PART}(\.{_DNS_PART})*")


@attrs.frozen
class Index:
    #: The keys of the live entries, in the index's order.
    live: tuple[str, ...] = ()
    next_expiry: float = math.inf
    #: What is wrong with each entry that was dropped.
    problems: tuple[str, ...] = ()
    #: Their keys, with None for one that can't be told.
    doubtful: frozenset[str | None] = frozenset()
    #: The latest expiry that has passed.
    last_expiry: float = -math.inf

    def may_list(self, key: str) -> bool:
        """Whether the entry is live, or a slip in the index may be all that hides it."""
        return key in self.live or key in self.doubtful or None in self.doubtful


def parse_index(data: Mapping[str, Any], kind: str, now: float, own_name: str = DEFAULT_INDEX) -> Index:
    """Raises `ValueError` for an index that is wrong as a whole."""
    entries = data.get("entries")
    if not isinstance(entries, list | tuple):
        raise ValueError('expected a list under "entries"; an empty index is "entries: []"')
    live: dict[str, float] = {}
    problems: list[str] = []
    doubtful: set[str | None] = set()
    last_expiry = -math.inf
    for number, entry in enumerate(entries, 1):
        key = None
        try:
            key = _key(entry, own_name)
            if _kind(entry) != kind:
                continue
            if now < (expiry := _expiry(entry)):
                live[key] = max(expiry, live.get(key, expiry))
            else:
                last_expiry = max(last_expiry, expiry)
        except ValueError as error:
            problems.append(f"entry {number}: {error}")
            doubtful.add(key)
    if len(live) > MAX_LIVE_ENTRIES:
        raise ValueError(f"expected at most {MAX_LIVE_ENTRIES} live entries of a kind, got {len(live)}")
    return Index(tuple(live), min(live.values(), default=math.inf), tuple(problems), frozenset(doubtful), last_expiry)


def _key(entry: object, own_name: str) -> str:
    if not isinstance(entry, Mapping):
        raise ValueError('expected a mapping with "key" and "kind"')
    key = entry.get("key")
    if not isinstance(key, str):
        raise ValueError('expected a "key" that is text; a number needs quotes')
    if not is_part(key):
        raise ValueError(f"expected a key of {PART_RULE}, got {key!a:.80}")
    if key in (DEFAULT_INDEX, own_name):
        raise ValueError(f'the key "{key}" is that of the index')
    return key


def _kind(entry: Mapping[str, Any]) -> object:
    """One that no collection can have is a slip, and not another collection's entry."""
    try:
        check_kind(kind := entry.get("kind", ""))
    except InvalidRecord as error:
        raise ValueError(f'"kind": {error.problem}') from None
    return kind


def _expiry(entry: Mapping[str, Any]) -> float:
    for name in entry:  # other names are the writer's own, but a slip in this one would make the entry last for ever
        if name not in ("key", "kind", "expires_at") and (hint := suggest(name.lower(), ["expires_at"])):
            raise ValueError(f"unknown name {name!a:.80}{hint}")
    return _time(entry, "expires_at")


def end_of(record: Mapping[str, Any], *, ephemeral: bool) -> float:
    """When a record ends, in Unix time: infinitely late for never, and early for already. Raises `ValueError`."""
    reserved = record.get("reserved")
    if not isinstance(reserved, bool | None):
        raise ValueError("reserved: expected true or false")
    if reserved or record.get("ended_at") not in (None, ""):
        return -math.inf
    ttl = record.get("ttl")
    if not ephemeral or ttl is None or (type(ttl) in (int, float) and ttl <= 0):
        return math.inf
    try:
        seconds = parse_duration(ttl, "ttl", allow_zero=True)
    except ConfigError:
        raise ValueError('ttl: expected seconds, or a duration such as "90m"') from None
    if seconds and record.get("created_at") is None:
        raise ValueError('a record with a "ttl" needs a "created_at"')
    return _time(record, "created_at") + seconds if seconds else math.inf


def _time(data: Mapping[str, Any], name: str) -> float:
    if (text := data.get(name)) is None:
        return math.inf
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        if moment.tzinfo is not None:
            return moment.timestamp()
    except (AttributeError, ValueError):
        pass
    raise ValueError(f"{name}: expected a time with its zone, such as 2030-01-31T12:00:00Z")


def child_name(key: str) -> str:
    """The key if it is a DNS-1123 subdomain, else a name made of its hash."""
    if len(key) <= 253 and _SUBDOMAIN.fullmatch(key):
        return key
    return hashed_name(key)


def hashed_name(key: str) -> str:
    return "r-" + hashlib.sha256(key.encode()).hexdigest()[:12]
