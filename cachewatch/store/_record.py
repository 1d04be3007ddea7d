"""Records: what they may hold, how their kinds describe themselves to the cache, and why a call may fail."""

import math
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import msgspec

from cachewatch.base import AlreadyExists, ConfigError, Conflict, InvalidRecord, NotFound
from cachewatch.cache import (
    Columns,
    FieldColumn,
    FrozenDict,
    FrozenList,
    IndexFunction,
    Kind,
    LazyView,
    freeze,
    unpacked,
)

from ._packed import is_packed, pack_large, packed_class, plain

MAX_NAME_LENGTH = 1024
#: Bytes of JSON. etcd takes half as much again, which leaves room for what Kubernetes adds.
MAX_SIZE = 2**20
_MAX_DEPTH = 64
_SEQUENCES = (list, tuple)
_CONTAINERS = (dict, *_SEQUENCES)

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

EMPTY: Mapping[str, Any] = FrozenDict()

JOB_KINDS = ("job", "job-history")
#: The store's own, and the steps of a job on its way. What people want to hear of is its arrival in the history.
BOOKKEEPING_KINDS = ("job", "pool-tree", "occurrence")

# A finished job has all its facts in its spec; one under way has some in its status.
_JOB_FACTS = (
    FieldColumn("Subject", ("spec.subject",), wide=True),
    FieldColumn("Action", ("spec.action",), wide=True),
    FieldColumn("Trigger", ("spec.origin.trigger", "spec.trigger"), wide=True),
    FieldColumn("Progress", ("status.progress",), wide=True),
    FieldColumn("Finished", ("status.finished_at", "spec.finished_at"), "age", wide=True),
)


def not_found(kind: str, name: str) -> NotFound:
    return NotFound(f'{kind} "{name}" does not exist')


def already_exists(kind: str, name: str) -> AlreadyExists:
    return AlreadyExists(f'{kind} "{name}" already exists')


def conflict(kind: str, name: str) -> Conflict:
    return Conflict(f'{kind} "{name}" has changed since it was read')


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
        copy: Mapping[str, Any] = _checked_copy(data, _MAX_DEPTH)
    except InvalidRecord as error:
        raise InvalidRecord((field + error.field)[:200], error.problem) from None
    return copy


def _checked_copy(value: Any, depth: int) -> Any:
    if not isinstance(value, _CONTAINERS):
        if value is None or type(value) is bool:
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
        if not isinstance(value, Mapping):
            raise InvalidRecord("", f"expected what JSON can hold, got a {type(value).__name__}")
    if not depth:
        raise InvalidRecord("", f"expected at most {_MAX_DEPTH} levels")
    if isinstance(value, _SEQUENCES):
        return FrozenList([_checked_copy(item, depth - 1) for item in value] if value else ())
    copy = {}
    for key, item in value.items():
        if not isinstance(key, str):
            raise InvalidRecord("", f"expected text keys, got {key!r:.80}")
        try:
            copy[key] = item if type(item) is str else _checked_copy(item, depth - 1)
        except InvalidRecord as error:
            raise InvalidRecord(f".{key}{error.field}", error.problem) from None
    return FrozenDict(copy)


class Owner(msgspec.Struct, frozen=True, gc=False):
    """A record that another belongs to.

    Attributes:
        kind: The owner's kind.
        name: The owner's name.
        uid: The owner's uid, so that a successor of its name owns nothing.
        controller: Whether it is the one owner that manages the record.
    """

    kind: str
    name: str
    uid: str
    controller: bool = True


