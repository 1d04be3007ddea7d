"""The entity of every Kubernetes resource."""

from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeVar, overload

import msgspec

T = TypeVar("T")

_decode_plain = msgspec.json.Decoder().decode
#: The fields of a JSON object, each undecoded.
split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class OwnerReference(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """An entry of `metadata.ownerReferences`."""

    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False
    block_owner_deletion: bool = False


class Metadata(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """An object's `metadata`, typed."""

    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generate_name: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[OwnerReference, ...] = ()

    def __repr__(self) -> str:  # a Secret's annotations may repeat its data
        return f"<Metadata of {self.namespace}/{self.name}>"


class _WithMetadata(msgspec.Struct):
    metadata: Metadata


class _Head(msgspec.Struct, rename="camel"):
    api_version: str = ""
    kind: str = ""


_decode_metadata = msgspec.json.Decoder(_WithMetadata).decode
_decode_head = msgspec.json.Decoder(_Head).decode


class Object(msgspec.Struct, frozen=True, gc=False):
    """An API object, kept as JSON. The attributes below cost nothing to read; all else is decoded when asked for.

    `pod["spec"]` gives one top-level field as plain data, and `"data" in secret` tests for one. Whatever is decoded is
    a new copy, so changing it never alters the cache.

    Attributes:
        name: Its name.
        namespace: Its namespace, or "".
        uid: Tells it from other objects that had this name.
        resource_version: The cluster's version of it.
        labels: Its labels.
        json: The whole object.
    """

    name: str
    #: Empty for a resource that has no namespaces.
    namespace: str
    uid: str
    resource_version: str
    labels: Mapping[str, str]
    #: The whole object, with its `apiVersion` and `kind`.
    json: bytes

    @property
    def metadata(self) -> Metadata:
        """Its `metadata`, typed."""
        return _decode_metadata(self.json).metadata

    @property
    def api_version(self) -> str:
        """Such as "apps/v1"."""
        return _decode_head(self.json).api_version

    @property
    def kind(self) -> str:
        """Such as "Deployment"."""
        return _decode_head(self.json).kind

    @overload
    def decode(self) -> dict[str, Any]: ...
    @overload
    def decode(self, cls: type[T]) -> T: ...
    def decode(self, cls: Any = None) -> Any:
        """The object as plain data, or as `cls`.

        That may be a msgspec struct, dataclass, attrs class or `TypedDict`; a Pydantic model; or a class with
        `from_dict`, such as lightkube's. Its fields must have the API's names (`nodeName`) or map to them, as `class
        Spec(msgspec.Struct, rename="camel")` does. Fields that it lacks are skipped.
        """
        if cls is None:
            return _decode_plain(self.json)
        if build := getattr(cls, "from_dict", None) or getattr(cls, "model_validate", None):
            return build(_decode_plain(self.json))
        return _decoder(cls).decode(self.json)

    def __getitem__(self, field: str) -> Any:
        """One top-level field as plain data, such as `pod["status"]`."""
        return _decode_plain(split_fields(self.json)[field])

    __iter__ = None  # else Python would try self[0]

    def __contains__(self, field: str) -> bool:
        return field in split_fields(self.json)

    def get(self, field: str, default: Any = None) -> Any:
        """One top-level field as plain data, or `default`."""
        raw = split_fields(self.json).get(field)
        return default if raw is None else _decode_plain(raw)

    def __repr__(self) -> str:  # never the body: it may be a Secret's
        return f"<{self.kind} {'/'.join(filter(None, [self.namespace, self.name]))} at {self.resource_version}>"

    def __rich_repr__(self) -> Any:
        return [(field, getattr(self, field)) for field in ("name", "namespace", "uid", "resource_version")]


@lru_cache(maxsize=256)
def _decoder(cls: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(cls)


def version_number(version: str | None) -> int | None:
    """Versions are etcd's revisions, except in some extension servers."""
    return int(version) if version and version.isdecimal() and len(version) < 40 else None
