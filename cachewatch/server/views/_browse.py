"""A source, one of its scopes, or one kind in either."""

import math

from cachewatch.cache import Level, Partition, Query, Table, natural_order

from ._answers import Data, Look, Steps
from ._lists import entity_list
from ._overview import scope_tiles, source_tiles
from ._places import Place, absence, caveats, kind_title, places_called, tables_called
from ._rows import scope_label, shown_rows

_TROUBLED: tuple[Level, ...] = ("red", "yellow", "unknown")
#: In a scope's summary: the rows of a leading kind and of any other, and how many kinds.
_MANY_ROWS, _FEW_ROWS, _KINDS_SHOWN = 15, 5, 12
_MOST_CHOICES = 48


def browse(look: Look) -> Steps[Data]:
    source, kind, scope = look.text("source"), look.text("kind"), look.query.one("scope")
    tables = tables_called(look, kind)
    if scope is not None and tables:
        places = places_called(tables, scope)
        if len(places) == 1:
            return (
                yield from _scope(
                    look, places[0], [each for each in tables if kind and each.source is places[0].source]
                )
            )
        if places:
            return {"choices": (yield from scope_tiles(look, places[:_MOST_CHOICES]))}
    elif kind and tables:
        return (yield from _kind(look, tables, Query(kind, source)))
    elif source and tables:
        return (yield from source_tiles(look, look.state.sources_named(source)))
    return {"absent": absence(look, Query(kind, source, scope))}


def _kind(look: Look, tables: list[Table], query: Query) -> Steps[Data]:
    partitions = [partition for table in tables for partition in table.partitions.values()]
    partitions.sort(key=lambda each: natural_order(scope_label(each.table.source, each.scope)))
    return {
        "title": " and ".join(dict.fromkeys(map(kind_title, tables))),
        **caveats(look, Query([table.kind.name for table in tables], query.source)),
        "with_scope": len(tables) > 1 or any(partition.scope for partition in partitions),
        "list": (yield from entity_list(look, partitions)),
    }


def _rank(partition: Partition) -> tuple[float, str]:
    kind = partition.table.kind
    return math.inf if kind.__display__.rank is None else kind.__display__.rank, kind.name


def _scope(look: Look, place: Place, tables: list[Table]) -> Steps[Data]:
    """With `tables`, the list of that kind; with `list=attention`, all that is in trouble; else a summary."""
    source, scope = place
    every = sorted(source.partitions_in(scope), key=_rank)
    partitions = [each for each in every if not each.table.kind.owns_scope]
    owners = [row.key._asdict() for each in every if each.table.kind.owns_scope for row in shown_rows(each)]
    tabs = [
        {"kind": each.table.kind.name, "title": kind_title(each.table), "total": total}
        for each in partitions
        if (total := len(shown_rows(each)))
    ]
    answer = {
        **place.describe(),
        **caveats(look, Query([table.kind.name for table in tables], source.name, scope)),
        "kind": tables[0].kind.name if tables else None,
        "owner": owners[0] if owners else None,
        "tabs": tabs,
    }
    [tile] = yield from scope_tiles(look, [place])
    answer |= {"level": tile["level"], "notes": answer["notes"] or [*filter(None, [tile.get("note")])]}
    if tables:
        return answer | {"list": (yield from entity_list(look, [each for each in every if each.table in tables]))}
    if look.text("list") == "attention":
        return answer | {"list": (yield from entity_list(look, partitions, _TROUBLED))}
    sections = []
    for partition in partitions[:_KINDS_SHOWN]:
        most = _FEW_ROWS if partition.table.kind.__display__.rank is None else _MANY_ROWS
        if (shown := (yield from entity_list(look, [partition], first=most)))["total"]:
            sections.append({"kind": partition.table.kind.name, "title": kind_title(partition.table), **shown})
    attention = yield from entity_list(look, partitions, _TROUBLED, first=_MANY_ROWS)
    return answer | {"attention": attention, "sections": sections}
