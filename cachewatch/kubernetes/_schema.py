"""Reads the schema of one kind from the server's OpenAPI v3 document."""

from __future__ import annotations

import sys
from typing import Any

import msgspec
import trio

from cachewatch.cache import Node, Schema, as_text

from .api import Client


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
