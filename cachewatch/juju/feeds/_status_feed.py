"""The feed that reads status beside the watchers, for what they never learn."""

import math
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import trio

from cachewatch.base import FeedError, describe_error, format_duration, some_of
from cachewatch.juju._joining import joiner_of
from cachewatch.juju.api import Client
from cachewatch.pipeline import Feed, Sink, attempt_of
from cachewatch.tasks import FailureLog

from ._models import Fleet
from ._overlay import Comparison

# The first readings of a small fleet should not be spread over a whole interval.
_MAX_GAP = 0.25
# Fewer patches wait for the end of the reading, so that a change of leader is one batch.
_LARGE_BATCH = 200
# From a hint that a pod has changed to the reading. Changes come in bursts, and one reading serves them all.
_SOON = 5.0


def _end_within(pause: trio.CancelScope, seconds: float) -> None:
    pause.deadline = min(pause.deadline, trio.current_time() + seconds)


class StatusFeed(Feed):
    """It owns no entity, and no read depends on it. Models that it cannot read are named in its warning."""

    name = "status"
    kinds = ()
    required = False
    idle_timeout = math.inf

    def __init__(self, client: Client, fleet: Fleet, interval: float) -> None:
        self._client = client
        self._fleet = fleet
        self._interval = interval
        self._problems: dict[str, str] = {}
        self._failures = FailureLog(f"reading status for {fleet.settings.source_name}")

    async def watch(self, sink: Sink) -> None:
        await sink.snapshot(())
        readers: dict[str, trio.CancelScope] = {}
        start_at = -math.inf
        async with trio.open_nursery() as nursery:
            while True:
                models = self._fleet.watched_models()
                for uuid in readers.keys() - models:
                    readers.pop(uuid).cancel()
                    self._note(sink, uuid, None)
                gap = min(self._interval / (len(self._fleet.models) or 1), _MAX_GAP)
                for uuid in models:
                    if uuid not in readers:
                        start_at = max(start_at + gap, trio.current_time())
                        readers[uuid] = trio.CancelScope()
                        nursery.start_soon(self._keep_reading, sink, uuid, start_at, readers[uuid])
                await self._fleet.changed.wait()

    async def _keep_reading(self, sink: Sink, uuid: str, start_at: float, scope: trio.CancelScope) -> None:
        with scope:
            attempt = attempt_of(sink)
            with trio.move_on_at(start_at):
                await attempt.until_asked(uuid)
            while True:
                pause = trio.CancelScope()
                joiner_of(attempt.feed.source).notes[uuid].on_doubt = partial(_end_within, pause, _SOON)
                try:
                    async with attempt.reading(uuid):
                        await self._patch(sink, uuid)
                except FeedError as error:
                    self._note(sink, uuid, error)
                else:
                    self._note(sink, uuid, None)
                _end_within(pause, self._interval)
                with pause:
                    await attempt.until_asked(uuid)

    async def _patch(self, sink: Sink, uuid: str) -> None:
        comparison = Comparison(uuid, attempt_of(sink).feed.source, self._fleet.pool)

        async def drain(reply: bytearray) -> None:
            comparison.drain(reply)
            if comparison.pending >= _LARGE_BATCH:
                await sink.send(comparison.take_patches())

        comparison.finish(await self._read(uuid, drain))
        await sink.send(comparison.take_patches())
        await sink.flush()
        if comparison.unreadable:
            raise FeedError(f"cannot decode {some_of(comparison.unreadable, 3)}")

    async def _read(self, uuid: str, drain: Callable[[bytearray], Awaitable[None]]) -> msgspec.Raw:
        limit = self._fleet.settings.idle_timeout
        allowance = self._fleet.budget.allowance("status", uuid, self._interval)
        await allowance.wait()
        async with self._fleet.turn(retry=uuid in self._problems, meanwhile=trio.sleep_forever):
            with (
                trio.move_on_after(limit),
                allowance.spending(),
                await self._client.log_in(lambda: None, uuid) as login,
            ):
                return await login.connection.call("Client", "FullStatus", {"patterns": []}, drain)
        raise FeedError(f"no status within {format_duration(limit)} (idle_timeout)")

    def _note(self, sink: Sink, uuid: str, error: FeedError | None) -> None:
        model = self._fleet.models.get(uuid)
        if error is not None and model is not None:
            self._problems[uuid] = f"{model.full_name} ({describe_error(error)})"
            self._failures.record(FeedError(self._problems[uuid]))
        elif self._problems.pop(uuid, None) is None:
            return
        problems = some_of(self._problems.values(), 3)
        sink.warn(f"leaders and lost agents may be out of date in {problems}" if problems else None)
