"""Records as objects of the custom resource in `config/crds.yaml`. This is a stored format."""

import hashlib
import re
from datetime import datetime
from typing import Any

import msgspec

from cachewatch.kubernetes._resources import Resource

from .._checks import KIND_LABEL
from .._errors import StoreError
from .._record import Owner, Record, frozen

RECORDS = Resource("cachewatch.dev", "v1", "records", "Record")


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    uid: str
    resource_version: str
    labels: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    deletion_timestamp: datetime | None = None


class _Header(msgspec.Struct, rename="camel"):
    kind: str
    name: str
    generation: int
    created_at: float
    owners: tuple[Owner, ...] = ()


class _Object(msgspec.Struct):
    metadata: _Metadata
    record: _Header
    spec: dict[str, Any] = {}
    status: dict[str, Any] = {}


def object_name(kind: str, name: str) -> str:
    """Valid in Kubernetes whatever the record's name, and as much like it as can be."""
    digest = hashlib.sha256(f"{kind}/{name}".encode()).hexdigest()[:32]
    return "-".join([kind, *re.findall("[a-z0-9]+", name[:60].lower()), digest])


def object_of(record: Record) -> dict[str, Any]:
    metadata = {
        "name": object_name(record.kind, record.name),
        "labels": {**record.labels, KIND_LABEL: record.kind},
        "finalizers": record.finalizers,
        "ownerReferences": [_reference(owner) for owner in record.owners],
        "managedFields": [{}],  # turns their tracking off: they would outweigh the record
    }
    if record.uid:
        metadata |= {"uid": record.uid, "resourceVersion": str(record.version)}
    return {
        "apiVersion": RECORDS.api_version,
        "kind": RECORDS.kind,
        "metadata": metadata,
        "record": _Header(record.kind, record.name, record.generation, record.created_at, record.owners),
        "spec": record.spec,
        "status": record.status,
    }


def record_of(data: Any) -> Record | None:
    """None for an object that is not where its record would be, such as a copy made by hand."""
    try:
        found = msgspec.convert(data, _Object)
        metadata, header, version = found.metadata, found.record, int(found.metadata.resource_version)
    except ValueError as error:
        raise StoreError(f"the cluster holds a record that can't be read: {error}") from None
    if metadata.name != object_name(header.kind, header.name):
        return None
    record = Record(
        kind=header.kind,
        name=header.name,
        uid=metadata.uid,
        version=version,
        generation=header.generation,
        labels={key: value for key, value in metadata.labels.items() if key != KIND_LABEL},
        spec=found.spec,
        status=found.status,
        owners=header.owners,
        finalizers=metadata.finalizers,
        created_at=header.created_at,
        deleted_at=metadata.deletion_timestamp.timestamp() if metadata.deletion_timestamp else None,
    )
    return frozen(record)


def _reference(owner: Owner) -> dict[str, Any]:
    return {
        "apiVersion": RECORDS.api_version,
        "kind": RECORDS.kind,
        "name": object_name(owner.kind, owner.name),
        "uid": owner.uid,
        "controller": owner.controller,
    }