class Record(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One state of a record, immutable at every depth. Only a store makes them.

    Attributes:
        kind: Up to 63 lower-case letters, digits and `-`, starting with a letter.
        name: 1 to 1,024 printable characters, unique in its kind.
        uid: Tells two records of one name apart.
        version: Grows with every write, across the whole store.
        generation: Starts at 1, and grows when `spec` changes.
        labels: Text, in the syntax of Kubernetes labels.
        spec: What is wanted: a JSON object, with 64-bit integers and finite floats.
        status: What was observed, in the same form.
        owners: The records that it belongs to. It is deleted once all of them are gone.
        finalizers: Names such as `example.com/clean-up`. While it has any, a deletion only sets `deleted_at`.
        created_at: When it was made, as a Unix time.
        deleted_at: When its deletion began; None until then.
    """

    kind: str
    name: str
    uid: str
    version: int
    generation: int = 1
    labels: Mapping[str, str] = EMPTY
    spec: Mapping[str, Any] = EMPTY
    status: Mapping[str, Any] = EMPTY
    owners: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()
    created_at: float = 0.0
    deleted_at: float | None = None

    @property
    def gone(self) -> bool:
        """Whether this is what a write that removed the record returned."""
        return self.deleted_at is not None and not self.finalizers

    def as_owner(self, *, controller: bool = True) -> Owner:
        """This record, as an item for the `owners` of another."""
        return Owner(self.kind, self.name, self.uid, controller)


_PackedRecord = packed_class(Record, "spec", "status")


class _PackedView(LazyView):
    def __init__(self, record: Record) -> None:
        self._fields = msgspec.structs.asdict(record)

    def along(self, path: tuple[str, ...]) -> object:
        fields = self._fields.copy()
        for name in ("spec", "status"):
            part = fields[name] if path[:1] in ((), (name,)) else EMPTY
            if path[1:] and isinstance(part, dict):
                part = {key: item for key, item in part.items() if key == path[1] or not is_packed(item)}
            fields[name] = plain(part)
        return fields


class RecordKind(Kind[Record]):
    """A kind of record for a store's source to cache. Each has the index `owner`, by the owners' uids."""

    trusted = True
    versioned = True
    noise = ("version", "generation")

    def __init__(
        self,
        name: str,
        *,
        indexes: Mapping[str, str | IndexFunction[Record]] | None = None,
        aliases: Iterable[str] = (),
    ) -> None:
        try:
            check_kind(name)
        except InvalidRecord as error:
            raise ConfigError("kind", error.problem) from None
        super().__init__(name, Record, indexes={"owner": _owner_uids, **(indexes or {})}, aliases=aliases)
        self.columns = _columns(name)
        if name in JOB_KINDS and type(self) is not RecordKind:  # its hooks are a program's, so `admit` must unpack
            self.trusted = False  # type: ignore[misc]

    def labels(self, value: Record) -> Mapping[str, str]:
        return value.labels

    def identity(self, value: Record) -> Hashable:
        return value.uid

    def encode(self, value: Record) -> Any:
        return plain(value)

    def decode(self, data: Any) -> Record:
        return frozen(msgspec.convert(data, Record), pack=False)

    def to_json(self, value: Record) -> bytes:
        return msgspec.json.encode(value) if type(self).encode is RecordKind.encode else super().to_json(value)

    def admit(self, value: object) -> Record:
        return super().admit(unpacked(value))

    def index_function(self, index: str | IndexFunction[Record]) -> IndexFunction[Record]:
        if isinstance(index, str) or index is _owner_uids or self.name not in JOB_KINDS:
            return super().index_function(index)
        return lambda record: index(unpacked(record))

    def view(self, value: Record) -> object:
        return _PackedView(value) if isinstance(value, _PackedRecord) else value


def frozen(record: Record, *, pack: bool = True) -> Record:
    """A record as it is kept: immutable, and a job's with its large parts packed."""
    keep = pack_large if pack and record.kind in JOB_KINDS else freeze
    fields = msgspec.structs.asdict(record)
    fields["labels"] = FrozenDict(record.labels) if record.labels else EMPTY
    for name in ("spec", "status"):
        fields[name] = keep(fields[name]) if fields[name] else EMPTY
    return (_PackedRecord if is_packed(fields["spec"]) or is_packed(fields["status"]) else Record)(**fields)


def held_spec(record: Record) -> Mapping[str, Any]:
    """The spec, with its large values left packed."""
    spec = vars(Record)["spec"].__get__(record)
    return spec if isinstance(spec, dict) else record.spec


def _columns(kind: str) -> Columns:
    return Columns.of_fields(
        [
            FieldColumn("State", ("status.state", "spec.state"), "status"),
            *(_JOB_FACTS if kind in JOB_KINDS else [FieldColumn("Spec", ("spec",), wide=True)]),
            FieldColumn("Generation", ("generation",)),
            FieldColumn("Age", ("created_at",), "age"),
            FieldColumn("Message", ("status.error", "status.message", "spec.message")),
        ]
    )


def _owner_uids(record: Record) -> list[str]:
    return [owner.uid for owner in record.owners]
