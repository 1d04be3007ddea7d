"""Where a collection's children are kept: in the store, or in a cluster. A decision sees both sorts as records."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from typing import Any, Protocol, Self

from cachewatch.control.reconcile import Context
from cachewatch.kubernetes import Client, Object, Requests
from cachewatch.kubernetes.api import Resource
from cachewatch.reading import engine_of
from cachewatch.store import AlreadyExists, InvalidRecord, Record, checked_labels

from ._decision import Spec, child_name, hashed_name

COLLECTION_LABEL = "cachewatch.dev/collection"

_ADDRESS = "cachewatch.dev/record-address"
#: What a record says of its own end is no part of the object.
_OF_THE_RECORD = ("reserved", "ended_at", "created_at", "ttl")


class Children(Protocol):
    """The writes raise the store's errors."""

    def list(self) -> builtins.list[Record]:
        """All of the kind, whoever's they are."""

    async def create(self, name: str, spec: Mapping[str, Any]) -> None: ...

    async def update(self, child: Record, spec: Mapping[str, Any]) -> None: ...

    async def delete(self, child: Record) -> None:
        """Only the version that was seen to be ours: someone may have taken it over since."""


def label_of(collection_name: str) -> str:
    try:
        return checked_labels({COLLECTION_LABEL: collection_name})[COLLECTION_LABEL]
    except InvalidRecord:
        return hashed_name(collection_name)


class StoreChildren:
    def __init__(self, context: Context, collection: Record, kind: str, source: str) -> None:
        self._context = context
        self._collection = collection
        self._kind = kind
        self._source = source

    def list(self) -> builtins.list[Record]:
        return self._context.list(self._kind, source=self._source)

    async def create(self, name: str, spec: Mapping[str, Any]) -> None:
        labels, owners = {COLLECTION_LABEL: label_of(self._collection.name)}, [self._collection.as_owner()]
        await self._context.store.create(self._kind, name, spec=spec, labels=labels, owners=owners)

    async def update(self, child: Record, spec: Mapping[str, Any]) -> None:
        await self._context.store.update(child, spec=spec)

    async def delete(self, child: Record) -> None:
        await self._context.store.delete(child)


class ObjectChildren:
    """A child is known by a label, not by the collection's uid: each replica may have a store of its own."""

    def __init__(
        self, context: Context, collection: Record, spec: Spec, requests: Requests, resource: Resource
    ) -> None:
        self._context = context
        self._collection = collection
        self._label = label_of(collection.name)
        self._requests = requests
        self._target = requests.source.name
        self._resource = resource
        self._namespace = requests.namespace(resource, spec.namespace)
        self._seen: dict[str, Object] = {}

    @classmethod
    async def find(cls, context: Context, collection: Record, spec: Spec) -> Self:
        requests = Requests.of(engine_of(context.cache), spec.target)
        return cls(context, collection, spec, requests, await requests.resource(spec.kind))

    def list(self) -> builtins.list[Record]:
        found = self._context.list(self._resource.name, source=self._target, scope=self._namespace or None)
        self._seen = {each.name: each for each in found}
        return [self._as_record(each) for each in found]

    async def create(self, name: str, spec: Mapping[str, Any]) -> None:
        """An apply would take over what the cache has yet to show, or hides behind a selector."""
        manifest = self._manifest(name, spec)
        found = await Client(self._context, self._target).get(self._resource.name, name, namespace=self._namespace)
        if found is not None and not self._is_ours(found):
            raise AlreadyExists(f'{found.kind} "{name}" exists')
        await self._context.apply(manifest, source=self._target)

    async def update(self, child: Record, spec: Mapping[str, Any]) -> None:
        await self._context.apply(self._manifest(child.name, spec), source=self._target)

    async def delete(self, child: Record) -> None:
        seen = {"uid": child.uid, "resourceVersion": self._seen[child.name].resource_version}
        body = {"preconditions": seen, "propagationPolicy": "Background"}
        await self._requests.call("delete", self._resource, self._namespace, child.name, body=body)

    def _is_ours(self, value: Object) -> bool:
        return value.labels.get(COLLECTION_LABEL) == self._label and not _is_copy(value)

    def _as_record(self, value: Object) -> Record:
        """It lacks `spec.record`, so each pass applies the record again. That sends nothing unless they differ."""
        if COLLECTION_LABEL not in value.labels or _is_copy(value):
            return Record(kind=self._resource.plural, name=value.name, uid=value.uid, version=0)
        metadata = value.metadata
        return Record(
            kind=self._resource.plural,
            name=value.name,
            uid=value.uid,
            version=0,
            spec={"record_address": metadata.annotations.get(_ADDRESS)},
            owners=(self._collection.as_owner(),) if self._is_ours(value) else (),
            deleted_at=metadata.deletion_timestamp.timestamp() if metadata.deletion_timestamp else None,
        )

    def _manifest(self, name: str, spec: Mapping[str, Any]) -> dict[str, Any]:
        """The record is the object's body. It has no say in which object that is."""
        body = {field: value for field, value in spec["record"].items() if field not in _OF_THE_RECORD}
        head = {"apiVersion": self._resource.api_version, "kind": self._resource.kind}
        place = {"name": name, "namespace": self._namespace} if self._namespace else {"name": name}
        metadata = _mapping(body, "metadata")
        marks = {
            "labels": {**_mapping(metadata, "labels"), COLLECTION_LABEL: self._label},
            "annotations": {**_mapping(metadata, "annotations"), _ADDRESS: spec["record_address"]},
        }
        for part, fixed in ((body, head), (metadata, place)):
            for field, wanted in fixed.items():
                if part.get(field, wanted) != wanted:
                    raise InvalidRecord(field, f'expected "{wanted}" or none, got {part[field]!a:.80}')
        for field in metadata.keys() - place.keys() - marks.keys():
            raise InvalidRecord("metadata", f"a record can set labels and annotations, but not {field!a:.80}")
        return {**body, **head, "metadata": {**place, **marks}}


def _is_copy(value: Object) -> bool:
    """Someone has made it from a child, with that one's label and address, under another name."""
    address = value.metadata.annotations.get(_ADDRESS)
    return address is not None and value.name != child_name(address.rpartition("/")[2])


def _mapping(data: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    if not isinstance(value := data.get(field) or {}, Mapping):
        raise InvalidRecord(field, f"expected a mapping, got a {type(value).__name__}")
    return value
