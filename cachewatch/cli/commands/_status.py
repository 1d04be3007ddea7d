"""`cachewatch status`, once or redrawn."""

import contextlib
import functools
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import attrs
import msgspec
import trio

from cachewatch.base import NotReady, format_duration, some_of
from cachewatch.cache import FeedState, describe_bad
from cachewatch.tasks import open_background

from .._client import Refused, Unreachable
from .._columns import JUJU_COLUMNS, Cell, cells, natural_order, time_since
from .._errors import CommandError, ExitCode
from .._local import LocalReading, open_synced
from .._origin import Document, Reading, SyncFailed
from .._selector import Selector
from .._target import Target
from .._terminal import Line, Output, Progress, Span, status_span, table

if TYPE_CHECKING:
    from cachewatch.juju.model import ModelData

Look: TypeAlias = Callable[[], Awaitable[list[Line]]]

_REDRAW_INTERVAL = 1.0
_PIPED_INTERVAL = 5.0
_SLOW_ANSWER = 3.0
_MOST_UNDECODABLE = 3


async def show_status(target: Target, selector: Selector, *, keep_drawing: bool) -> None:
    output = Output()
    async with target.open(selector) as reading:
        if selector.model is not None:
            async with open_synced(reading, selector) as local:
                await _show(output, local, functools.partial(_model, local, selector), keep_drawing)
            return
        try:
            await _show(output, reading, functools.partial(_fleet, reading, selector), keep_drawing)
        except SyncFailed:
            if keep_drawing:
                await _keep_drawing(output, reading, functools.partial(_fleet, reading, selector))
            output.print(feed_lines(await reading.sources()))
            raise


async def _show(output: Output, reading: Reading, look: Look, keep_drawing: bool) -> None:
    async with Progress("Syncing").shown() as progress:
        lines = await reading.when_ready(look, progress)
    if keep_drawing:
        await _keep_drawing(output, reading, look)
    output.print(lines)
    if isinstance(reading, LocalReading):
        reading.note_unread_status()


async def _fleet(reading: Reading, selector: Selector) -> list[Line]:
    summaries, sources = await reading.summaries(selector.source), await reading.sources()
    sources = [source for source in sources if selector.source in (None, source["name"])]
    return separated([_banners(summaries, sources), feed_lines(sources), fleet_lines(summaries["items"])])


def _banners(summaries: Document, sources: list[Document]) -> list[Line]:
    lines = []
    if summaries["stale"] or any(feed["state"] == "stale" for source in sources for feed in source["feeds"]):
        lines.append(banner("STALE", "some feeds are not live, so what they last reported may be out of date"))
    if summaries["incomplete"]:
        lines.append(banner("INCOMPLETE", f"never synced, and left out: {some_of(summaries['incomplete'], 5)}"))
    return lines


async def _model(reading: LocalReading, selector: Selector) -> list[Line]:
    from cachewatch.juju.model import find_model

    assert selector.model is not None
    data = find_model(reading.state, selector.model, selector.source)
    doubts = reading.described_doubts(selector)
    if data is None:
        caveat = f" (but this is STALE: {doubts[0]})" if doubts else ""
        raise CommandError(await reading.no_such_model(selector.model) + caveat, ExitCode.BAD_USAGE)
    banners = []
    if doubts:
        since = min(feed.not_live_since for feed in reading.doubts(selector))
        banners.append(_stale_banner(reading.state.clock() - since, "; ".join(doubts)))
    warnings: list[Line] = [[Span(text, "yellow")] for text in _concerns(data.feeds(reading.state), data.uuid)]
    return separated([[*banners, *warnings], model_lines(data, bool(doubts))])


def _concerns(feeds: Iterable[FeedState], model_uuid: str) -> Iterator[str]:
    """An entity that can't be decoded may be the failing one, so a model that looks green must name it."""
    for feed in feeds:
        if feed.warning:
            yield f"{feed}: {feed.warning}"
        bad = [
            (kind, name, why) for (kind, scope, name), why in feed.undecodable().items() if scope in (None, model_uuid)
        ]
        for kind, name, why in bad[:_MOST_UNDECODABLE]:
            yield f"{describe_bad((kind, None, name))} could not be decoded, and is missing or out of date: {why}"
        if len(bad) > _MOST_UNDECODABLE:
            yield f"nor could {len(bad) - _MOST_UNDECODABLE:,} more"


def _stale_banner(seconds: float, reason: str) -> Line:
    return banner("STALE", f"for {format_duration(max(1, round(seconds)))}: {reason}")


async def _keep_drawing(output: Output, reading: Reading, look: Look) -> None:
    """Looking and drawing are apart, so that a daemon that hangs can't leave old data passing for new."""
    lines: list[Line] = []
    problem: str | None = None
    seen_at, looked = trio.current_time(), trio.Event()
    asked_at: float | None = None

    async def keep_looking() -> None:
        nonlocal lines, problem, seen_at, asked_at
        while True:
            asked_at = began = trio.current_time()
            try:
                lines = await _look_or_explain(reading, look)
                problem, seen_at = None, trio.current_time()
            except (Unreachable, Refused) as error:
                problem = str(error)
            asked_at = None
            looked.set()
            await trio.sleep(max(interval, min(2 * (trio.current_time() - began), _PIPED_INTERVAL)))

    interval = _REDRAW_INTERVAL if output.is_terminal else _PIPED_INTERVAL
    with _canvas(output) as draw:
        async with open_background() as nursery:
            nursery.start_soon(keep_looking)
            while True:
                with trio.move_on_after(interval + _SLOW_ANSWER):
                    await looked.wait()
                looked, now = trio.Event(), trio.current_time()
                slow = asked_at is not None and now - asked_at >= _SLOW_ANSWER / 2
                top: list[Line] = [[Span(f"cachewatch status, {time.strftime('%H:%M:%S')}", "dim")]]
                if reason := problem or (slow and "the daemon is slow to answer"):
                    top.append(_stale_banner(now - seen_at, reason))
                draw(separated([top, lines]))


async def _look_or_explain(reading: Reading, look: Look) -> list[Line]:
    try:
        return await look()
    except NotReady as error:
        return separated(
            [[banner("NOT READY", str(error).removeprefix("not ready: "))], feed_lines(await reading.sources())]
        )
    except (Unreachable, Refused):
        raise
    except CommandError as error:  # the model has gone, and may come back
        return [[str(error)]]


@contextlib.contextmanager
def _canvas(output: Output) -> Iterator[Callable[[Sequence[Line]], None]]:
    if output.is_terminal:
        with output.redrawn(whole_screen=True) as draw:
            yield draw
    else:
        yield lambda lines: output.print([*lines, []])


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
