"""Browsing a source, a scope or a kind, and what an address stands for. People type these, so names will do."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from cachewatch.base import BadQuery, NotReady
from cachewatch.cache import (
    Level,
    Partition,
    Query,
    Selection,
    SourceState,
    Table,
    assess,
    hidden,
    narrowing,
    natural_order,
    selection_doubts,
    unseen,
)

from ._answers import Data, Look, Steps
from ._lists import entity_list
from ._overview import scope_tiles, source_tiles
from ._rows import clip, doubt_of, scope_label, shown_rows

_TROUBLED: tuple[Level, ...] = ("red", "yellow", "unknown")
#: In a scope's summary: the rows of a leading kind and of any other, and how many kinds.
_MANY_ROWS, _FEW_ROWS, _KINDS_SHOWN = 15, 5, 12
_MOST_CHOICES = 48
_NOTES_SHOWN = 5


class Place(NamedTuple):
    source: SourceState
    scope: str

    def describe(self) -> Data:
        return {"source": self.source.name, "scope": self.scope, "in": scope_label(self.source, self.scope)}


def tables_called(look: Look, kind: str | None) -> list[Table]:
    """Of the source that the address names. An alias may stand for kinds of several sources, or several groups."""
    tables = look.state.tables(None, look.text("source"))
    if kind is None:
        return tables
    exact = [table for table in tables if table.kind.name == kind]
    return exact or [table for table in tables if not table.kind.names.isdisjoint((kind, kind.lower()))]


def places_called(tables: Iterable[Table], scope: str) -> list[Place]:
    """Within a source, a scope's own identifier wins over another's name."""
    found = []
    for source in dict.fromkeys(table.source for table in tables):
        is_exact = source.scope_name(scope) or source.partitions_in(scope)
        found += [Place(source, each) for each in ([scope] if is_exact else sorted(source.scopes_called(scope)))]
    return found


def kind_title(table: Table) -> str:
    return table.kind.__display__.title or table.kind.name


def _notes(texts: Iterable[str]) -> list[str]:
    every = list(dict.fromkeys(texts))
    rest = [f"and {len(every) - _NOTES_SHOWN:,} more"] if len(every) > _NOTES_SHOWN else []
    return [*map(clip, every[:_NOTES_SHOWN]), *rest]


def caveats(look: Look, query: Query) -> Data:
    """The `doubt` about the feeds behind a selection, and `notes` on what it leaves out."""
    selection = Selection(look.state, query)
    notes = [*selection_doubts(selection), *unseen(selection.feeds_without_kind())]
    # No one looks for Nodes in a namespace, so a whole scope is narrowed only by the kinds that it has.
    held = [] if query.kinds else [each.table.kind.name for each in selection.partitions()]
    notes += narrowing(Selection(look.state, Query(held, query.source, query.scope)) if held else selection)
    return {"doubt": doubt_of(selection.feeds()), "notes": _notes(notes)}


def absence(look: Look, query: Query) -> Data:
    """That the cache lacks something proves that it does not exist only if there is no reason `why` it might."""
    try:
        selection = Selection(look.state, query)
        found = assess(look.state, selection)
        why = [*found.doubts, *(feed.describe() for feed in found.missing + found.lagging)]
        why += hidden(selection, refuse=False) if query.name else found.narrowed
    except BadQuery as error:
        why = [error.problem]
    except NotReady as error:
        why = [str(error)]
    return {"why": _notes(why)}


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
