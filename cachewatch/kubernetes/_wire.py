"""From list pages and watch events to ops, without I/O.

Most objects are read in one pass, by `_Body`, which leaves all but the metadata undecoded. Any other goes through
plain data. Which way an object takes depends on it alone, so a list and a watch give the same bytes for it.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import msgspec
from msgspec import Raw

from cachewatch.base import describe_error
from cachewatch.cache import Bad, Ignored, Op, Put, Remove

from ._kind import ObjectKind
from ._object import Object, OwnerReference

#: Takes an object as plain data, and gives what to keep of it.
Transform: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]

MAX_DEPTH = 200

_ABSENT = Raw()
_TOO_DEEP = b'"\\u0000 nested too deeply"'
_IDENTITY = ("name", "namespace", "uid", "resourceVersion")
_TOKENS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]')
_decode_owners = msgspec.json.Decoder(tuple[OwnerReference, ...]).decode
_encode_into = msgspec.json.Encoder().encode_into


class Unreadable(Exception):
    """Not even the key of what was sent can be made out."""


class _Strict(msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True, gc=False):
    pass


class _Metadata(_Strict):
    name: str
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    labels: Raw = _ABSENT
    annotations: dict[str, str] | None = None
    owner_references: Raw = _ABSENT
    finalizers: list[str] | None = None
    managed_fields: Raw = _ABSENT


class _Body(_Strict, kw_only=True):
    api_version: str = ""
    kind: str = ""
    metadata: _Metadata
    spec: Raw = _ABSENT
    status: Raw = _ABSENT
    immutable: Raw = _ABSENT
    data: Raw = _ABSENT
    binary_data: Raw = _ABSENT
    type: Raw = _ABSENT


Item: TypeAlias = _Body | Raw


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str | None = None
    token: str | None = msgspec.field(default=None, name="continue")


class _Page(msgspec.Struct):
    items: Sequence[_Body] | None
    metadata: _ListMetadata = msgspec.field(default_factory=_ListMetadata)


class _AnyPage(msgspec.Struct):
    items: list[Raw] | None
    metadata: _ListMetadata = msgspec.field(default_factory=_ListMetadata)


class _Event(msgspec.Struct, gc=False):
    type: str
    object: _Body


class _AnyEvent(msgspec.Struct, gc=False):
    type: str
    object: Raw = _ABSENT


class _LooseMetadata(msgspec.Struct, rename="camel"):
    name: Any = None
    namespace: Any = ""
    resource_version: Any = None


class _Loose(msgspec.Struct):
    metadata: _LooseMetadata


_decode_page = msgspec.json.Decoder(_Page).decode
_decode_any_page = msgspec.json.Decoder(_AnyPage).decode
_decode_event = msgspec.json.Decoder(_Event).decode
_decode_any_event = msgspec.json.Decoder(_AnyEvent).decode
_decode_body = msgspec.json.Decoder(_Body).decode
_decode_loose = msgspec.json.Decoder(_Loose).decode


class Page(NamedTuple):
    items: Sequence[Item]
    version: str | None
    token: str | None
    size: int  # in bytes


class Event(NamedTuple):
    type: str
    item: Item
    version: str | None


def read_page(body: bytes | bytearray) -> Page:
    try:
        page = _decode_page(body)
    except (ValueError, RecursionError):
        page = _decode_leniently(_decode_any_page, body)
    return Page(page.items or [], page.metadata.resource_version or None, page.metadata.token, len(body))


def read_event(line: bytes) -> Event:
    try:
        event = _decode_event(line)
        return Event(event.type, event.object, event.object.metadata.resource_version or None)
    except (ValueError, RecursionError):
        event = _decode_leniently(_decode_any_event, line)
        return Event(event.type, event.object, _text(_loose_metadata(event.object).resource_version) or None)


@attrs.define(eq=False)
class Translation:
    """Turns the items of one feed into ops."""

    _kind: ObjectKind
    _metadata_only: bool
    _keep_managed_fields: bool
    _transform: Transform | None
    _buffer: bytearray = attrs.Factory(bytearray)

    def of_event(self, event: Event) -> Op:
        """Raises `Unreadable` if it changed an object, but not known which."""
        if event.type not in ("ADDED", "MODIFIED", "DELETED"):
            return Ignored(f"event {event.type}")
        if event.type != "DELETED" and isinstance(op := self.put(event.item), Put):
            return op
        name, namespace = _key(event.item)
        if name is None or namespace is None:
            raise Unreadable("an event names no object")
        return Remove(self._kind.name, name, namespace, event.version or "") if event.type == "DELETED" else op

    def put(self, item: Item) -> Put | Bad:
        try:
            value = self._from_body(item) if isinstance(item, _Body) else self._from_raw(item)
        except Exception as error:  # the transform is the user's code
            # Its message may quote the object; a decoder's never does.
            discreet = self._kind.name == "secrets" and not isinstance(error, msgspec.DecodeError)
            return Bad(type(error).__name__ if discreet else describe_error(error), self._kind.name, *_key(item))
        return Put(self._kind.name, value.name, value, value.namespace)

    def _from_body(self, body: _Body) -> Object:
        kind, metadata = self._kind, body.metadata
        if self._metadata_only:  # a server that doesn't know the option sends it all
            body = _Body(metadata=metadata)
        body.api_version, body.kind = kind.api_version, kind.api_kind
        if not self._keep_managed_fields:
            metadata.managed_fields = _ABSENT
        if metadata.owner_references is not _ABSENT:
            _decode_owners(metadata.owner_references)
        _encode_into(body, self._buffer)
        if self._transform is not None:
            return self._from_data(msgspec.json.decode(self._buffer))
        labels = kind.shared_labels(bytes(metadata.labels))
        namespace = kind.shared(metadata.namespace)
        return Object(metadata.name, namespace, metadata.uid, metadata.resource_version, labels, bytes(self._buffer))

    def _from_raw(self, raw: Raw) -> Object:
        if _TOO_DEEP in (json := bytes(raw)):
            raise msgspec.DecodeError(f"it is nested more than {MAX_DEPTH} levels deep")
        try:
            body = _decode_body(json)
        except msgspec.ValidationError:
            data = msgspec.json.decode(json, type=dict[str, Any])
        else:
            return self._from_body(body)
        metadata = msgspec.convert(data.get("metadata"), dict[str, Any])
        data["metadata"] = {key: value for key, value in metadata.items() if value is not None}
        if not self._keep_managed_fields:
            data["metadata"].pop("managedFields", None)
        data.pop("apiVersion", None)
        data.pop("kind", None)
        rest = {"metadata": data["metadata"]} if self._metadata_only else data
        return self._from_data({"apiVersion": self._kind.api_version, "kind": self._kind.api_kind, **rest})

    def _from_data(self, data: dict[str, Any]) -> Object:
        if self._transform is not None:
            head = {"apiVersion": data["apiVersion"], "kind": data["kind"]}
            identity = {key: data["metadata"][key] for key in _IDENTITY if key in data["metadata"]}
            kept = self._transform(data)
            if not isinstance(kept, dict):
                raise msgspec.DecodeError(f"expected the transform to return a dict, got {type(kept).__name__}")
            metadata = {key: value for key, value in kept.get("metadata", {}).items() if key not in _IDENTITY}
            data = {**head, **kept, "metadata": identity | metadata}
        return self._kind.decode(data)


def _key(item: Item) -> tuple[str | None, str | None]:
    metadata = item.metadata if isinstance(item, _Body) else _loose_metadata(item)
    name = _text(metadata.name)
    return name, _text(metadata.namespace) if name or metadata.namespace else None


def _loose_metadata(raw: Raw) -> _LooseMetadata:
    try:
        metadata: _LooseMetadata = _decode_loose(raw).metadata
    except (ValueError, RecursionError):
        return _LooseMetadata()
    return metadata


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _decode_leniently(decode: Callable[[bytes | bytearray], Any], json: bytes | bytearray) -> Any:
    try:
        try:
            return decode(json)
        except RecursionError:
            return decode(_cut_deep_values(bytes(json)))
    except (ValueError, RecursionError) as error:
        raise Unreadable(str(error)) from None


def _cut_deep_values(json: bytes) -> bytes:
    """Put a mark for what is nested deeper than Python decodes. The server takes 10,000 levels in a custom resource."""
    pieces, start, depth = [], 0, 0
    for token in _TOKENS.finditer(json):
        if token[0] in (b"[", b"{"):
            if (depth := depth + 1) == MAX_DEPTH:
                pieces += [json[start : token.start()], _TOO_DEEP]
        elif token[0] in (b"]", b"}") and (depth := depth - 1) == MAX_DEPTH - 1:
            start = token.end()
    return b"".join([*pieces, json[start:]])
