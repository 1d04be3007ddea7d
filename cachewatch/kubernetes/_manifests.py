"""Programs' own classes and mappings: the kind that each stands for, and its plain data.

No library of such classes is imported.
"""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import attrs
import msgspec

from cachewatch.base import BadQuery, InvalidRecord

from ._object import Object


def type_of(cls: type) -> tuple[str, str]:
    """The `kind` and `apiVersion` of a class. Raises `BadQuery` if it doesn't tell them."""
    if (found := told_type(cls)) is None:
        cure = 'give it defaults such as `apiVersion: str = "apps/v1"` and `kind: str = "Deployment"`'
        raise BadQuery("kind", f"the class {cls.__name__} does not say which Kubernetes kind it is; {cure}")
    return found


@lru_cache(maxsize=1024)
def told_type(cls: type) -> tuple[str, str] | None:
    if (info := getattr(cls, "_api_info", None)) is not None:  # a resource of lightkube
        return info.resource.kind, info.resource.api_version
    defaults, holder = _defaults(cls), cls
    if {"apiVersion", "kind"} <= defaults.keys() and any(c.__module__.startswith("lightkube.") for c in cls.__mro__):
        holder = cls(**defaults)  # its models set the two only on an instance
        defaults = {}
    kind, *versions = (
        defaults.get(name, getattr(holder, name, None)) for name in ("kind", "apiVersion", "api_version")
    )
    version = next((each for each in versions if each and isinstance(each, str)), None)
    return (kind, version) if kind and isinstance(kind, str) and version else None


def top_fields(cls: type) -> set[str] | None:
    """The fields that it takes from an object, by the API's names; None if it may take any."""
    if issubclass(cls, msgspec.Struct):
        names = set(cls.__struct_encode_fields__)
    elif (fields := getattr(cls, "model_fields", None)) is not None:
        names = {field.alias or name for name, field in fields.items()}
    else:
        names = set(_defaults(cls))
    return names - {"apiVersion", "api_version", "kind"} if names else None


def _defaults(cls: type) -> dict[str, Any]:
    """Its fields, each with its default if that is text."""
    found: dict[str, Any]
    if issubclass(cls, msgspec.Struct):
        names, given = cls.__struct_fields__, cls.__struct_defaults__
        found = dict.fromkeys(names) | dict(zip(reversed(names), reversed(given), strict=False))
    elif attrs.has(cls):
        found = {field.name: field.default for field in attrs.fields(cls)}
    elif dataclasses.is_dataclass(cls):
        found = {field.name: field.default for field in dataclasses.fields(cls)}
    else:  # Pydantic
        found = {name: field.default for name, field in getattr(cls, "model_fields", {}).items()}
    return {name: default if isinstance(default, str) else None for name, default in found.items()}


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
