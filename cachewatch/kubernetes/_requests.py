"""Requests about single objects, as programs and reconcilers make them: where each goes, and what a refusal raises."""

import base64
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import msgspec

from cachewatch.base import (
    AlreadyExists,
    ConfigError,
    Conflict,
    FeedError,
    InvalidRecord,
    NeedsAttention,
    NotFound,
    StoreError,
    Unavailable,
    some_of,
    suggest,
)
from cachewatch.cache import at
from cachewatch.pipeline import Engine

from . import api
from ._feed import Watched
from ._kind import ObjectKind
from ._manifests import manifest_of
from ._object import Object
from ._source import Source
from .api import Resource, Verb

T = TypeVar("T")

_OBJECTS = ObjectKind("objects")


class EvictionRefused(StoreError):
    """A PodDisruptionBudget does not allow the eviction now. The Pod is untouched, and a later try may succeed."""


class Requests:
    """To the cluster of one source."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._client = source.shared.client

    @classmethod
    def of(cls, engine: Engine, source: str | None) -> Self:
        """To keep for one call only, since a reload may replace the source. Raises `ConfigError`."""
        return cls(choose_cluster({each.name: each for each in engine.sources if isinstance(each, Source)}, source))

    async def resource(self, name: str, api_version: str | None = None) -> Resource:
        """By any name that kubectl takes, or by a kind and its version."""
        group, _, version = (api_version or "").rpartition("/")
        try:
            return await self._client.resource(f"{name}.{version}.{group}" if api_version else name)
        except api.UnknownResource as error:
            problem = f"{self.source.name} has no kind {name} in {api_version}" if api_version else str(error)
            raise StoreError(problem) from error
        except FeedError as error:
            raise _public(error) from error

    def namespace(self, resource: Resource, given: str | None) -> str:
        return (given or self._client.namespace) if resource.namespaced else ""

    async def place(self, manifest: dict[str, Any], owner: Object | None) -> Resource:
        """Give a manifest its namespace, and its owner's reference."""
        resource = await self.resource(text_at(manifest, "kind"), text_at(manifest, "apiVersion"))
        metadata = manifest.setdefault("metadata", {})
        if not isinstance(metadata, dict):
            raise InvalidRecord("manifest.metadata", f"expected a mapping, got a {type(metadata).__name__}")
        if resource.name == "secrets":
            _spell_as_data(manifest)
        given = metadata.pop("namespace", None)
        if owner is not None and owner.namespace:
            if not resource.namespaced:
                problem = f"a {resource.kind} has no namespace, so it would never be deleted with a {owner.kind}"
                raise InvalidRecord("owner", f"{problem}; delete it in a finalizer")
            # The garbage collector would look for the owner in the wrong namespace, and delete the object.
            if (given := given or owner.namespace) != owner.namespace:
                raise InvalidRecord("owner", f"expected it in the object's namespace, but it is in {owner.namespace}")
        if resource.namespaced:
            metadata["namespace"] = self.namespace(resource, given)
        if owner is not None:
            if not owner.uid or (not owner.namespace and await self._is_namespaced(owner)):
                raise InvalidRecord("owner", "expected it as read from the cluster, with its uid and namespace")
            reference = {"apiVersion": owner.api_version, "kind": owner.kind, "name": owner.name, "uid": owner.uid}
            listed = metadata.get("ownerReferences") or []
            if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
                raise InvalidRecord("manifest.metadata.ownerReferences", "expected a list of mappings")
            others = [each for each in listed if each.get("uid") != owner.uid]
            metadata["ownerReferences"] = [*others, {**reference, "controller": True}]
        return resource

    async def call(self, verb: Verb, resource: Resource, namespace: str, name: str | None, **options: Any) -> Any:
        """It is sent once, unless the answer is that the credentials have expired."""
        try:
            return await self._client.call(verb, resource, namespace, name, **options)
        except FeedError as error:
            raise _public(error) from error
        except ValueError as error:  # as for a name that would lead to another path
            raise InvalidRecord("object", str(error)) from None

    def object(self, answer: dict[str, Any]) -> Object:
        answer["metadata"].pop("managedFields", None)
        answer["metadata"].setdefault("name", "")  # a review has none
        return _OBJECTS.decode(answer)

    def feed_name(self, resource: Resource, namespace: str) -> str | None:
        claims = self.source.shared.claims.get(resource.name, {})
        return claims.get(namespace) or claims.get(None)

    def watched(self, resource: Resource) -> list[Watched]:
        """The entries of `resources` that stand for it."""
        kind = self.source.shared.kinds.get(resource.name)
        return [] if kind is None else self.source.shared.entries_named(kind.names)

    def is_trimmed(self, resource: Resource) -> bool:
        """Whether the cache may hold only part of each object."""
        return any(each.metadata_only or each.transform for each in self.watched(resource))

    async def _is_namespaced(self, value: Object) -> bool:
        return (await self.resource(value.kind, value.api_version)).namespaced


def _spell_as_data(secret: dict[str, Any]) -> None:
    """The server never removes a key that was applied as `stringData`, and nothing that it stores compares equal."""
    texts, data = secret.get("stringData"), secret.get("data") or {}
    if isinstance(texts, dict) and isinstance(data, dict) and all(isinstance(each, str) for each in texts.values()):
        secret["data"] = data | {key: base64.b64encode(text.encode()).decode() for key, text in texts.items()}
        del secret["stringData"]


def choose_cluster(clusters: Mapping[str, T], source: str | None) -> T:
    """That of the source with this name, or else the only one."""
    if source is not None:
        if source not in clusters:
            raise ConfigError("source", f'"{source}" is not a Kubernetes source{suggest(source, clusters)}')
        return clusters[source]
    if not clusters:
        raise ConfigError("source", "writing to Kubernetes needs a Kubernetes source in this process's cache")
    if len(clusters) > 1:
        raise ConfigError("source", f"expected it to say which cluster is meant, of {some_of(sorted(clusters))}")
    return next(iter(clusters.values()))


def object_of(value: object, field: str) -> Object:
    if isinstance(value, Object):
        return value
    try:
        found = _OBJECTS.decode(manifest_of(value, field))
        if found.kind and found.api_version:
            return found
    except (KeyError, msgspec.ValidationError):
        pass
    raise InvalidRecord(field, "expected a Kubernetes object, with its apiVersion, kind and metadata.name")


def text_at(manifest: dict[str, Any], path: str) -> str:
    if not isinstance(value := at(manifest, path), str) or not value:
        raise InvalidRecord(f"manifest.{path}", f"expected text, got {value!r:.80}")
    return value


def _public(error: FeedError) -> StoreError:
    """Programs catch the same errors for records and for objects."""
    match error:
        case api.NotFound():
            return NotFound(str(error))
        case api.AlreadyExists():
            return AlreadyExists(str(error))
        case api.Conflict():
            return Conflict(str(error))
        case api.APIError() if "DisruptionBudget" in error.causes:
            return EvictionRefused(str(error))
        case api.Invalid() | api.APIError(code=413):
            return InvalidRecord("object", str(error))
        case api.APIError(code=500) if "failed to create typed patch object" in str(error):  # apply, against the schema
            return InvalidRecord("object", str(error))
        case NeedsAttention() | api.APIError(code=405 | 406 | 415):
            return StoreError(str(error))
    return Unavailable(str(error))
