"""A resource's columns: the built-in ones, or the printer columns of its CustomResourceDefinition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import trio

from cachewatch.base import BadQuery, FeedError, NeedsAttention
from cachewatch.cache import Cell, Column, Columns, as_text, parse_path, since, values_at

from ..api import APIError, Client, NotFound, Resource
from ._built_in import AGE, BUILT_IN, CREATED, table
from ._cells import UNKNOWN
from ._health import general_health

_DEFINITIONS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition")
_AS_TABLE = {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}
#: How the server describes a column whose definition has no description.
_PATH_FOLLOWS = "Custom resource definition column (in JSONPath format): "
_PATIENCE = 5
_LARGEST_TABLE = 2**22
_CLASSES: dict[str, tuple[type, ...]] = {"integer": (int, float), "number": (int, float), "boolean": (bool,)}


class PrinterColumn(NamedTuple):
    name: str
    type: str
    #: Empty if it could not be learnt.
    path: str
    priority: int = 0


class Definition(NamedTuple):
    columns: tuple[PrinterColumn, ...] = ()
    #: The fields that a selector may name; None if they could not be learnt.
    selectable: tuple[str, ...] | None = None


def columns_of(name: str, printer_columns: Sequence[PrinterColumn], *, metadata_only: bool) -> Columns:
    if metadata_only:
        return table(AGE)
    if printer_columns:
        return table(*map(_column, printer_columns))
    return BUILT_IN.get(name) or table(Column("Status", lambda data: general_health(data).status, is_status=True), AGE)


def _column(column: PrinterColumn) -> Column:
    try:
        path = parse_path(column.path)
    except BadQuery:
        return Column(column.name, lambda data: UNKNOWN, column.type, column.priority > 0)
    return Column(column.name, lambda data: _cell(column.type, values_at(data, path)), column.type, column.priority > 0)


def _cell(kind: str, found: list[Any]) -> Cell:
    """The first value, and nothing if that is not of the column's type."""
    value = found[0] if found else None
    if value is None or kind == "string":
        return value if value is None else as_text(value)
    if kind == "date":
        return since(value) if isinstance(value, str) else None
    return None if type(value) not in _CLASSES.get(kind, ()) else int(value) if kind == "integer" else value


async def learn_definition(client: Client, resource: Resource, namespace: str | None) -> Definition:
    """Empty if it has none, or that can't be had: that is no reason to do without its objects."""
    if "." not in resource.group or resource.name in BUILT_IN:
        return Definition()
    with trio.move_on_after(_PATIENCE):
        try:
            try:
                return _defined(await client.call("get", _DEFINITIONS, name=resource.name), resource.version)
            except NotFound:
                return Definition()
            except (APIError, NeedsAttention):  # few readers may read definitions
                return Definition(await _described(client, resource, namespace))
        except (FeedError, ValueError, LookupError, TypeError, AttributeError):
            return Definition()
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
