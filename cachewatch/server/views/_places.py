"""What an address stands for, and what can be said when it stands for nothing. People type these, so names will do."""

from collections.abc import Iterable
from typing import NamedTuple

from cachewatch.base import BadQuery, NotReady
from cachewatch.cache import Query, Selection, SourceState, Table, assess, hidden, narrowing, selection_doubts, unseen

from ._answers import Data, Look
from ._rows import clip, doubt_of, scope_label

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
