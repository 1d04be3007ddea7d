"""Entities as `/v1/entities` gives them, with the cells and health of their kinds' tables on request."""

from collections.abc import Iterable
from typing import Any

import msgspec

from ._certainty import key_doubt
from ._tables import Row, Table


def served_entity(table: Table, scope: str, name: str, value: object, *, plain: bool = False) -> dict[str, Any]:
    """Redacted. Unless `plain`, its value is JSON already."""
    value = table.redacted(value)
    try:
        text = table.kind.to_json(value)
        value = msgspec.json.decode(text) if plain else msgspec.Raw(text)
    except UnicodeEncodeError:  # half a surrogate pair
        value = table.kind.encode(value)
    return {
        "source": table.source.name,
        "kind": table.kind.name,
        "scope": scope,
        "scope_name": table.source.scope_name(scope) or scope,
        "name": name,
        "value": value,
    }


def served_row(row: Row, *, with_cells: bool = False, plain: bool = False) -> dict[str, Any]:
    table, scope = row.partition.table, row.partition.scope
    item = served_entity(table, scope, row.name, row.value, plain=plain)
    if with_cells:
        # What is held of an entity that can no longer be decoded says nothing of its health.
        feeds = (*table.source.feeds_of_scope(None), *table.source.feeds_of_scope(scope))
        doubt = None if row.feed.retired else key_doubt(table, scope, row.name, feeds)
        try:
            data = item["value"] if plain else table.kind.encode(table.redacted(row.value))
        except RecursionError:
            data, doubt = None, "it is nested too deeply"
        item["row"] = table.kind.columns.row(row.name, data, doubt)
    return item


def layouts(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """The columns of each source's kind among the rows."""
    tables = dict.fromkeys(row.partition.table for row in rows)
    return [{"source": each.source.name, "kind": each.kind.name, **each.kind.columns.describe()} for each in tables]
