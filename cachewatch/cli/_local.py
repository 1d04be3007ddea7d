"""Reading from a cache in this process."""

import contextlib
import functools
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any

import attrs
import msgspec
import trio

from cachewatch.base import NotReady, some_of
from cachewatch.cache import FeedState, Key, Selection, Table, assess, describe_bad, resolve_scope
from cachewatch.daemon import MemoryKeeper, manual_collection
from cachewatch.pipeline import Source
from cachewatch.reading import Cache, engine_of, open_pipeline
from cachewatch.tasks import open_background

from ._origin import PAGE_SIZE, Document, Reading, each_feed, in_plain_words, nearest_model
from ._selector import Selector
from ._terminal import Progress, note

_STATUS_PATIENCE = 3.0


@contextlib.asynccontextmanager
async def open_local(sources: Sequence[Source]) -> AsyncIterator[Cache]:
    with manual_collection():
        async with open_pipeline(sources) as cache, open_background() as nursery:
            nursery.start_soon(MemoryKeeper(engine_of(cache).state).run)
            yield cache


class LocalReading(Reading):
    retry_interval = 0.05

    def __init__(
        self, cache: Cache, *, files: Collection[str] = (), replays: bool = False, origin: Reading | None = None
    ) -> None:
        """`origin` is the daemon that the cache copies a part of."""
        self.cache = cache
        self.engine = engine_of(cache)
        self.state = self.engine.state
        self.files = files
        self.replays = replays
        self._origin = origin
        self._status_deadline: float | None = None

    async def page(self, selector: Selector, after: Any = None) -> Document:
        if after is None:
            await self.check_synced(selector)
        page = await self.engine.page(selector.query(), after=after, limit=PAGE_SIZE)
        return {
            "stale": page.freshness.stale,
            "incomplete": page.freshness.incomplete,
            "continue": page.rows[-1].key if page.more else None,
            "items": [entity_item(row.partition.table, row.key, row.value) for row in page.rows],
        }

    async def sources(self) -> list[Document]:
        sources = list(msgspec.to_builtins(self.cache.health(), enc_hook=dict))
        feeds = dict(each_feed(sources))
        for source in self.state.sources.values():  # what a link could not decode belongs to none of the feeds
            if source.stand_in is not None and source.carrier is not None:
                feeds[str(source.carrier)]["undecodable"] |= {
                    describe_bad(k): why for k, why in source.stand_in.bad.items()
                }
        return sources

    async def summaries(self, source: str | None) -> Document:
        from cachewatch.juju.views import read_summaries

        await self.check_synced(Selector(source=source))
        found = await self.engine.in_slices(read_summaries(self.state, source, None, None, False))
        items = [attrs.asdict(summary) for summary in found]
        return {"items": items, "stale": found.stale, "incomplete": found.incomplete}

    async def model_hint(self, model: str) -> str:
        if self._origin is not None:
            return await self._origin.model_hint(model)
        # A source that was told to sync this model alone is the only one to have seen the others.
        for feed in self.state.feeds():
            if feed.discovers and (hint := (feed.warning or "").partition("; did you mean")[2]):
                return f"; did you mean{hint}"
        return nearest_model(model, [n for source in self.state.sources.values() for n in source.scope_names.values()])

    @contextlib.asynccontextmanager
    async def cached(self, selector: Selector, progress: Progress) -> AsyncIterator["LocalReading"]:
        yield self

    def has_model(self, model: str) -> bool:
        sources, scope = resolve_scope(model, list(self.state.sources.values()))
        return any(source.scope_name(scope) for source in sources)

    async def synced(self, selector: Selector, progress: Progress, *, every_feed: bool = True) -> None:
        await self.when_ready(functools.partial(self.check_synced, selector, every_feed=every_feed), progress)

    async def check_synced(self, selector: Selector, *, every_feed: bool = True) -> None:
        """Raise NotReady until the selection can be read and, with `every_feed`, each model has had its first try."""
        selection = Selection(self.state, selector.query())
        gate = self.engine.gate
        if awaited := [f for f in (*gate.holders(), *(gate.untried() if every_feed else ())) if f.runs_here]:
            raise NotReady(f"not ready: {some_of(feed.describe() for feed in awaited)}")
        assess(self.state, selection)
        if any(table.kind.name in ("unit", "machine") for table in selection.tables):
            self._check_status_read()

    def _check_status_read(self) -> None:
        """Watchers never report a lost agent. A first reading of status follows them closely, so wait for it."""
        readers = [feed for feed in self.state.feeds() if _reads_status(feed)]
        unread = [
            partition
            for feed in readers
            for partition in feed.source.tables["unit"].partitions.values()
            if partition.rows and all(row.value.leader is None for row in partition.rows.values())
        ]
        if not unread or self._status_deadline == 0:
            return
        self._status_deadline = self._status_deadline or trio.current_time() + _STATUS_PATIENCE
        if trio.current_time() < self._status_deadline:
            raise NotReady("not ready: status has yet to be read")
        self._status_deadline = 0

    def note_unread_status(self) -> None:
        """For a command that ends before the rest has been read."""
        if self._status_deadline == 0:
            note("lost agents and leaders are not yet known in every model; name one model, or ask a daemon")

    def described_doubts(self, selector: Selector) -> list[str]:
        return sorted(in_plain_words(feed.describe()) for feed in self.doubts(selector))

    def doubts(self, selector: Selector) -> list[FeedState]:
        """The feeds behind the selection that are stale, or have failed to sync."""
        if not self.state.not_live:
            return []
        try:
            feeds = Selection(self.state, selector.query()).feeds()
        except NotReady:
            feeds = list(self.state.not_live)
        doubted = [feed for feed in feeds if feed.status != "live" and (feed.readable or feed.error)]
        return [feed for feed in doubted if feed.carries] or doubted  # a broken link explains all that it carries


def _reads_status(feed: FeedState) -> bool:
    return feed.name == "status" and feed.kinds == frozenset() and feed.runs_here and "unit" in feed.source.tables


def entity_item(table: Table, key: Key, value: object) -> Document:
    """As an item of `/v1/entities`."""
    return {
        "source": key.source,
        "kind": key.kind,
        "scope": key.scope,
        "scope_name": table.source.scope_name(key.scope) or key.scope,
        "name": key.name,
        "value": plain(table, table.redacted(value)),
    }


def plain(table: Table, value: object) -> Any:
    return msgspec.json.decode(table.kind.to_json(value))


@contextlib.asynccontextmanager
async def open_synced(
    reading: Reading, selector: Selector, *, before_replay: bool = False
) -> AsyncIterator[LocalReading]:
    """A cache that holds the selection, with progress shown until it does. A recording has been played to its end,
    unless the cache is wanted `before_replay`.
    """
    if before_replay and isinstance(reading, LocalReading) and reading.replays:
        yield reading
        return
    progress = Progress("Syncing")
    async with progress.shown(), reading.cached(selector, progress) as local:
        await local.synced(selector, progress)
        await progress.hide()
        yield local
