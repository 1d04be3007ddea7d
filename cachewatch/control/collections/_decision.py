"""What an index, a record and a collection say, and the decision that a pass makes of them. No I/O."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any

import attrs

from cachewatch.base import ConfigError, check_flag, check_name, parse_duration, suggest
from cachewatch.kubernetes import is_object_name
from cachewatch.store import InvalidRecord, Record, RecordKind, check_kind, same_data

from ._sources import PART_RULE, is_part, is_path
from ._watch import ReadResult

MAX_LIVE_ENTRIES = 256
DEFAULT_INDEX = "self"

COLLECTION = "collection"
#: Leaves room for the longest key in a path.
_MAX_INDEX_LENGTH = 400

Row = Mapping[str, str]

#: Outcomes that a read which fails for the moment does nothing to disprove.
_OF_THE_RECORD = ("NotFound", "Invalid")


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
    #: By key, the kinds of entries that no collection here takes. Each is another program's, or a slip.
    strays: Mapping[str, str] = attrs.Factory(dict)

    def may_list(self, key: str) -> bool:
        """Whether the entry is live, or a slip in the index may be all that hides it."""
        return key in self.live or key in self.strays or key in self.doubtful or None in self.doubtful


def parse_index(
    data: Mapping[str, Any], kind: str, now: float, own_name: str = DEFAULT_INDEX, others: Collection[str] = ()
) -> Index:
    """`others` are the kinds of the collections that share it. Raises `ValueError` if it is wrong as a whole."""
    entries = data.get("entries")
    if not isinstance(entries, list | tuple):
        raise ValueError('expected a list under "entries"; an empty index is "entries: []"')
    live: dict[str, float] = {}
    problems: list[str] = []
    doubtful: set[str | None] = set()
    last_expiry = -math.inf
    strays: dict[str, str] = {}
    listed: set[str] = set()
    for number, entry in enumerate(entries, 1):
        key = None
        try:
            key = _key(entry, own_name)
            if entry.get("kind") != kind:
                if entry.get("kind") not in tuple(others):
                    strays[key] = _kind(entry)
                continue
            listed.add(key)
            if now < (expiry := _expiry(entry)):
                live[key] = max(expiry, live.get(key, expiry))
            else:
                last_expiry = max(last_expiry, expiry)
        except ValueError as error:
            problems.append(f"entry {number}: {error}")
            doubtful.add(key)
    if len(live) > MAX_LIVE_ENTRIES:
        raise ValueError(f"expected at most {MAX_LIVE_ENTRIES} live entries of a kind, got {len(live)}")
    strays = {key: each for key, each in strays.items() if key not in listed}
    next_expiry = min(live.values(), default=math.inf)
    return Index(tuple(live), next_expiry, tuple(problems), frozenset(doubtful), last_expiry, strays)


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


def _kind(entry: Mapping[str, Any]) -> str:
    """One that no collection can have is a slip, and not another collection's entry."""
    try:
        check_kind(kind := entry.get("kind", ""))
    except InvalidRecord as error:
        raise ValueError(f'"kind": {error.problem}') from None
    return str(kind)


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
    return key if is_object_name(key) else hashed_name(key)


def hashed_name(key: str) -> str:
    return "r-" + hashlib.sha256(key.encode()).hexdigest()[:12]


