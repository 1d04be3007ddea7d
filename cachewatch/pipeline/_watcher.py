"""The watcher actor: runs a feed's `watch`, and again with backoff whenever it fails."""

import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from functools import partial
from typing import Any

import trio

from cachewatch.base import FeedError, SourceStopped, describe_error, drop_tracebacks, format_duration, most_telling
from cachewatch.cache import FeedState, Forgotten, Kind, Reading, Steps, Writer, drop_kind
from cachewatch.tasks import Backoff, FailureLog

from ._controller import Call, Failed, FeedRun, Flush, ToTranslator
from ._requests import ReadingRequests
from ._source import Feed, Sink, Source


class Attempt(Sink):
    """What every sink is, with what only cachewatch's own sources may use of it."""

    @property
    def feed(self) -> FeedState:
        return self._run.state

    @property
    def writer(self) -> Writer:
        return self._writer

    @property
    def requests(self) -> ReadingRequests:
        return self._run.requests

    @property
    def broken_batch(self) -> Exception | None:
        """What reading one of its batches raised, which ended it."""
        return self._run.broken_batch

    async def call(self, work: Callable[[], Steps | None], concerns: Sequence[FeedState] | None = None) -> None:
        """Have the controller do some work, in order with what is sent."""
        await self._post(Call(work, concerns))

    async def until_asked(self, scope: str) -> None:
        """Return when a wait wants the scope read again, and that would not be too soon."""
        await self.requests.until_due(self.feed.source.name, scope)

    async def begin_snapshot(self) -> None:
        await super().begin_snapshot()
        if self.feed.polled and self.feed.scope is not None:
            self.requests.discard(self.feed.source.name, self.feed.scope)

    @contextlib.asynccontextmanager
    async def reading(self, scope: str) -> AsyncIterator[None]:
        """Read the scope's sampled fields and send the patches within. A FeedError says that it was not read."""
        self.requests.discard(self.feed.source.name, scope)
        reading = partial(Reading, self.feed.source, scope, trio.current_time())
        try:
            yield
        except FeedError as error:
            await self.note_reading(reading(describe_error(error)))
            raise
        await self.note_reading(reading())

    async def note_reading(self, reading: Reading) -> None:
        await self.call(partial(self._writer.state.note_reading, reading), [self.feed])

    async def sighted(
        self, feeds: Sequence[Feed], kinds: Sequence[Kind[Any]], deleted_scopes: Collection[str] = ()
    ) -> None:
        """`discovered` and `declare` in one step, for a feed whose omissions prove no deletion.

        What an omitted feed holds is forgotten, unless its scope was deleted. So is a kind that is no longer brought.
        """
        source, names = self.feed.source, {feed.name for feed in feeds}

        def work() -> Steps:
            for each in source.feeds.values():
                if each.parent == self.feed.name and each.name not in names and each.scope not in deleted_scopes:
                    each.readable = False  # so that the hand-over concludes nothing from it
            yield from self._set_feeds(feeds)
            kept = {self._writer.state.declare(source, kind) for kind in kinds}
            for table in [table for table in source.tables.values() if table not in kept]:
                if not any(each.has_kind(table.kind.names) for each in source.feeds.values()):
                    yield from drop_kind(self._writer, table)

        await self.call(work)

    async def lose_sight(self, feeds: Sequence[Feed], blind: Sequence[Feed]) -> None:
        """`discovered`, with feeds that will never sync: what the source holds in their scopes is forgotten."""
        source = self.feed.source

        def work() -> Steps:
            yield from self._set_feeds([*feeds, *blind])
            for each in blind:
                state = source.feeds[each.name]
                state.readable, state.status = False, "starting"  # it inherits nothing
                partitions = source.partitions_in(each.scope or "")
                for owner in {owner for partition in partitions for owner in partition.feeds}:
                    yield from self._writer.release(owner, partitions, Forgotten)

        await self.call(work)

    async def watch(self, feed: Feed) -> BaseException:
        """Watch until that fails, and return why."""
        try:
            with self._deadline:
                await feed.watch(self)
        except Exception as raised:
            error = most_telling(raised)
            if isinstance(error, SourceStopped):
                raise error from error.__cause__
            return self.broken_batch or error
        except BaseExceptionGroup as group:  # it failed just as it was stopped, which must not end the cache
            raise group.split(Exception)[1] or group from None
        finally:
            self._pace()
        if self._deadline.cancel_called:
            silence = f"no word from the upstream for {format_duration(self.idle_timeout)} (idle_timeout)"
            return self.broken_batch or FeedError(silence)
        return FeedError("the feed ended")


def attempt_of(sink: Sink) -> Attempt:
    assert isinstance(sink, Attempt)
    return sink


async def run_watcher(
    source: Source,
    feed: Feed,
    run: FeedRun,
    writer: Writer,
    channel: trio.MemorySendChannel[ToTranslator],
    set_feeds: Callable[[Sequence[Feed]], Steps],
) -> None:
    state, counters = run.state, run.state.source.counters
    backoff = Backoff(source.restart_min, source.restart_max)
    failures = FailureLog(str(state))
    while True:
        counters["starts"] += 1
        counters["data_starts"] += not state.discovers and not state.only_patches
        batches = state.batches
        run.attempt, run.broken_batch = trio.CancelScope(), None
        error = await Attempt(writer, run, channel, feed.idle_timeout or source.idle_timeout, set_feeds).watch(feed)
        counters["errors"] += 1
        counters["throttled"] += getattr(error, "code", None) == 429
        flush = Flush()
        await channel.send(Failed(describe_error(error)))
        await channel.send(flush)
        await flush.done.wait()  # only now are the feed's version and count of batches final
        failures.record(error)
        drop_tracebacks(error)
        if state.batches != batches:
            backoff.reset()
        await trio.sleep(max(backoff.next_delay(), error.retry_after if isinstance(error, FeedError) else 0))
        state.restarts += 1
