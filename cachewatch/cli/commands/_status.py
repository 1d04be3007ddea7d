"""`cachewatch status`: the feeds and the fleet, or one model, shown once or redrawn."""

import contextlib
import functools
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeAlias

import click
import trio

from cachewatch.base import BadQuery, NotReady, some_of
from cachewatch.cache import age, cell_text, natural_order
from cachewatch.tasks import open_background

from .._client import NoAnswer, Refused
from .._errors import BadUsage, CommandError
from .._origin import Document, Origin, SyncFailed
from .._selector import MODEL_KINDS, Selector, complete_model, model_flag, select, source_flag
from .._target import Target, dated_target_flags
from .._terminal import (
    Cell,
    Line,
    Output,
    Styled,
    banner,
    model_colour,
    past_banner,
    run_command,
    separated,
    show,
    stale_banner,
    styled_status,
    trimmed_table,
)

_FetchLines: TypeAlias = Callable[[], Awaitable[list[Line]]]

_REDRAW_INTERVAL = 1.0
_PIPED_INTERVAL = 5.0
_SLOW_ANSWER = 3.0
_WORST_FIRST = ("stale", "starting", "syncing", "live")
_COLOURS = ("red", "yellow", "green")
_MOST_HEALTHY_FEEDS = 5
_COUNTS = {"apps": "application_count", "units": "unit_count", "machines": "machine_count"}


@click.command()
@click.argument("named", metavar="[MODEL]", required=False, shell_complete=complete_model, help="The same as --model.")
@model_flag()
@source_flag
@click.option("--watch", "-w", is_flag=True, help="Keep redrawing it, until Ctrl-C.")
@click.option(
    "--format",
    "form",
    type=click.Choice(("table", "json", "yaml")),
    default="table",
    show_default=True,
    help="json and yaml print one model as `juju status` does.",
)
@click.option("--utc", is_flag=True, help="With json or yaml: times in UTC.")
@click.option("--allow-stale", is_flag=True, help="With json or yaml: print a stale or partly unknown model too.")
@dated_target_flags
def status(
    named: str | None,
    model: str | None,
    source: str | None,
    watch: bool,
    form: str,
    utc: bool,
    allow_stale: bool,
    target: Target,
) -> None:
    """Show the feeds and models, worst first, or one model in full.

    \b
    Examples:
      cachewatch status
      cachewatch status shop --watch
      cachewatch status shop --format json
      cachewatch status shop --at 03:00
      cachewatch status shop --juju prod      (without a daemon)
    """
    if named is not None and model is not None:
        raise BadUsage("name the model once, with or without --model")
    if target.at and watch:
        raise BadUsage("give either --at or --watch, since the past does not change")
    model = model if named is None else named
    if form != "table":
        if model is None or watch:
            raise BadUsage(f"--format {form} prints one model once: name a MODEL, and leave out --watch")
        selector = select(",".join((*MODEL_KINDS, "offer", "remote-application")), model=model, source=source)
        run_command(functools.partial(_juju_status, target, selector, form, utc=utc, allow_stale=allow_stale))
        return
    if utc or allow_stale:
        raise BadUsage("--utc and --allow-stale need --format json or yaml")
    selector = select(None if model is None else ",".join(MODEL_KINDS), model=model, source=source)
    run_command(functools.partial(_status, target, selector, keep_drawing=watch), endless=watch)


async def _juju_status(target: Target, selector: Selector, form: str, *, utc: bool, allow_stale: bool) -> None:
    from .._local import open_synced  # these load the engine
    from ._model_status import model_document

    async with target.open(selector) as origin, open_synced(origin, selector) as local:
        origin.note_moment()
        show(form, await model_document(origin, local, selector, utc=utc, allow_stale=allow_stale), ())


async def _status(target: Target, selector: Selector, *, keep_drawing: bool) -> None:
    output = Output()
    async with target.open(selector) as origin:
        if selector.model is not None:
            from .._local import open_synced  # these load the engine
            from ._model_status import model_lines

            async with open_synced(origin, selector) as local:
                await _show(output, local, functools.partial(model_lines, local, selector), keep_drawing)
            return
        try:
            await _show(output, origin, functools.partial(_fleet, origin, selector), keep_drawing)
        except SyncFailed:
            if keep_drawing:
                await _keep_drawing(output, origin, functools.partial(_fleet, origin, selector))
            output.print(_feed_lines(await origin.sources()))
            raise


async def _show(output: Output, origin: Origin, look: _FetchLines, keep_drawing: bool) -> None:
    lines = await origin.when_synced(look)
    if keep_drawing:
        await _keep_drawing(output, origin, look)
    output.print(lines)
    origin.note_unread_status()


