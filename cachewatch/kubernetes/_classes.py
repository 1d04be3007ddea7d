"""Which kind of object a program's own class stands for. No library of such classes is imported."""

import dataclasses
from functools import lru_cache
from typing import Any

import attrs
import msgspec

from cachewatch.base import BadQuery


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
