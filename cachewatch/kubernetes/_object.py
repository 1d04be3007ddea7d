"""The entity of every Kubernetes kind."""

from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeVar, overload

import msgspec

T = TypeVar("T")


class OwnerReference(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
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
_decode_plain = msgspec.json.Decoder().decode
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Object(msgspec.Struct, frozen=True, gc=False):
    """An API object, kept as JSON. The fields below cost nothing to read; all else is decoded when asked for.

    Whatever is decoded is a new copy, so changing it never alters the cache.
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
        return _decode_metadata(self.json).metadata

    @property
    def api_version(self) -> str:
        return _decode_head(self.json).api_version

    @property
    def kind(self) -> str:
        return _decode_head(self.json).kind

    @overload
    def decode(self) -> dict[str, Any]: ...
    @overload
    def decode(self, cls: type[T]) -> T: ...
    def decode(self, cls: Any = None) -> Any:
        """The object as plain data, or as `cls`: anything that msgspec decodes, or a class with `from_dict` or
        Pydantic's `model_validate`. Fields that `cls` lacks are skipped.
        """
        if cls is None:
            return _decode_plain(self.json)
        if build := getattr(cls, "from_dict", None) or getattr(cls, "model_validate", None):
            return build(_decode_plain(self.json))
        return _decoder(cls).decode(self.json)

    def __getitem__(self, field: str) -> Any:
        """One top-level field as plain data, such as `pod["status"]`."""
        return _decode_plain(_split(self.json)[field])

    __iter__ = None  # else Python would try self[0]

    def __contains__(self, field: str) -> bool:
        return field in _split(self.json)

    def get(self, field: str, default: Any = None) -> Any:
        raw = _split(self.json).get(field)
        return default if raw is None else _decode_plain(raw)

    def __repr__(self) -> str:  # never the body: it may be a Secret's
        return f"<{self.kind} {'/'.join(filter(None, [self.namespace, self.name]))} at {self.resource_version}>"

    def __rich_repr__(self) -> Any:
        return [(field, getattr(self, field)) for field in ("name", "namespace", "uid", "resource_version")]


@lru_cache(maxsize=256)
def _decoder(cls: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(cls)
