"""`cachewatch watch`: a change as an event, with the fields that differ, and as a line."""

import contextlib
import functools
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import attrs
import click
import msgspec
import trio

from cachewatch.base import BadQuery, NotReady
from cachewatch.cache import (
    REDACTED,
    Added,
    Change,
    Columns,
    FeedState,
    Selection,
    Table,
    Updated,
    assess,
    cell_text,
    served_entity,
)
from cachewatch.reading import Sieve
from cachewatch.tasks import open_background

from .._flags import output_flag
from .._local import LocalOrigin, open_synced
from .._origin import Document
from .._selector import Selector, all_namespaces_flag, complete_kind, filter_flags, name_argument, select
from .._target import Target, target_flags
from .._terminal import Line, Output, ProgressDisplay, Styled, json_text, run_command, styled_status, warn

Path = tuple[str | int, ...]

_LONGEST_VALUE = 80
_MOST_FIELDS = 8
_STYLES = {
    "exists": "dim",
    "added": "green",
    "entered": "green",
    "updated": "cyan",
    "removed": "red",
    "left": "yellow",
    "forgotten": "yellow",
    "stale": "bold reverse red",
    "live": "bold green",
}
#: They move with nearly every change, and say nothing of it.
_BOOKKEEPING = ("since", "resourceVersion", "generation", "lastTransitionTime", "lastUpdateTime", "lastHeartbeatTime")


@click.command()
@click.argument("kind", required=False, shell_complete=complete_kind, help="One kind, or KIND,KIND; by default all.")
@name_argument
@filter_flags
@all_namespaces_flag
@click.option("--changes-only", is_flag=True, help="Leave out what exists at the start.")
@output_flag("text", "json", help="Lines of text or of JSON.")
@target_flags
def watch(kind: str | None, name: str | None, filters: dict[str, Any], all_namespaces: bool, **options: Any) -> None:
    """Print what exists, then a line per change, until Ctrl-C.

    \b
    Examples:
      cachewatch watch units -m shop
      cachewatch watch units --where workload_status.current=error
      cachewatch watch pods,deployments -n default --changes-only -o json
    """
    selector = select(kind, name, all_namespaces=all_namespaces, **filters)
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
    revisions, found = list[int](), trio.Event()

    def look(feed: FeedState | None = None) -> None:
        with contextlib.suppress(NotReady, BadQuery):
            assess(local.state, Selection(local.state, selector.query()))
            revisions.append(local.state.revision)
            found.set()

    look()
    with local.engine.listen(look):
        await found.wait()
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
            event["changes"] = _changed_fields(table, change.old, change.new)
        if key.kind == "model" and word == "removed":
            self._scope_names.pop((key.source, key.scope), None)
        self._print(word, event, table.kind.columns)

    async def tell_health(self) -> None:
        news = trio.lowlevel.ParkingLot()

        def wake(feed: FeedState | None) -> None:
            self._learn_layout()
            news.unpark_all()

        with self._local.engine.listen(wake):
            while True:
                self._tell_doubts()
                await news.park()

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

    def _print(self, word: str, fields: Document, columns: Columns | None = None) -> None:
        event = {"type": word, "time": datetime.now(UTC), **fields}
        if self._as_json:
            self._output.write(json_text(event) + "\n")
        else:
            several = len({source for source, _ in self._tables}) > 1
            self._output.print(
                [_event_line(event, columns, with_source=several, with_scope=self._selector.scope is None)]
            )


def _concerns(feed: FeedState, change: Change[Any]) -> bool:
    source, kind, scope, _ = change.key
    return source in feed.carries or (
        feed.source.name == source and feed.scope in (None, scope) and feed.has_kind({kind})
    )


def _changed_fields(table: Table, old: object, new: object) -> list[Document]:
    """A secret that changed is listed, and reads `<redacted>` on both sides."""

    def mark(name: str, secret: Any) -> Any:
        if (shown := table.source.hide(name, secret)) != REDACTED:
            return shown
        return getattr(secret, "fingerprint", None) or repr(secret)

    def marked(value: object) -> Any:
        return msgspec.json.decode(table.kind.to_json(table.kind.redact(value, mark)))

    paths = _differences(marked(old), marked(new), ())
    before, after = (served_entity(table, "", "", value, plain=True)["value"] for value in (old, new))
    return [{"path": ".".join(map(str, path)), "old": _at(before, path), "new": _at(after, path)} for path in paths]


def _differences(old: Any, new: Any, path: Path) -> Iterator[Path]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key in old and key in new:
                yield from _differences(old[key], new[key], (*path, key))
            else:
                yield (*path, key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*path, position))
    else:
        yield path


def _at(value: Any, path: Path) -> Any:
    for key in path:
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value


def _event_line(event: Document, columns: Columns | None, *, with_source: bool, with_scope: bool) -> Line:
    word = event["type"]
    line: list[str | Styled] = [Styled(time.strftime("%H:%M:%S"), "dim"), " "]
    line += [Styled(word.upper() if word in ("stale", "live") else word, _STYLES[word]), " " * (10 - len(word))]
    if columns is None:
        return [*line, "; ".join(event.get("reasons", ["every feed is live again"])[:3])]
    line += [f"{event['kind']} ", Styled(event["name"], "bold")]
    place = [event["source"] * with_source, event["scope_name"] * (with_scope and event["kind"] != "model")]
    if any(place):
        line.append(f" in {':'.join(filter(None, place))}")
    if word == "forgotten":
        line.append(Styled("  (no feed can see it any more; it may still exist)", "dim"))
    elif "changes" in event:
        line += _field_pieces(event["changes"])
    elif word != "removed":
        line += _value_pieces(event, columns)
    return [*line, Styled("  (stale)", "red")] if event["stale"] else line


def _field_pieces(changes: list[Document]) -> Iterator[str | Styled]:
    telling = [change for change in changes if change["path"].rpartition(".")[2] not in _BOOKKEEPING] or changes
    for position, change in enumerate(telling[:_MOST_FIELDS]):
        yield Styled(f"{', ' if position else '  '}{change['path']}: ", "dim")
        if change["old"] == change["new"] == REDACTED:
            yield "changed (redacted)"
        else:
            yield from (_shown(change["old"]), " -> ", _shown(change["new"]))
    if len(telling) > _MOST_FIELDS:
        yield Styled(f", and {len(telling) - _MOST_FIELDS} more", "dim")


def _value_pieces(event: Document, columns: Columns) -> Iterator[str | Styled]:
    gap = "  "
    for column, cell in zip(columns.columns, columns.row(event["name"], event["value"])["cells"], strict=True):
        if (text := cell_text(cell)) and column.read and not column.wide and column.name not in ("Since", "Age"):
            yield from (Styled(f"{gap}{column.name.lower()}=", "dim"), _shown(text))
            gap = " "


def _shown(value: Any) -> Styled:
    bare = isinstance(value, str) and value and not any(char in value for char in ' ",')
    text = value if bare else json_text(value)
    if len(text) > _LONGEST_VALUE:
        return Styled(text[: _LONGEST_VALUE - 3] + "...")
    return styled_status(text) if bare else Styled(text)
