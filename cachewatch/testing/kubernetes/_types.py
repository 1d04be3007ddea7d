"""What the fake serves: the built-in resources as a real server described them, and those that definitions add.

It says no with a `StatusError` where a real server would, and with `NotModelled` where it can't tell.
"""

import functools
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, TypeAlias

import attrs
import msgspec

from cachewatch.kubernetes.api import Resource
from cachewatch.server.kubernetes import SELECTABLE

Json: TypeAlias = dict[str, Any]

DEFINITIONS = "customresourcedefinitions.apiextensions.k8s.io"
_VERBS = ("create", "delete", "deletecollection", "get", "list", "patch", "update", "watch")
_REPLICAS = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}


class NotModelled(AssertionError):
    """`FakeKubernetes` was asked for something that it doesn't model. Test that part against a real server."""


@attrs.frozen(eq=False)
class Type:
    """One version of a resource."""

    resource: Resource
    #: Each named part of a built-in one has a `title`. Empty if the resource is not modelled.
    schema: Json
    #: With their settings, as a definition gives them.
    subresources: Json
    selectable: tuple[str, ...] = ()
    is_custom: bool = False
    #: Its objects would have to be converted from another version.
    needs_conversion: bool = False

    @property
    def name(self) -> str:
        return self.resource.name


@functools.cache
def _described() -> Any:
    return msgspec.json.decode(files(__package__).joinpath("built_in.json").read_bytes())


def server_version() -> Json:
    version = _described()["version"]
    return {**version, "gitVersion": f"v{version['major']}.{version['minor']}.0-fake"}


@functools.cache
def named_schema(name: str) -> Json:
    return _resolved(_described()["schemas"][name]) | {"title": name.rpartition(".")[2]}


def _resolved(schema: Json) -> Json:
    whole = (named_schema(schema["ref"]) if "ref" in schema else {}) | schema
    if "properties" in schema:
        whole["properties"] = {name: _resolved(each) for name, each in schema["properties"].items()}
    return whole | {key: _resolved(schema[key]) for key in ("items", "additionalProperties") if key in schema}


@functools.cache
def built_in_types() -> tuple[Type, ...]:
    def read(entry: Json) -> Type:
        resource = msgspec.convert(entry["resource"], Resource)
        schema = named_schema(entry["schema"]) if "schema" in entry else {}
        subresources = {name: _REPLICAS if name == "scale" else {} for name in entry.get("subresources", ())}
        return Type(resource, schema, subresources, SELECTABLE.get(resource.name, ()))

    return tuple(map(read, _described()["resources"]))


def defined_types(definition: Json) -> Iterator[Type]:
    spec, names = definition["spec"], definition["spec"]["names"]
    stored = next(each for each in spec["versions"] if each["storage"])
    head = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": named_schema("meta.v1.ObjectMeta"),
    }
    for version in sorted(spec["versions"], key=lambda each: each is not stored):
        resource = Resource(
            spec["group"],
            version["name"],
            names["plural"],
            names["kind"],
            namespaced=spec["scope"] == "Namespaced",
            singular=names["singular"],
            short_names=tuple(names.get("shortNames", ())),
            verbs=_VERBS,
            categories=tuple(names.get("categories", ())),
        )
        schema = version["schema"]["openAPIV3Schema"]
        own_rules = schema.get("properties", {}).get("metadata", {}).get("properties", {})
        metadata = head["metadata"] | {"properties": head["metadata"]["properties"] | own_rules}
        differs = spec["conversion"]["strategy"] != "None" or version["schema"] != stored["schema"]
        if version["served"]:
            yield Type(
                resource,
                schema | {"properties": schema.get("properties", {}) | head | {"metadata": metadata}},
                version.get("subresources", {}),
                tuple(each["jsonPath"].removeprefix(".") for each in version.get("selectableFields", ())),
                is_custom=True,
                needs_conversion=differs and version is not stored,
            )