@attrs.frozen(kw_only=True)
class Spec:
    source: str
    kind: str
    index: str = DEFAULT_INDEX
    ephemeral: bool = False
    prune: bool = False
    #: A Kubernetes source, or None for the store.
    target: str | None = None
    namespace: str | None = None

    def __attrs_post_init__(self) -> None:
        check_name(self.source, "source")
        if self.target is None:
            RecordKind(self.kind)
        else:
            check_name(self.target, "target")
            check_name(self.kind, "kind")
        if self.namespace is not None and (self.target is None or not is_object_name(str(self.namespace))):
            raise ConfigError("namespace", "expected the name of a namespace, and a Kubernetes source as `target`")
        if not is_path(self.index) or len(self.index) > _MAX_INDEX_LENGTH:
            raise ConfigError("index", f"expected a path whose parts are {PART_RULE}, got {self.index!a:.80}")
        check_flag(self.ephemeral, "ephemeral")
        check_flag(self.prune, "prune")

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> "Spec":
        known = attrs.fields_dict(cls)
        for name in data.keys() - known.keys():
            raise ConfigError("spec", f"unknown name {name!a:.80}{suggest(name, known)}")
        fields: dict[str, Any] = {"source": None, "kind": None, **data}
        return cls(**fields)

    def stored(self) -> dict[str, Any]:
        """Without what is unset, since release 0.1 refuses names that it doesn't know."""
        return attrs.asdict(self, filter=lambda _, value: value is not None)

    @property
    def index_name(self) -> str:
        return self.index.rpartition("/")[2]

    def path(self, key: str) -> str:
        """A record lies beside its index."""
        return self.index.removesuffix(self.index_name) + key

    def address(self, key: str) -> str:
        return f"{self.source}/{self.path(key)}"


def row(key: str, outcome: str, name: str = "", message: str = "") -> Row:
    """An entry's line in the status."""
    details = {"name": name, "message": message}
    return {"key": key, "outcome": outcome} | {field: text for field, text in details.items() if text}


@attrs.define
class Decision:
    rows: dict[str, Row] = attrs.Factory(dict)
    #: By key: a new child's name and spec, and a child with the spec that it should have.
    create: dict[str, tuple[str, Mapping[str, Any]]] = attrs.Factory(dict)
    update: dict[str, tuple[Record, Mapping[str, Any]]] = attrs.Factory(dict)
    #: Children whose record has ended, and those whose entry has left the index.
    ended: list[Record] = attrs.Factory(list)
    unlisted: list[Record] = attrs.Factory(list)
    #: The keys of records that have run out since they were read, unless they have been extended meanwhile.
    to_read_again: list[str] = attrs.Factory(list)
    #: Why children are kept though no entry of their kind lists them.
    spared: list[str] = attrs.Factory(list)
    #: The Unix time at which the decision changes by itself.
    expires_at: float = math.inf


