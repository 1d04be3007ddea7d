"""`cachewatch status`, once or redrawn."""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import trio

from cachewatch.base import NotReady, format_duration, some_of
from cachewatch.cache import FeedState, describe_bad
from cachewatch.tasks import open_background

from .._client import Refused, Unreachable
from .._exit import CommandError, ExitCode
from .._terminal import Line, Output, Progress, Span
from .local import LocalReading
from .reading import Document, Reading, SyncFailed
from .selector import Selector
from .status_lines import banner, feed_lines, fleet_lines, model_lines, separated
from .syncing import open_synced
from .target import Target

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
