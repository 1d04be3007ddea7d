"""`cachewatch watch`: a change as an event, with the fields that differ, and as a line."""

import contextlib
import functools
from datetime import UTC, datetime
from typing import Any

import attrs
import click
import trio

from cachewatch.base import BadQuery, NotReady
from cachewatch.cache import (
    Added,
    Change,
    Columns,
    FeedState,
    Selection,
    Table,
    Updated,
    assess,
    differences,
    served_entity,
)
from cachewatch.reading import Sieve
from cachewatch.tasks import Signal, open_background

from .._changes import change_lines, lead
from .._flags import output_flag
from .._local import LocalOrigin, open_synced
from .._origin import Document
from .._selector import (
    Selector,
    kinds_argument,
    selector_flags,
)
from .._target import Target, target_flags
from .._terminal import Output, ProgressDisplay, json_text, run_command, warn


@click.command()
@selector_flags(kinds_argument)
@click.option("--changes-only", is_flag=True, help="Leave out what exists at the start.")
@output_flag("text", "json", help="Lines of text or of JSON.")
@target_flags
def watch(selector: Selector, **options: Any) -> None:
    """Print what exists, then a line per change, until Ctrl-C.

    A change has the time at which it was first seen, also in a recording, and the fields that differ.
    Bookkeeping such as resourceVersion is left out, unless nothing else changed.

    \b
    Examples:
      cachewatch watch units -m shop
      cachewatch watch units --where workload_status.current=error
      cachewatch watch pods,deployments -n default --changes-only -o json
    """
    run_command(functools.partial(_watch, selector, **options), endless=True)


async def _watch(selector: Selector, target: Target, form: str, changes_only: bool) -> None:
    # Filters on values are applied here, to tell an entity that leaves them from one that is deleted.
    unfiltered = attrs.evolve(selector, labels=None, where=(), expr=())
    async with (
        target.open(selector) as origin,
        # A recording is watched from its start, not from its end.
        contextlib.nullcontext(origin)
        if isinstance(origin, LocalOrigin) and origin.replays
        else open_synced(origin, selector) as local,
        open_background() as nursery,
        local.cache.watch(selector.kinds, **unfiltered.filters()) as changes,
    ):
        if local.replays:
            nursery.start_soon(_end_with_replay, local, selector, nursery.cancel_scope)
        start = await _first_readable_revision(local, selector)
        if selector.model and not local.has_model(selector.model):
            warn(await local.no_such_model(selector.model))
        reporter = _Reporter(local, selector, as_json=form == "json")
        nursery.start_soon(reporter.tell_health)
        nursery.start_soon(reporter.tell_time)
        async for change in changes:
            at_start = isinstance(change, Added) and change.revision <= start
            reporter.tell(change, at_start, quietly=at_start and changes_only)


async def _end_with_replay(local: LocalOrigin, selector: Selector, watching: trio.CancelScope) -> None:
    await local.synced(selector, ProgressDisplay("Replaying"))
    while local.engine.unread():
        await trio.lowlevel.checkpoint()
    watching.cancel()


async def _first_readable_revision(local: LocalOrigin, selector: Selector) -> int:
    """Where a watch starts. A recording moves on at once, so it is noted between two batches."""
    revisions: list[int] = []

    def note_if_readable() -> bool:
        with contextlib.suppress(NotReady, BadQuery):
            assess(local.state, Selection(local.state, selector.query()))
            revisions.append(local.state.revision)
        return bool(revisions)

    await local.engine.until(note_if_readable)
    return revisions[0]


