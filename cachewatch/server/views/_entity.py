"""One entity: its status, what it is tied to and every field; or why the address leads to none, or to several."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from cachewatch.base import CachewatchError, encode_json
from cachewatch.cache import Key, Query, Row, SourceState, Table, Tie, path_to

from ._answers import Data, Look, Steps
from ._browse import Place, absence, caveats, kind_title, places_called, tables_called
from ._lists import drawn, in_order, slices
from ._rows import (
    ROWS_PER_PAGE,
    WORST_FIRST,
    clip,
    entity_row,
    full_name,
    health_of,
    is_job,
    page_of,
    shown_row,
    shown_rows,
)
from ._timeline import timeline_of

if TYPE_CHECKING:
    from cachewatch.history import Past

_TIED_PER_PAGE = 25
_MOST_TIES = 100
_FIELDS_PER_PAGE = 200
#: In characters: of a value, and of the one that the address asks for whole.
_LONGEST_VALUE, _LONGEST_WHOLE = 2000, 200_000
_DEEPEST = 40
_EMPTY = ("null", '""', "{}", "[]")


async def entity(look: Look) -> Data:
    answer = await look.read(_look_up(look))
    if "absent" in answer and answer["key"]["name"] and look.engine.history is not None:
        past = look.served.past
        answer["gone"] = await past.in_thread(_departure, past, answer["key"], look.text("at"))
    return answer


def _look_up(look: Look) -> Steps[Data]:
    source, kind, scope, name = (look.text(part) for part in Key._fields)
    tables = tables_called(look, kind) if kind and name else []
    if tables and all(map(is_job, tables)) and look.served.job_views and not look.text("record"):
        return {"job": name}  # that view follows it from one kind of record to the other
    places = places_called(tables, scope) if scope else []
    if scope:
        near = [t.partitions.get(p.scope) for p in places for t in tables if t.source is p.source]
    else:
        near = [table.partitions.get("") for table in tables]
        if not any(near):
            near = [partition for table in tables for partition in table.partitions.values()]
    rows = [row for partition in near if partition and (row := shown_row(partition, name or ""))]
    # Of two scopes with one name, the one that has it may not be the one that was meant.
    if len(rows) > 1 or (rows and len(places) > 1):
        return {"choices": [entity_row(row) for row in rows[:ROWS_PER_PAGE]], "total": len(rows)}
    if rows:
        return (yield from _describe(look, rows[0]))
    key = {"source": source, "kind": kind, "scope": scope, "name": name, "in": scope}
    if len(places) == 1:
        key |= places[0].describe()
        tables = [table for table in tables if table.source is places[0].source]
    if len(tables) == 1:
        key |= {"source": tables[0].source.name, "kind": tables[0].kind.name, "kind_title": kind_title(tables[0])}
    if not (kind and name):
        return {"key": key, "title": name, "absent": {"why": ["the address needs a kind and a name"]}}
    absent = absence(look, Query(key["kind"], key["source"], key["scope"], name))
    return {"key": key, "title": full_name(key["kind"] or kind, name), "absent": absent}


def _departure(past: "Past", key: Data, until: str | None) -> Data | None:
    """When it was removed or went out of sight, and a moment at which it was still there."""
    try:
        query = Query(key["kind"], key["source"], key["scope"], key["name"])
        last = next(iter(past.changes(query, None, until, 1, True, None)), None)
    except CachewatchError:  # such as a kind that history leaves out: there is then no past to lead to
        return None
    if last is None or last.type not in ("removed", "forgotten"):
        return None
    time = last.time.timestamp()
    return {"key": last.key._asdict(), "type": last.type, "time": time, "after": last.after and last.after.timestamp()}


def _describe(look: Look, row: Row) -> Steps[Data]:
    table, scope = row.partition.table, row.partition.scope
    found = entity_row(row, with_cells=True, wide=True)
    answer = {
        "entity": found | {"kind_title": kind_title(table)},
        "title": full_name(table.kind.name, found["title"]),
        "timeline": timeline_of(row.key),
        **caveats(look, Query(table.kind.name, table.source.name, scope, row.name)),
    }
    if found["status"] == "unreadable":
        answer["notes"] = ["What follows is its last value that could be read."]
    if (data := table.encoded(row.value)) is None:
        return answer | {"ties": [], "fields": None}
    return answer | {"ties": (yield from _ties(look, row)), "fields": (yield from _fields(look, data))}


def _ties(look: Look, row: Row) -> Steps[list[Data]]:
    """For each title: a page of entities, those that the cache lacks, and whether their kind is watched at all."""
    source, scope = row.partition.table.source, row.partition.scope
    by_title: dict[str, list[Tie]] = {}
    for tie in islice(row.partition.table.kind.__display__.ties(row.value), _MOST_TIES):
        by_title.setdefault(tie.title, []).append(tie)
    lists = []
    for title, ties in by_title.items():
        rows: dict[object, Row] = {}
        lacking = []
        for tie in ties:
            if not (found := (yield from _follow(look, Place(source, scope), tie))) and tie.name:
                lacking.append(clip(tie.label or tie.name, 300))
            # Two resources may serve the same object.
            rows |= {(each.name, each.partition.table.kind.identity(each.value) or each.key): each for each in found}
        parameter = f"{title.lower()}_page"
        page = page_of(
            look, (yield from _arranged(look, list(rows.values()))), lambda each: each, _TIED_PER_PAGE, parameter
        )
        page["items"] = yield from drawn(look, page["items"])
        is_watched = any(_tables(source, tie) for tie in ties)
        lists.append(
            {
                "title": title,
                "parameter": parameter,
                "lacking": lacking,
                "is_watched": is_watched,
                "is_open": not ties[0].kinds,
                **page,
            }
        )
    return lists


def _tables(source: SourceState, tie: Tie) -> list[Table]:
    return [table for name, table in sorted(source.tables.items()) if not tie.kinds or name in tie.kinds]


def _follow(look: Look, place: Place, tie: Tie) -> Steps[list[Row]]:
    found: list[Row] = []
    for table in _tables(place.source, tie):
        for scope in list(table.partitions) if tie.scopes is None else dict.fromkeys(tie.scopes or [place.scope]):
            if (partition := table.partitions.get(scope)) is None:
                continue
            rows = shown_rows(partition) if tie.name is None else [*filter(None, [shown_row(partition, tie.name)])]
            for part in slices(rows):
                found += part if tie.test is None else [row for row in part if tie.test(row.value)]
                if look.is_due():
                    yield
    return found


def _arranged(look: Look, rows: list[Row]) -> Steps[list[Row]]:
    """The latest first if their kind says so; else the worst, and then by name."""
    names = yield from in_order(look, [row.name for row in rows])
    positions = {name: position for position, name in enumerate(names)}
    keys: dict[Row, float] = {}
    for row in rows:
        if (display := row.partition.table.kind.__display__).by_time:
            keys[row] = -(display.time(row.value) or 0)
        else:
            keys[row] = WORST_FIRST.index(health_of(row).level) * len(rows) + positions[row.name]
        if look.is_due():
            yield
    return sorted(rows, key=keys.__getitem__)


def _leaves(data: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each with its path, as `where` takes it. Numbers become text here, since a browser would round large ones."""
    if data and isinstance(data, dict) and depth < _DEEPEST:
        for name, inner in data.items():
            yield from _leaves(inner, path_to(path, str(name)), depth + 1)
    elif data and isinstance(data, list | tuple) and depth < _DEEPEST:
        for position, inner in enumerate(data):
            yield from _leaves(inner, f"{path}[{position}]", depth + 1)
    else:
        yield clip(path or "value", 300), data if data and isinstance(data, str) else encode_json(data).decode()


def _fields(look: Look, data: Any) -> Steps[Data]:
    shown, empty, with_empty = [], 0, look.text("unset") is not None
    for path, text in _leaves(data):
        empty += text in _EMPTY
        if with_empty or text not in _EMPTY:
            shown.append((path, text))
        if look.is_due():
            yield
    whole = next((field for field in shown if field[0] == look.text("whole")), None)

    def draw(field: tuple[str, str]) -> Data:
        (path, text), most = field, _LONGEST_WHOLE if field is whole else _LONGEST_VALUE
        return {"path": path, "text": text[:most], "rest": max(0, len(text) - most), "is_whole": field is whole}

    return page_of(look, shown, draw, _FIELDS_PER_PAGE) | {"empty": empty}
