"""What several views tell of entities and lists: health, names, doubts and pages."""

import functools
import heapq
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from cachewatch.cache import (
    SLICE,
    FeedState,
    Health,
    Level,
    Partition,
    Row,
    SourceState,
    Table,
    at,
    cell_text,
    natural_order,
    row_doubt,
    served_row,
    unreadable,
)
from cachewatch.store import BOOKKEEPING_KINDS, JOB_KINDS

from ._answers import Data, Look, Steps

T = TypeVar("T")

WORST_FIRST: tuple[Level, ...] = ("red", "yellow", "unknown", "busy", "green", "plain")
ROWS_PER_PAGE = 50
JOB_WORDS = {
    "pending": "waiting",
    "working": "running",
    "success": "succeeded",
    "warning": "ended with warnings",
    "error": "failed",
    "cancelled": "cancelled",
}
_LONGEST_TEXT = 500
_TROUBLES_KEPT = 2

_share = functools.lru_cache(maxsize=4096)(Health)


def clip(text: str, most: int = _LONGEST_TEXT) -> str:
    """It keeps the end, where a unit has its number and an error its cause."""
    return text if len(text) <= most else f"{text[: most * 3 // 4]}…{text[-(most // 4) :]}"


def last_line(output: str) -> str:
    """That is where a command or a traceback says what went wrong."""
    return clip(output.strip().rpartition("\n")[2].strip(), 300)


def holds_jobs(source: SourceState) -> bool:
    return source.name == "store" and any(kind in source.tables for kind in JOB_KINDS)


def is_job(table: Table) -> bool:
    return table.kind.name in JOB_KINDS and holds_jobs(table.source)


def is_bookkeeping(table: Table) -> bool:
    """Whether its changes are only steps on the way to one that people want to hear of."""
    return table.kind.name in BOOKKEEPING_KINDS and holds_jobs(table.source)


def health_of(row: Row) -> Health:
    """As the commands have it. It is worked out once for each value."""
    if why := row_doubt(row):
        return unreadable(why)
    if row.health is None:
        row.health = health_of_value(row.partition.table, row.value)
    found: Health = row.health
    return found


def health_of_value(table: Table, value: object) -> Health:
    level, status, reason = table.kind.columns.rate(table.encoded(value))
    if is_job(table):
        status, reason = JOB_WORDS.get(status, status), last_line(reason)
    return _share(level, clip(status, 80), clip(reason))


def shown_rows(partition: Partition) -> list[Row]:
    """Without those of half a first snapshot."""
    hidden = {feed for feed in partition.feeds if not feed.shows(partition)}
    rows = list(partition.rows.values())
    return [row for row in rows if row.feed not in hidden] if hidden else rows


def shown_row(partition: Partition, name: str) -> Row | None:
    row = partition.rows.get(name)
    return row if row is not None and row.feed.shows(partition) else None


def chosen_level(look: Look) -> Level | None:
    """The one that the address narrows a list to."""
    return next((level for level in WORST_FIRST if level == look.text("show")), None)


def by_level(look: Look, partition: Partition, rows: list[Row] | None = None) -> Steps[dict[Level, list[Row]]]:
    """Every level, worst first, with its rows: in no order, unless they are given."""
    groups: dict[Level, list[Row]] = {level: [] for level in WORST_FIRST}
    rows, is_plain = shown_rows(partition) if rows is None else rows, not partition.table.source.has_bad_items()
    for position, row in enumerate(rows):
        known = row.health if is_plain else None
        groups[(known or health_of(row)).level].append(row)
        if (known is None or not position % SLICE) and look.is_due():
            yield
    return groups


class Tally(NamedTuple):
    counts: Counter[Level]
    #: The names of the first few that are red or yellow, worst first.
    troubled: list[str]


_tallies = weakref.WeakKeyDictionary[Partition, tuple[int, Tally]]()


def was_tallied(partition: Partition) -> bool:
    return partition in _tallies


def tally(look: Look, partition: Partition) -> Steps[Tally]:
    """It is kept until the partition changes."""
    is_sure = not partition.table.source.has_bad_items() and all(feed.shows(partition) for feed in partition.feeds)
    if is_sure and was_tallied(partition) and _tallies[partition][0] == partition.revision:
        return _tallies[partition][1]
    revision = partition.revision
    groups = yield from by_level(look, partition)
    worst = (heapq.nsmallest(_TROUBLES_KEPT, (row.name for row in groups[level])) for level in WORST_FIRST[:2])
    counts = Counter({level: len(rows) for level, rows in groups.items() if rows})
    found = Tally(counts, [name for names in worst for name in sorted(names, key=natural_order)][:_TROUBLES_KEPT])
    if is_sure:
        _tallies[partition] = revision, found
    return found


