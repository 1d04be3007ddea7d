"""What `cachewatch status` shows: the feeds, and the fleet or one model."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import msgspec

from .._terminal import Line, Span, status_span, table
from .columns import JUJU_COLUMNS, Cell, cells, natural_order, time_since
from .reading import Document

if TYPE_CHECKING:
    from cachewatch.juju.model import ModelData

_WORST_FIRST = ("stale", "starting", "syncing", "live")
_COLOURS = ("red", "yellow", "green")
_MOST_HEALTHY_FEEDS = 5
_COUNTS = {"apps": "application_count", "units": "unit_count", "machines": "machine_count"}


def banner(word: str, text: str) -> Line:
    return [Span(f" {word} ", "bold reverse red"), Span(f" {text}", "red")]


def feed_lines(sources: list[Document]) -> list[Line]:
    """Worst first. A source's many healthy feeds share a row."""
    rows: list[tuple[int, list[Cell]]] = []
    for source in sources:
        # The feeds that stand for a connection or a playback matter only while they fail.
        feeds = [feed for feed in source["feeds"] if not feed["name"].startswith("(") or not _is_well(feed)]
        healthy = [feed for feed in feeds if _is_well(feed)]
        if len(healthy) > _MOST_HEALTHY_FEEDS:
            oldest = min(healthy, key=lambda feed: feed["last_contact"] or "")
            together = {"name": f"({len(healthy)} feeds)", "restarts": sum(feed["restarts"] for feed in healthy)}
            feeds = [*itertools.filterfalse(_is_well, feeds), oldest | together]
        rows += [(_WORST_FIRST.index(feed["state"]) + _is_well(feed), _feed_row(source, feed)) for feed in feeds]
    rows.sort(key=lambda row: row[0])
    return _table(["source", "feed", "state", "contact", "restarts", "problem"], [row for _, row in rows])


def _is_well(feed: Document) -> bool:
    return feed["state"] == "live" and not feed["warning"] and not feed["undecodable"]


def _feed_row(source: Document, feed: Document) -> list[Cell]:
    notes = [feed["error"], feed["warning"]]
    if feed["undecodable"]:
        notes.append(f"cannot decode {len(feed['undecodable'])}, such as {next(iter(feed['undecodable']))}")
    if feed["received"]:
        notes.append(f"{feed['received']:,} received")
    contact = time_since(feed["last_contact"])
    return [
        source["name"],
        feed["name"],
        status_span(feed["state"]),
        f"{contact} ago" if contact else "never",
        str(feed["restarts"]),
        "; ".join(filter(None, notes)),
    ]


def fleet_lines(summaries: list[Document]) -> list[Line]:
    if not summaries:
        return []
    several = len({summary["source"] for summary in summaries}) > 1
    rows: list[list[Cell]] = [
        [
            _model_name(summary, several),
            _colour(summary),
            *(str(summary[key]) for key in _COUNTS.values()),
            _trouble(summary["messages"]),
        ]
        for summary in sorted(summaries, key=_rank)
    ]
    counts = Counter(summary["status"] for summary in summaries)
    total: list[Cell] = [f"{len(summaries):,} model{'s' * (len(summaries) != 1)}"]
    for position, colour in enumerate(filter(counts.get, _COLOURS)):
        total += [", " if position else ": ", Span(f"{counts[colour]:,} {colour}", colour)]
    return [total, [], *_table(["model", "status", *_COUNTS, "trouble"], rows)]


def _rank(summary: Document) -> tuple[object, ...]:
    return _COLOURS.index(summary["status"]), not summary["stale"], natural_order(_model_name(summary, True))


def _model_name(summary: Document, with_source: bool) -> str:
    name = "/".join(filter(None, [summary["owner"], summary["name"]]))
    return f"{summary['source']}:{name}" if with_source else name


def _colour(summary: Document) -> Span:
    return Span(f"{summary['status']} (stale)", "dim") if summary["stale"] else status_span(summary["status"])


def _trouble(messages: Sequence[Document]) -> str:
    if not messages:
        return ""
    worst = min(messages, key=lambda message: message["status"] == "blocked")
    agent = f"machine {worst['agent']}" if worst["agent"][:1].isdigit() else worst["agent"]
    more = f" (+{len(messages) - 1:,} more)" if len(messages) > 1 else ""
    return f"{agent} {worst['status']}{more}" + (f": {worst['message']}" if worst["message"] else "")


def model_lines(data: "ModelData", stale: bool) -> list[Line]:
    from cachewatch.juju.model import Machine
    from cachewatch.juju.views import summarise

    summary, model = attrs.asdict(summarise(data, stale)), data.model
    place = "/".join(filter(None, [model.cloud, model.cloud_region]))
    life = model.life if model.life != "alive" else None
    head: list[Cell] = [data.name, _colour(summary), data.source.name, place, model.version or "", life or ""]
    machines = sorted(data.values(Machine), key=lambda machine: natural_order(machine.id))
    sections = [
        _table(["model", "status", "source", "cloud", "version", "life"], [head]),
        _application_lines(data),
        _unit_lines(data),
        _table(["machine", *JUJU_COLUMNS["machine"]], [[each.id, *_cells("machine", each)] for each in machines]),
    ]
    return separated(sections)


def _application_lines(data: "ModelData") -> list[Line]:
    from cachewatch.juju.model import Application, Unit

    rows = []
    for application in data.values(Application):
        units = data.values(Unit, data.names_under(Unit, "application", application.name))
        active = sum(unit.workload_status.current == "active" for unit in units)
        word, *rest = _cells("application", attrs.evolve(application, status=data.application_status(application)))
        rows.append([application.name, word, f"{active}/{len(units)}", *rest])
    status, *others = JUJU_COLUMNS["application"]
    return _table(["app", status, "active", *others], rows)


def _unit_lines(data: "ModelData") -> list[Line]:
    """Subordinates stand under their principals, and a star marks the leader, as in `juju status`."""
    from cachewatch.juju.model import Unit

    names = data.rows(Unit)
    placed = [
        ((unit.principal, unit.name) if unit.principal in names else (unit.name,), unit) for unit in data.values(Unit)
    ]
    placed.sort(key=lambda each: [natural_order(name or "") for name in each[0]])
    rows = [
        ["  " * (len(path) - 1) + unit.name + "*" * bool(unit.leader), *_cells("unit", unit)] for path, unit in placed
    ]
    return _table(["unit", *JUJU_COLUMNS["unit"]], rows)


def _cells(kind: str, entity: object) -> list[Cell]:
    """No column shows config, so there is nothing to redact."""
    return cells(JUJU_COLUMNS[kind], msgspec.json.decode(msgspec.json.encode(entity, enc_hook=str)))


def _table(headings: list[str], rows: Sequence[Sequence[Cell]]) -> list[Line]:
    """Without the columns that are empty."""
    if not rows:
        return []
    used = [any(cell if isinstance(cell, str) else cell.text for cell in column) for column in zip(*rows, strict=True)]
    return table([*itertools.compress(headings, used)], ([*itertools.compress(row, used)] for row in rows))


def separated(sections: Sequence[Sequence[Line]]) -> list[Line]:
    """With a blank line between those that are not empty."""
    return [line for section in sections if section for line in ([], *section)][1:]
