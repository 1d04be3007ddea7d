"""A cache in the command's own process: of the sources that its flags name, or of a part of a daemon."""

import contextlib
import functools
import tempfile
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Any

import attrs
import msgspec
import trio

from cachewatch._open import open_cache
from cachewatch._replicas import RecordingSource, UpstreamSource
from cachewatch.base import BadQuery, NotReady
from cachewatch.cache import FeedState, Selection, assess, describe_bad, layouts, not_ready, resolve_scope, served_row
from cachewatch.daemon import MemoryKeeper, SourceFlags, manual_collection, sources_from_flags
from cachewatch.pipeline import Source
from cachewatch.reading import Cache, engine_of
from cachewatch.replication import Recording
from cachewatch.tasks import open_background

from ._client import Refused
from ._origin import PAGE_SIZE, REPLICA_NAME, DaemonOrigin, Document, Origin, each_feed, in_plain_words, nearest_model
from ._selector import Selector
from ._terminal import ProgressDisplay

_STATUS_PATIENCE = 3.0
_LINK_IDLE_TIMEOUT = 10


class LocalOrigin(Origin):
    retry_interval = 0.05

    def __init__(
        self, cache: Cache, *, files: Collection[str] = (), replays: bool = False, daemon: Origin | None = None
    ) -> None:
        """`daemon` is what the cache copies a part of."""
        self.cache = cache
        self.engine = engine_of(cache)
        self.state = self.engine.state
        self.files = files
        self.replays = replays
        self.at = None if daemon is None else daemon.at
        self._daemon = daemon
        self._status_deadline: float | None = None

    async def page(self, selector: Selector, after: Any = None, *, rows: bool = False) -> Document:
        if after is None:
            await self.check_synced(selector)
        page = await self.engine.page(selector.query(), after=after, limit=PAGE_SIZE)
        return {
            "stale": page.freshness.stale,
            "incomplete": page.freshness.incomplete,
            "narrowed": page.freshness.narrowed,
            "continue": page.rows[-1].key if page.more else None,
            "tables": layouts(page.rows) if rows else [],
            "items": [served_row(row, with_cells=rows, plain=True) for row in page.rows],
        }

    async def sources(self) -> list[Document]:
        sources = list(msgspec.to_builtins(self.cache.health(), enc_hook=dict))
        feeds = dict(each_feed(sources))
        for source in self.state.sources.values():  # what a link could not decode belongs to none of the feeds
            for link, stand_in in source.stand_ins.items():
                bad = {describe_bad(key): why for key, why in stand_in.bad.items()}
                feeds[str(link)]["undecodable"] |= bad
        return sources

    async def summaries(self, source: str | None) -> Document:
        from cachewatch.juju.views import read_summaries

        await self.check_synced(Selector(source=source))
        found = await self.engine.in_slices(read_summaries(self.state, source, None, None, False))
        items = [attrs.asdict(summary) for summary in found]
        return {"items": items, "stale": found.stale, "incomplete": found.incomplete}

    async def model_hint(self, model: str) -> str:
        if self._daemon is not None:
            return await self._daemon.model_hint(model)
        names = [name for source in self.state.sources.values() for name in source.scope_names.values()]
        # A Juju source that was told to sync this model alone is the only one to have seen the others.
        names += [name for source in self.engine.sources for name in getattr(source, "visible_models", ())]
        return nearest_model(model, names)

    def has_model(self, model: str) -> bool:
        sources, scope = resolve_scope(model, list(self.state.sources.values()))
        return any(source.scope_name(scope) for source in sources)

    async def synced(self, selector: Selector, progress: ProgressDisplay, *, every_feed: bool = True) -> None:
        await self.when_ready(functools.partial(self.check_synced, selector, every_feed=every_feed), progress)

    async def check_synced(self, selector: Selector, *, every_feed: bool = True) -> None:
        """Raise NotReady until the selection can be read and, with `every_feed`, each model has had its first try."""
        selection = Selection(self.state, selector.query())
        gate = self.engine.gate
        if awaited := [f for f in (*gate.holders(), *(gate.untried() if every_feed else ())) if f.runs_here]:
            raise not_ready(awaited)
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
        if not unread or self.gave_up_on_status:
            return
        self._status_deadline = self._status_deadline or trio.current_time() + _STATUS_PATIENCE
        if trio.current_time() < self._status_deadline:
            raise NotReady("not ready: status has yet to be read")
        self.gave_up_on_status = True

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
    return feed.name == "status" and feed.only_patches and feed.runs_here and "unit" in feed.source.tables


@contextlib.asynccontextmanager
async def open_sources(flags: SourceFlags, settings: Mapping[str, Mapping[str, object]]) -> AsyncIterator[LocalOrigin]:
    """`settings` adds config keys, by source type."""
    configured = sources_from_flags(flags, extra=settings)
    async with contextlib.AsyncExitStack() as stack:
        sources = [await stack.enter_async_context(each.open()) for each in configured]
        yield LocalOrigin(
            await stack.enter_async_context(_open_cache(sources)),
            files=[each.name for each in configured if each.type == "file"],
            replays=all(isinstance(source, Recording) for source in sources),
        )


@contextlib.asynccontextmanager
async def open_cached(origin: Origin, selector: Selector, progress: ProgressDisplay) -> AsyncIterator[LocalOrigin]:
    """A cache that will hold the selection. Of a daemon, it copies only the selection's kinds and scope."""
    if isinstance(origin, LocalOrigin):
        yield origin
        return
    assert isinstance(origin, DaemonOrigin)
    if origin.at is not None:
        async with _open_past(origin, selector) as cache:
            yield LocalOrigin(cache, daemon=origin)
        return
    await origin.when_ready(functools.partial(origin.check, selector), progress)
    kinds, client = selector.kinds, origin.client
    if selector.needs_models:
        with contextlib.suppress(Refused, NotReady, BadQuery):
            await origin.check(Selector(kinds=("model",)))
            kinds = (*kinds, "model")
    source = UpstreamSource(
        client.url,
        name=REPLICA_NAME,
        kinds=list(dict.fromkeys(kinds)),
        scope=selector.scope,
        token=client.token,
        ca_cert_file=client.ca_cert_file,
        idle_timeout=_LINK_IDLE_TIMEOUT,
    )
    async with _open_cache([source]) as cache:
        yield LocalOrigin(cache, daemon=origin)


@contextlib.asynccontextmanager
async def open_synced(origin: Origin, selector: Selector) -> AsyncIterator[LocalOrigin]:
    """A cache that holds the selection, with progress shown until it does. A recording has been played to its end."""
    progress = ProgressDisplay("Syncing")
    async with progress.shown(), open_cached(origin, selector, progress) as local:
        await local.synced(selector, progress)
        await progress.hide()
        yield local


@contextlib.asynccontextmanager
async def _open_past(origin: DaemonOrigin, selector: Selector) -> AsyncIterator[Cache]:
    """A past moment comes as a recording does."""
    assert origin.at is not None
    asked = {"source": selector.source, "scope": selector.scope, "at": origin.at.isoformat()}
    with tempfile.NamedTemporaryFile() as file:
        file.write(await origin.client.download("/v1/watch", kind=list(selector.kinds), **asked))
        file.flush()
        async with _open_cache([RecordingSource(file.name, name=REPLICA_NAME)]) as cache:
            yield cache


@contextlib.asynccontextmanager
async def _open_cache(sources: Sequence[Source]) -> AsyncIterator[Cache]:
    with manual_collection():
        async with open_cache(*sources) as cache, open_background() as nursery:
            nursery.start_soon(MemoryKeeper(engine_of(cache).state).run)
            yield cache