class Situation:
    """A collection, its index and every record of the child kind."""

    def __init__(self, collection: Record, spec: Spec, index: Index, children: Iterable[Record]) -> None:
        self._uid = collection.uid
        self._spec = spec
        self._index = index
        self._before = previous_rows(collection, spec)
        self._names: set[str] = set()
        self._bound: dict[str, Record] = {}
        self._owned: list[Record] = []
        for child in children:
            self._names.add(child.name)
            address = self._address_of(child)
            if is_ours := self._owns(child):
                self._owned.append(child)
            if address and (is_ours or address not in self._bound):
                self._bound[address] = child
        for child in self._owned:  # it follows its collection to another source or index, if no other is bound there
            if address := stated_address(child):
                self._bound.setdefault(spec.address(address.rpartition("/")[2]), child)

    def keys_to_read(self) -> list[str]:
        """The live entries whose record has a say."""
        return [key for key in self._index.live if self._needs_record(key)]

    def decide(self, readings: Mapping[str, ReadResult], now: float) -> Decision:
        """`readings` holds the record of each of `keys_to_read`."""
        decision = Decision(expires_at=self._index.next_expiry)
        taken = set(self._names)
        for key in self._index.live:
            if (child := self._bound.get(self._spec.address(key))) is None:
                decision.rows[key] = self._unbound(key, readings.get(key), now, taken, decision)
            elif self._owns(child):
                decision.rows[key] = self._ours(key, child, readings.get(key), now, decision)
            else:
                decision.rows[key] = row(key, "BoundBy", child.name)
        if self._spec.prune:
            decision.unlisted = [child for child in self._owned if child.deleted_at is None and self._has_left(child)]
        for key, kind in self._index.strays.items():
            if (child := self._bound.get(self._spec.address(key))) is not None and self._owns(child):
                decision.spared.append(f'"{key}" has the kind "{kind}", which no collection takes; its child stays')
        return decision

    def _ours(self, key: str, child: Record, reading: ReadResult | None, now: float, decision: Decision) -> Row:
        if reading is None:
            return row(key, "Ended") if self._had_ended(key) else row(key, "Deleting", child.name)
        end, problem = self._end(key, reading)
        if problem is not None:  # the child stays as it is
            return row(key, "Bound", child.name, problem.get("message", "its record is missing"))
        if self._spec.prune and now - reading.age < end <= now:
            decision.to_read_again.append(key)
            return row(key, "Bound", child.name)
        if self._spec.prune and end <= now:
            decision.ended.append(child)
            return row(key, "Ended")
        if self._spec.prune:
            decision.expires_at = min(decision.expires_at, end)
        if not same_data(child.spec, spec := {**child.spec, **self._child_spec(key, reading)}):
            decision.update[key] = (child, spec)
        return row(key, "Bound", child.name)

    def _unbound(self, key: str, reading: ReadResult | None, now: float, taken: set[str], decision: Decision) -> Row:
        name = child_name(key)
        if reading is None:
            return row(key, "NameConflict", name)
        end, problem = self._end(key, reading)
        if self._had_ended(key) and (problem is not None or end <= now):
            return row(key, "Ended")
        if name in taken:
            return row(key, "NameConflict", name)
        if problem is not None:
            stays = reading.failure == "transient" and self._before.get(key, {}).get("outcome") in _OF_THE_RECORD
            return self._before[key] if stays else problem
        if end <= now:
            return row(key, "Ended")
        taken.add(name)
        decision.create[key] = (name, self._child_spec(key, reading))
        if self._spec.prune:
            decision.expires_at = min(decision.expires_at, end)
        return row(key, "Bound", name)

    def _end(self, key: str, reading: ReadResult) -> tuple[float, Row | None]:
        """When the record ends, or the row that says why it is of no use."""
        if reading.absent:
            return math.inf, row(key, "NotFound")
        if reading.document is None:
            return math.inf, row(key, "Invalid" if reading.failure == "invalid" else "ReadFailed", "", reading.message)
        try:
            return end_of(reading.document.data, ephemeral=self._spec.ephemeral), None
        except ValueError as error:
            return math.inf, row(key, "Invalid", "", str(error))

    def _needs_record(self, key: str) -> bool:
        if (child := self._bound.get(self._spec.address(key))) is not None:
            return self._owns(child) and child.deleted_at is None
        return self._had_ended(key) or child_name(key) not in self._names

    def _has_left(self, child: Record) -> bool:
        """A child that is bound to no record was not made by us, and is left alone."""
        if (address := self._address_of(child)) is None:
            return False
        key = address.rpartition("/")[2]
        here = self._spec.address(key)
        return not self._index.may_list(key) or (address != here and self._bound.get(here) is not child)

    def _had_ended(self, key: str) -> bool:
        return self._before.get(key, {}).get("outcome") == "Ended"

    def _owns(self, child: Record) -> bool:
        return any(owner.uid == self._uid and owner.controller for owner in child.owners)

    def _address_of(self, child: Record) -> str | None:
        if address := stated_address(child):
            return address
        return self._spec.address(child.name) if child.spec.get("source") == self._spec.source else None

    def _child_spec(self, key: str, reading: ReadResult) -> dict[str, Any]:
        assert reading.document is not None
        return {"source": self._spec.source, "record_address": self._spec.address(key), "record": reading.document.data}


def stated_address(child: Record) -> str | None:
    for part in (child.status, child.spec):
        if isinstance(address := part.get("record_address"), str) and address:
            return address
    return None


def previous_rows(collection: Record, spec: Spec) -> dict[str, Row]:
    """The rows in the status, if they are of this index. They are the memory of what has ended."""
    rows = collection.status.get("entries")
    if collection.status.get("index") != spec.address(spec.index_name) or not isinstance(rows, list):
        return {}
    return {each["key"]: each for each in rows if isinstance(each, Mapping) and isinstance(each.get("key"), str)}