def colour_of(counts: Mapping[Level, int]) -> Level:
    """Of many entities together. A few that are on their way don't make the rest less healthy."""
    order: tuple[Level, ...] = ("red", "yellow", "unknown", "green", "busy")
    return next((level for level in order if counts.get(level)), "plain")


def doubt_of(feeds: Sequence[FeedState]) -> str | None:
    """The word for what rests on these feeds, unless all are live."""
    if any(not feed.readable for feed in feeds):
        return "incomplete"
    return "stale" if any(feed.status != "live" for feed in feeds) else None


def scope_label(source: SourceState, scope: str) -> str:
    """Models of one owner and name are told apart by the start of their UUIDs."""
    if not (name := source.scope_name(scope)):
        return clip(scope, 200)
    return clip(name, 200) + (f" ({scope[:8]})" if len(source.scopes_called(name)) > 1 else "")


def full_name(kind: str, name: str) -> str:
    """A bare number, as machines have, needs its kind beside it."""
    return f"{kind} {name}" if re.match(r"\d+(/|$)", name) else name


def job_title(action: str, subject: str, entity: Sequence[str] | None) -> str:
    """`entity` is the key that a trigger fired for."""
    if entity:
        _, kind, _, name = entity
        subject = full_name(kind, name)
    return clip(f"{action} for {subject}", 200)


def title_of(row: Row) -> str:
    """What people call it."""
    return title_of_value(row.partition.table, row.name, row.value)


def title_of_value(table: Table, name: str, value: object) -> str:
    if is_job(table):
        data = table.encoded(value)
        if (action := at(data, "spec.action")) and (subject := at(data, "spec.subject")):
            return job_title(action, subject, at(data, "spec.entity") or at(data, "spec.origin.entity"))
    return clip(name, 300)


def entity_row(row: Row, *, with_cells: bool = False, wide: bool = False) -> Data:
    """For the page's `entityTable`. The cells are its kind's, by heading; a message stands in for a reason."""
    table, scope, found = row.partition.table, row.partition.scope, health_of(row)
    item = {**row.key._asdict(), "in": scope_label(table.source, scope), "title": title_of(row), **found._asdict()}
    display = table.kind.__display__
    item |= {"marks": list(display.marks(row.value)), "time": display.time(row.value)}
    if with_cells:
        served = zip(table.kind.columns.columns, served_row(row, with_cells=True)["row"]["cells"], strict=True)
        cells = [
            (column.name, "" if cell in (None, "<none>") else clip(cell) if isinstance(cell, str) else cell)
            for column, cell in served
            if column.read is not None and (wide or not column.wide or column.name in display.wide)
        ]
        item["cells"] = [(heading, cell) for heading, cell in cells if heading != "Message"]
        item["reason"] = found.reason or cell_text(dict(cells).get("Message", ""))
        item["links"] = {
            heading: {"source": table.source.name, "kind": kind, "scope": scope if where is None else where}
            for heading, (kind, where) in display.links.items()
            if kind in table.source.tables
        }
    return item


def page_of(
    look: Look, items: Sequence[T], draw: Callable[[T], object], size: int = ROWS_PER_PAGE, parameter: str = "page"
) -> Data:
    """For the page's `pager`. A number past the end gives the last page, since lists shrink while they are shown."""
    text = look.text(parameter) or ""
    asked = int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 1
    page = max(1, min(asked, -(-len(items) // size)))
    shown = items[(page - 1) * size : page * size]
    return {"page": page, "size": size, "total": len(items), "items": [draw(item) for item in shown]}


def page_by_level(
    look: Look, groups: Mapping[Level, Sequence[T]], draw: Callable[[T], object], size: int = ROWS_PER_PAGE
) -> Data:
    """As `page_of`: worst first, or only the level that `show` names. Its `counts` are for the page's `levelChips`."""
    levels = (only,) if (only := chosen_level(look)) else WORST_FIRST
    items = [item for level in levels for item in groups.get(level, ())]
    return page_of(look, items, draw, size) | {"counts": {level: len(each) for level, each in groups.items() if each}}