class _Reporter:
    def __init__(self, local: LocalOrigin, selector: Selector, as_json: bool) -> None:
        self._local = local
        self._selector = selector
        self._as_json = as_json
        self._output = Output()
        self._selection = Selection(local.state, selector.query())
        # Both outlive their source or model here, since its removal has yet to be told.
        self._tables: dict[tuple[str, str], Table] = {}
        self._scope_names: dict[tuple[str, str], str] = {}
        self._sieve = Sieve(timed=self._selection.query.uses_time)
        self._doubted: set[FeedState] = set()
        self._layout = -1
        self._learn_layout()

    def tell(self, change: Change[Any], at_start: bool, *, quietly: bool) -> None:
        self._learn_layout()
        self._tell_doubts()
        key = change.key
        if (table := self._tables.get((key.source, key.kind))) is None:
            return
        word = "exists" if at_start else type(change).__name__.lower()
        sifted: Change[Any] | None
        if at_start and isinstance(change, Added):
            sifted = change if self._sieve.admits(self._selection, change) else None
        else:
            sifted = self._sieve.sift(self._selection, change)
        if sifted is None or quietly:
            return
        if type(sifted) is not type(change):
            word = "entered" if isinstance(sifted, Added) else "left"
        self._tell(word, table, change)

    async def tell_time(self) -> None:
        """Time alone can bring an entity into a filter, or take it out."""
        while self._selection.query.uses_time:
            await trio.sleep(self._sieve.interval)
            for change in self._sieve.look_again(self._selection, lambda: self._local.state.revision):
                if change is not None:
                    self._tell("entered" if isinstance(change, Added) else "left", self._tables[change.key[:2]], change)
                await trio.lowlevel.checkpoint()

    def _tell(self, word: str, table: Table, change: Change[Any]) -> None:
        key = change.key
        event = served_entity(table, key.scope, key.name, change.value, plain=True)
        event["scope_name"] = self._scope_names.get((key.source, key.scope), event["scope_name"])
        event["stale"] = any(_concerns(feed, change) for feed in self._doubted)
        if isinstance(change, Updated):
            event["changes"] = differences(table, change.old, change.new, whole=self._as_json)
        if key.kind == "model" and word == "removed":
            self._scope_names.pop((key.source, key.scope), None)
        self._print(word, event, table.kind.columns, change.time)

    async def tell_health(self) -> None:
        news = Signal()

        def wake(feed: FeedState | None) -> None:
            self._learn_layout()
            news.set()

        with self._local.engine.listen(wake):
            while True:
                self._tell_doubts()
                await news.wait()

    def _tell_doubts(self) -> None:
        doubted = set(self._local.doubts(self._selector))
        if doubted - self._doubted:
            self._print("stale", {"reasons": self._local.described_doubts(self._selector)})
        elif self._doubted and not doubted:
            self._print("live", {})
        self._doubted = doubted

    def _learn_layout(self) -> None:
        state = self._local.state
        if self._layout != state.layout:
            self._layout = state.layout
            self._tables |= {(table.source.name, table.kind.name): table for table in state.tables(None, None)}
            for source in state.sources.values():
                self._scope_names |= {(source.name, scope): name for scope, name in source.scope_names.items()}

    def _print(self, word: str, fields: Document, columns: Columns | None = None, seen: float | None = None) -> None:
        time = datetime.now(UTC) if seen is None else datetime.fromtimestamp(seen, UTC)
        event = {"type": word, "time": time, **fields}
        when = f"{time.astimezone():%H:%M:%S}"
        if self._local.replays:  # the present says nothing of a recording, which may be of any day
            when = f"{'-':19}" if seen is None else f"{time.astimezone():%Y-%m-%d} {when}"
        if self._as_json:
            self._output.write(json_text(event) + "\n")
        elif columns is None:
            self._output.print([[*lead(when, word), "; ".join(event.get("reasons", ["every feed is live again"])[:3])]])
        else:
            lines = change_lines(
                when,
                word,
                event,
                event.get("changes", ()),
                cells=None if word in ("updated", "removed") else columns.brief(event["value"]),
                with_source=len({source for source, _ in self._tables}) > 1,
                with_scope=self._selector.scope is None,
                note="stale" * event["stale"],
            )
            self._output.print(lines)


def _concerns(feed: FeedState, change: Change[Any]) -> bool:
    source, kind, scope, _ = change.key
    return source in feed.carries or (
        feed.source.name == source and feed.scope in (None, scope) and feed.has_kind({kind})
    )
