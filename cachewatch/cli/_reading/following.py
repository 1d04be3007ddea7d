"""`cachewatch watch`."""

import contextlib
from datetime import UTC, datetime
from typing import Any

import attrs
import trio

from cachewatch.base import BadQuery, NotReady
from cachewatch.cache import Added, Change, FeedState, Selection, Table, Updated, assess
from cachewatch.tasks import open_background

from .._terminal import Output, Progress, json_text, warn
from .changes import changed_fields, event_line
from .local import LocalReading, entity_item
from .reading import Document
from .selector import Selector
from .syncing import open_synced
from .target import Target


async def watch_changes(target: Target, selector: Selector, *, as_json: bool, changes_only: bool) -> None:
    # Filters on values are applied here, to tell an entity that leaves them from one that is deleted.
    unfiltered = attrs.evolve(selector, labels=None, where=())
    async with (
        target.open(selector) as reading,
        open_synced(reading, selector, before_replay=True) as local,
        open_background() as nursery,
        local.cache.watch(selector.kinds, **unfiltered.filters()) as changes,
    ):
        if local.replays:
            nursery.start_soon(_end_with_replay, local, selector, nursery.cancel_scope)
        start = await _first_readable_revision(local, selector)
        if selector.model and not local.has_model(selector.model):
            warn(await local.no_such_model(selector.model))
        teller = _Teller(local, selector, as_json)
        nursery.start_soon(teller.tell_health)
        async for change in changes:
            at_start = isinstance(change, Added) and change.revision <= start
            if not (at_start and changes_only):
                teller.tell(change, at_start)


async def _end_with_replay(local: LocalReading, selector: Selector, watching: trio.CancelScope) -> None:
    await local.synced(selector, Progress("Replaying"))
    while local.engine.unread():
        await trio.lowlevel.checkpoint()
    watching.cancel()


async def _first_readable_revision(local: LocalReading, selector: Selector) -> int:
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


class _Teller:
    def __init__(self, local: LocalReading, selector: Selector, as_json: bool) -> None:
        self._local = local
        self._selector = selector
        self._as_json = as_json
        self._output = Output()
        self._selection = Selection(local.state, selector.query())
        # Both outlive their source or model here, since its removal has yet to be told.
        self._tables: dict[tuple[str, str], Table] = {}
        self._scope_names: dict[tuple[str, str], str] = {}
        self._doubted: set[FeedState] = set()
        self._layout = -1
        self._learn_layout()

    def tell(self, change: Change[Any], at_start: bool) -> None:
        self._learn_layout()
        self._tell_doubts()
        key = change.key
        if (table := self._tables.get((key.source, key.kind))) is None:
            return
        word = "exists" if at_start else type(change).__name__.lower()
        matches = self._selection.matches(table, change.value)
        if isinstance(change, Updated) and self._selection.matches(table, change.old) != matches:
            word = "entered" if matches else "left"
        elif not matches:
            return
        event = entity_item(table, key, change.value)
        event["scope_name"] = self._scope_names.get((key.source, key.scope), event["scope_name"])
        event["stale"] = any(_concerns(feed, change) for feed in self._doubted)
        if isinstance(change, Updated):
            event["changes"] = changed_fields(table, change.old, change.new)
        if key.kind == "model" and word == "removed":
            self._scope_names.pop((key.source, key.scope), None)
        self._print(word, event)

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

    def _print(self, word: str, fields: Document) -> None:
        event = {"type": word, "time": datetime.now(UTC), **fields}
        if self._as_json:
            self._output.write(json_text(event) + "\n")
        else:
            several = len({source for source, _ in self._tables}) > 1
            self._output.print([event_line(event, with_source=several, with_scope=self._selector.scope is None)])


def _concerns(feed: FeedState, change: Change[Any]) -> bool:
    source, kind, scope, _ = change.key
    return source in feed.carries or (
        feed.source.name == source and feed.scope in (None, scope) and feed.has_kind({kind})
    )
