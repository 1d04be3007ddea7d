"""One page of entities out of very many: worst first, then by name, and each under the one that it belongs to."""

import bisect
import heapq
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from cachewatch.cache import SLICE, Level, Partition, Row, natural_order

from ._answers import Data, Look, Steps
from ._rows import ROWS_PER_PAGE, WORST_FIRST, by_level, chosen_level, entity_row, health_of, page_of, shown_rows, tally

T = TypeVar("T")

_orders = weakref.WeakKeyDictionary[Partition, list[str]]()


def slices(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + SLICE] for start in range(0, len(items), SLICE))


def in_order(look: Look, items: Sequence[T], key: Callable[[Any], Any] = natural_order) -> Steps[list[T]]:
    """Sorted in slices; by default as people count, so that web/2 comes before web/10."""
    runs = []
    for part in slices(items):
        runs.append(sorted(part, key=key))
        if look.is_due():
            yield
    ordered = []
    for item in heapq.merge(*runs, key=key) if len(runs) != 1 else runs[0]:
        ordered.append(item)
        if not len(ordered) % SLICE and look.is_due():
            yield
    return ordered


def _ordered_rows(look: Look, partition: Partition) -> Steps[list[Row]]:
    """The order is kept for the next time, when few names will have come or gone."""
    rows, kept = {row.name: row for row in shown_rows(partition)}, _orders.get(partition, [])
    yield
    names = [name for name in kept if name in rows]
    new = list(rows.keys() - names) if len(names) < len(rows) else []
    if len(new) * 20 > len(names):
        names = yield from in_order(look, list(rows))
    else:
        for name in new:
            bisect.insort(names, name, key=natural_order)
            if look.is_due():
                yield
    _orders[partition] = names
    yield
    return [rows[name] for name in names]


def _nested(look: Look, partition: Partition) -> Steps[tuple[list[Row], set[str]]]:
    """With the names of those that stand under another. A family goes where its worst member would."""
    rows, under = (yield from _ordered_rows(look, partition)), partition.table.kind.__display__.under
    if under is None:
        return [row for group in (yield from by_level(look, partition, rows)).values() for row in group], set()
    heads: list[Row] = []
    members = defaultdict[str, list[Row]](list)
    for part in slices(rows):
        for row in part:
            head = partition.rows.get(under(row.value) or "")
            (heads if head is None or under(head.value) else members[head.name]).append(row)
        if look.is_due():
            yield
    ranked: dict[Level, list[Row]] = {level: [] for level in WORST_FIRST}
    nested = {row.name for family in members.values() for row in family}
    for part in slices(heads):
        for row in part:
            family = (row, *members.pop(row.name, ()))
            levels = {health_of(each).level for each in family}
            ranked[levels.pop() if len(levels) == 1 else min(levels, key=WORST_FIRST.index)] += family
        if look.is_due():
            yield
    # What is left belongs to one that came between two slices.
    return [row for group in (*ranked.values(), *members.values()) for row in group], nested


def entity_list(
    look: Look,
    partitions: Iterable[Partition],
    levels: Sequence[Level] = WORST_FIRST,
    *,
    first: int | None = None,
) -> Steps[Data]:
    """The page and level that the address asks for, as `page_by_level` gives them; or only the `first` so many.

    Only the partitions on the page are put in order.
    """
    tallies = []
    for partition in partitions:
        tallies.append((partition, (yield from tally(look, partition)).counts))
        if look.is_due():
            yield
    counts = {level: count for level in levels if (count := sum(each[level] for _, each in tallies))}
    chosen = (only,) if not first and (only := chosen_level(look)) else levels
    size, total = first or ROWS_PER_PAGE, sum(counts.get(level, 0) for level in chosen)
    page = page_of(look, range(total), lambda position: position, size, "" if first else "page")
    skip = (page["page"] - 1) * size
    rows: list[Row] = []
    nested: set[str] = set()
    if len(tallies) == 1 and chosen == WORST_FIRST:
        rows, nested = yield from _nested(look, tallies[0][0])
        rows = rows[skip : skip + size]
    else:
        for level, partition, count in ((level, one, each[level]) for level in chosen for one, each in tallies):
            if count > skip and len(rows) < size:
                groups = yield from by_level(look, partition, (yield from _ordered_rows(look, partition)))
                rows += groups[level][skip : skip + size - len(rows)]
            skip = max(0, skip - count)
    items = yield from drawn(look, rows)
    for item in items:
        item["nested"] = item["name"] in nested
    return page | {"items": items, "counts": counts}


def drawn(look: Look, rows: Sequence[Row]) -> Steps[list[Data]]:
    """Rows of one kind have its cells, in the columns that say more than their names, statuses and reasons do."""
    is_one_kind = len({row.partition.table for row in rows}) == 1
    items = []
    members: dict[Partition, tuple[Counter[str], Counter[str]]] = {}
    for row in rows:
        items.append(item := entity_row(row, with_cells=is_one_kind))
        if is_one_kind and (counted := row.partition.table.kind.__display__.members):
            if row.partition not in members:
                members[row.partition] = yield from _count_members(look, row.partition)
            healthy, every = (each[row.name] for each in members[row.partition])
            item["cells"].insert(0, (counted[0], f"{healthy:,} of {every:,}" if every else ""))
        if look.is_due():
            yield
    if is_one_kind:
        telling = {
            heading
            for item in items
            for heading, cell in item["cells"]
            if cell not in ("", item["name"], item["status"], item["reason"])
        }
        for item in items:
            item["cells"] = [(heading, cell) for heading, cell in item["cells"] if heading in telling]
    return items


def _count_members(look: Look, partition: Partition) -> Steps[tuple[Counter[str], Counter[str]]]:
    """The healthy ones, and all, by the name that they belong to."""
    healthy, every = Counter[str](), Counter[str]()
    assert partition.table.kind.__display__.members is not None
    _, kind, owner_of = partition.table.kind.__display__.members
    table = partition.table.source.tables.get(kind)
    if table is not None and (theirs := table.partitions.get(partition.scope)) is not None:
        for level, rows in (yield from by_level(look, theirs)).items():
            for part in slices(rows):
                owners = [owner_of(row.value) for row in part]
                every.update(owners)
                healthy.update(owners if level == "green" else ())
                if look.is_due():
                    yield
    return healthy, every
