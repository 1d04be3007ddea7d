"""What programs give the client, as plain data: mappings, `Object`s and instances of their own classes."""

from collections.abc import Mapping
from typing import Any

import msgspec

from cachewatch.base import InvalidRecord

from ._classes import type_of
from ._object import Object, ObjectKind

_OBJECTS = ObjectKind("objects")


def is_model(value: object) -> bool:
    return not isinstance(value, Object | Mapping) or hasattr(value, "to_dict")  # lightkube's generic ones are dicts


def plain(value: object, field: str) -> Any:
    """A copy, as JSON would have it."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_encodable))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRecord(field, f"expected what JSON can hold ({error})") from None


def manifest_of(value: object, field: str = "manifest") -> dict[str, Any]:
    if isinstance(value, Object):
        return value.decode()
    data: dict[str, Any] = plain(_encodable(value) if hasattr(value, "to_dict") else value, field)
    if not isinstance(data, dict):
        raise InvalidRecord(field, f"expected a Kubernetes object, got a {type(value).__name__}")
    if is_model(value):
        data = without_nulls(data)
        if not (data.get("kind") and data.get("apiVersion")):
            data["kind"], data["apiVersion"] = type_of(type(value))
    return data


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


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def with_changes(whole: Any, seen: Any, wanted: Any) -> Any:
    """`whole`, changed as `seen` was into `wanted`. `seen` is the part of it that a class has fields for."""
    if seen == wanted:
        return whole
    if isinstance(whole, dict) and isinstance(seen, dict) and isinstance(wanted, dict):
        changed = {key: item for key, item in wanted.items() if key not in seen or seen[key] != item}
        kept = {key: item for key, item in whole.items() if key in wanted or key not in seen}
        return kept | {key: with_changes(whole.get(key), seen.get(key), item) for key, item in changed.items()}
    if isinstance(whole, list) and isinstance(seen, list) and isinstance(wanted, list) and len(whole) == len(seen):
        if whole == seen:
            return wanted
        origins = [_origin(item, place, seen, wanted) for place, item in enumerate(wanted)]
        pairs = zip(origins, wanted, strict=True)
        return [item if at is None else with_changes(whole[at], seen[at], item) for at, item in pairs]
    return wanted


def _origin(item: Any, place: int, seen: list[Any], wanted: list[Any]) -> int | None:
    """Where an item of a list was: it is known by its value, else by its name, else by its place."""
    if seen[place : place + 1] == [item]:
        return place
    if item in seen:
        return seen.index(item)
    if isinstance(item, dict) and "name" in item:
        return next((at for at, each in enumerate(seen) if each.get("name") == item["name"]), None)
    return place if len(seen) == len(wanted) and seen[place] not in wanted else None


def _encodable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"it has a {type(value).__name__}")