async def _fleet(origin: Origin, selector: Selector) -> list[Line]:
    summaries, sources = await origin.summaries(selector.source), await origin.sources()
    sources = [source for source in sources if selector.source in (None, source["name"])]
    banners = [*([past_banner(origin.at)] if origin.at else ()), *_banners(summaries, sources)]
    if origin.history_problem:
        banners.append(banner("HISTORY", origin.history_problem))
    return separated([banners, _feed_lines(sources, past=bool(origin.at)), _fleet_lines(summaries["items"])])


def _banners(summaries: Document, sources: list[Document]) -> list[Line]:
    lines = []
    if summaries["stale"] or any(feed["state"] == "stale" for source in sources for feed in source["feeds"]):
        lines.append(banner("STALE", "some feeds are not live, so what they last reported may be out of date"))
    if summaries["incomplete"]:
        lines.append(banner("INCOMPLETE", f"never synced, and left out: {some_of(summaries['incomplete'], 5)}"))
    return lines


async def _keep_drawing(output: Output, origin: Origin, look: _FetchLines) -> None:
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
                lines = await _look_or_explain(origin, look)
                problem, seen_at = None, trio.current_time()
            except (NoAnswer, Refused, BadQuery) as error:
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
                top: list[Line] = [[Styled(f"cachewatch status, {time.strftime('%H:%M:%S')}", "dim")]]
                if reason := problem or (slow and "the daemon is slow to answer"):
                    top.append(stale_banner(now - seen_at, reason))
                draw(separated([top, lines]))


async def _look_or_explain(origin: Origin, look: _FetchLines) -> list[Line]:
    try:
        return await look()
    except NotReady as error:
        waiting = banner("NOT READY", f"waiting for {some_of(error.feeds) or 'a first sync'}")
        return separated([[waiting], _feed_lines(await origin.sources())])
    except (NoAnswer, Refused):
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


def _feed_lines(sources: list[Document], *, past: bool = False) -> list[Line]:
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
        rows += [(_WORST_FIRST.index(feed["state"]) + _is_well(feed), _feed_row(source, feed, past)) for feed in feeds]
    rows.sort(key=lambda row: row[0])
    return trimmed_table(["source", "feed", "state", "contact", "restarts", "problem"], [row for _, row in rows])


def _is_well(feed: Document) -> bool:
    return feed["state"] == "live" and not feed["warning"] and not feed["undecodable"]


def _feed_row(source: Document, feed: Document, past: bool) -> list[Cell]:
    notes = [feed["error"], feed["warning"]]
    if feed["undecodable"]:
        notes.append(f"cannot decode {len(feed['undecodable'])}, such as {next(iter(feed['undecodable']))}")
    if feed["received"]:
        notes.append(f"{feed['received']:,} received")
    contact = cell_text(age("last_contact")(feed))
    return [
        source["name"],
        feed["name"],
        styled_status(feed["state"]),
        # History keeps neither of these.
        "" if past else f"{contact} ago" if contact else "never",
        "" if past else str(feed["restarts"]),
        "; ".join(filter(None, notes)),
    ]


def _fleet_lines(summaries: list[Document]) -> list[Line]:
    if not summaries:
        return []
    several = len({summary["source"] for summary in summaries}) > 1
    rows: list[list[Cell]] = [
        [
            _model_name(summary, several),
            model_colour(summary),
            *(str(summary[key]) for key in _COUNTS.values()),
            _trouble(summary["messages"]),
        ]
        for summary in sorted(summaries, key=_rank)
    ]
    counts = Counter(summary["status"] for summary in summaries)
    total: list[Cell] = [f"{len(summaries):,} model{'s' * (len(summaries) != 1)}"]
    for position, colour in enumerate(filter(counts.get, _COLOURS)):
        total += [", " if position else ": ", Styled(f"{counts[colour]:,} {colour}", colour)]
    return [total, [], *trimmed_table(["model", "status", *_COUNTS, "trouble"], rows)]


def _rank(summary: Document) -> tuple[object, ...]:
    return _COLOURS.index(summary["status"]), not summary["stale"], natural_order(_model_name(summary, True))


def _model_name(summary: Document, with_source: bool) -> str:
    name = "/".join(filter(None, [summary["owner"], summary["name"]]))
    return f"{summary['source']}:{name}" if with_source else name


def _trouble(messages: Sequence[Document]) -> str:
    if not messages:
        return ""
    worst = min(messages, key=lambda message: message["status"] == "blocked")
    agent = f"machine {worst['agent']}" if worst["agent"][:1].isdigit() else worst["agent"]
    more = f" (+{len(messages) - 1:,} more)" if len(messages) > 1 else ""
    return f"{agent} {worst['status']}{more}" + (f": {worst['message']}" if worst["message"] else "")
