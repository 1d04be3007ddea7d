"""Asks the server about one kind: its OpenAPI v3 schema, and the columns and selectors of its definition."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import trio

from cachewatch.base import FeedError, NeedsAttention
from cachewatch.cache import Node, Schema, as_text

from .api import APIError, Client, NotFound, Resource
from .columns import BUILT_IN, CREATED, PrinterColumn

_DEFINITIONS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition")
_AS_TABLE = {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}
#: How the server describes a column whose definition has no description.
_PATH_FOLLOWS = "Custom resource definition column (in JSONPath format): "
_PATIENCE = 5
_LARGEST_TABLE = 2**22


class _Type(msgspec.Struct, rename="camel"):
    """Descriptions, which are most of the document, are never decoded."""

    ref: str = msgspec.field(default="", name="$ref")
    all_of: list[_Type] = []
    one_of: list[msgspec.Raw] = []
    type: str = ""
    properties: dict[str, _Type] = {}
    additional_properties: _Type | bool = False
    items: _Type | None = None
    enum: list[Any] = []
    preserves: bool = msgspec.field(default=False, name="x-kubernetes-preserve-unknown-fields")
    kinds: list[dict[str, str]] = msgspec.field(default=[], name="x-kubernetes-group-version-kind")


class _Components(msgspec.Struct):
    schemas: dict[str, _Type]


class _Document(msgspec.Struct):
    components: _Components


async def fetch_schema(client: Client, api_version: str, kind: str) -> Schema | None:
    path = f"/openapi/v3/{'apis' if '/' in api_version else 'api'}/{api_version}"
    async with client.stream(f"read the schema of {kind}", path, {"Accept": "application/json"}) as response:
        document = await response.read()
    return await trio.to_thread.run_sync(read_schema, document, api_version, kind)


def read_schema(document: bytes, api_version: str, kind: str) -> Schema | None:
    types = msgspec.json.decode(document, type=_Document).components.schemas
    group, _, version = api_version.rpartition("/")
    for each in types.values():
        if {"group": group, "version": version, "kind": kind} in each.kinds:
            builder = _Builder(types)
            root = builder.add(each)
            return Schema(tuple(builder.nodes), root)
    return None


class _Builder:
    """Keeps only the types that one kind reaches, and each shape once."""

    def __init__(self, types: dict[str, _Type]) -> None:
        self.nodes: list[Node] = []
        self._types = types
        self._places: dict[str | bytes, int] = {}

    def add(self, declared: _Type) -> int:
        ref = next(filter(None, (each.ref for each in (declared, *declared.all_of))), "")
        if ref and not declared.enum:
            return self._named(ref.rpartition("/")[2])
        node = self._node(declared)
        place = self._places.setdefault(msgspec.json.encode(node), len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(node)
        return place

    def _named(self, name: str) -> int:
        if name not in self._places:
            place = self._places[name] = len(self.nodes)
            self.nodes.append(Node())  # it may hold itself
            self.nodes[place] = self._node(self._types.get(name, _Type()))
        return self._places[name]

    def _node(self, declared: _Type) -> Node:
        more = declared.additional_properties
        if declared.items is not None:
            return Node(items=self.add(declared.items))
        if declared.enum or declared.type == "boolean":
            return Node(choices=tuple(map(as_text, declared.enum or (True, False))))
        fields = {sys.intern(name): self.add(each) for name, each in declared.properties.items()}
        if isinstance(more, _Type):
            return Node(fields or None, values=self.add(more))
        is_vague = not fields and (declared.type in ("object", "array") or not (declared.type or declared.one_of))
        return Node(fields or None, open=declared.preserves or more or is_vague)


class Definition(NamedTuple):
    columns: tuple[PrinterColumn, ...] = ()
    #: The fields that a selector may name; None if they could not be learnt.
    selectable: tuple[str, ...] | None = None


async def learn_definition(client: Client, resource: Resource, namespace: str | None) -> Definition:
    """Empty if it has none, or that can't be had: that is no reason to do without its objects."""
    if "." not in resource.group or resource.name in BUILT_IN:
        return Definition()
    with trio.move_on_after(_PATIENCE), suppress(FeedError, ValueError, LookupError, TypeError, AttributeError):
        try:
            return _defined(await client.call("get", _DEFINITIONS, name=resource.name), resource.version)
        except NotFound:
            pass
        except (APIError, NeedsAttention):  # few readers may read definitions
            return Definition(await _described(client, resource, namespace))
    return Definition()


def _defined(definition: Any, version: str) -> Definition:
    served = {each["name"]: each for each in definition["spec"]["versions"]}[version]
    listed = served.get("additionalPrinterColumns")
    found = (PrinterColumn(it["name"], it["type"], it["jsonPath"], it.get("priority", 0)) for it in listed or ())
    selectable = tuple(str(each["jsonPath"]).removeprefix(".") for each in served.get("selectableFields", ()))
    return Definition(tuple(found) or (PrinterColumn("Age", "date", f".{CREATED}"),), selectable)


async def _described(client: Client, resource: Resource, namespace: str | None) -> tuple[PrinterColumn, ...]:
    """From the server's own Table, which anyone may have who may list. It gives away most paths."""
    params: dict[str, str | int] = {"limit": 1, "includeObject": "None"}
    async with client.stream(f"list {resource.name}", resource.path(namespace), _AS_TABLE, params=params) as response:
        definitions = msgspec.json.decode(await response.read(_LARGEST_TABLE))["columnDefinitions"]

    def path(column: Any) -> str:
        _, marked, found = str(column["description"]).partition(_PATH_FOLLOWS)
        return found if marked else f".{CREATED}" * ((column["name"], column["type"]) == ("Age", "date"))

    return tuple(PrinterColumn(it["name"], it["type"], path(it), it["priority"]) for it in definitions[1:])
