"""The watcher actor: runs a feed's `watch`, and again with backoff whenever it fails."""

import trio

from cachewatch.base import FeedError, SourceStopped, describe_error, drop_tracebacks, format_duration, most_telling
from cachewatch.cache import Writer
from cachewatch.tasks import Backoff, FailureLog

from ._messages import Failed, FeedRun, Flush, ToTranslator
from ._sink import Sink


async def run_watcher(writer: Writer, run: FeedRun, channel: trio.MemorySendChannel[ToTranslator]) -> None:
    feed, counters = run.state, run.state.source.counters
    backoff = Backoff(run.source.restart_min, run.source.restart_max)
    failures = FailureLog(str(feed))
    while True:
        counters["starts"] += 1
        counters["data_starts"] += not feed.discovers and not feed.only_patches
        batches = feed.batches
        error = await _attempt(writer, run, channel)
        counters["errors"] += 1
        flush = Flush()
        await channel.send(Failed(describe_error(error)))
        await channel.send(flush)
        await flush.done.wait()  # only now are the feed's version and count of batches final
        failures.record(error)
        drop_tracebacks(error)
        if feed.batches != batches:
            backoff.reset()
        await trio.sleep(max(backoff.next_delay(), error.retry_after if isinstance(error, FeedError) else 0))
        feed.restarts += 1


async def _attempt(writer: Writer, run: FeedRun, channel: trio.MemorySendChannel[ToTranslator]) -> BaseException:
    """Watch until that fails, and return why."""
    run.attempt, run.broken_batch = trio.CancelScope(), None
    sink = Sink(writer, run, channel)
    try:
        with run.attempt:
            await run.feed.watch(sink)
    except Exception as raised:
        error = most_telling(raised)
        if isinstance(error, SourceStopped):
            raise error from error.__cause__
        return run.broken_batch or error
    finally:
        sink._pace()
    if run.attempt.cancel_called:
        silence = f"no word from the upstream for {format_duration(sink.idle_timeout)} (idle_timeout)"
        return run.broken_batch or FeedError(silence)
    return FeedError("the feed ended")
