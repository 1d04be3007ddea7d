"""A feed that reads one model's status again and again, and sends the differences."""

import math
import zlib
from typing import Protocol

import msgspec
import trio

from cachewatch.pipeline import Feed, FeedError, Sink

from ._client import Client, Session
from ._fleet import Fleet, ModelRef, rest
from ._kinds import STATUS_KINDS
from ._rpc import RpcError
from ._status import StatusReader


class StatusChannel(Protocol):
    """A way to get one model's status."""

    async def read(self, sink: Sink) -> bytes | msgspec.Raw: ...

    async def idle(self, sink: Sink) -> None:
        """Wait until cancelled, without running into the idle deadline unless the upstream is gone."""

    def close(self) -> None: ...


class ApiStatus:
    """Keeps its connection between polls: a login costs the controller more than most statuses."""

    def __init__(self, client: Client, model: ModelRef) -> None:
        self._client = client
        self._model = model
        self._session: Session | None = None

    async def read(self, sink: Sink) -> msgspec.Raw:
        if self._session is None:
            self._session = await self._client.log_in(sink.alive, self._model.uuid)
        return await self._session.connection.call("Client", "FullStatus", {"patterns": []})

    async def idle(self, sink: Sink) -> None:
        await (rest(sink) if self._session is None else self._session.connection.idle())

    def close(self) -> None:
        if self._session is not None:
            self._session.connection.close()
            self._session = None


class PollFeed(Feed):
    kinds = STATUS_KINDS
    polled = True

    def __init__(self, fleet: Fleet, model: ModelRef, name: str, channel: StatusChannel) -> None:
        self.name, self.scope, self.scope_name = name, model.uuid, model.full_name
        self._fleet = fleet
        self._model = model
        self._channel = channel
        self._reader = StatusReader(fleet.pool, live=True)
        self._failing = False

    async def watch(self, sink: Sink) -> None:
        interval = self._fleet.plan.poll_interval
        try:
            await self._poll(sink, first=True)
            while True:
                with trio.move_on_at(self._next_poll(interval)):
                    await self._channel.idle(sink)
                await self._poll(sink, first=False)
        except RpcError as error:
            # The controller is there and says no; asking faster than usual would not change its mind.
            error.retry_after = max(error.retry_after, min(interval, 30))
            raise
        finally:
            self._failing = True
            self._channel.close()

    async def _poll(self, sink: Sink, *, first: bool) -> None:
        async with self._fleet.turn(retry=self._failing, meanwhile=lambda: self._channel.idle(sink)):
            await sink.begin_snapshot()
            with self._fleet.paced():
                status = await self._channel.read(sink)
        self._model = self._fleet.models.get(self._model.uuid, self._model)
        try:
            reading = await self._reader.read(status, lambda _: self._model, everything=first)
        except ValueError as error:
            raise FeedError(f"the status is not as expected: {error}", retry_after=1) from None
        del status
        await sink.send(reading.ops)
        await sink.end_snapshot(sweep=reading.complete)
        self._failing = False

    def _next_poll(self, interval: float) -> float:
        """Each model has its own moment in the interval, which spreads the load on the controller."""
        if math.isinf(interval):
            return interval
        moment = interval * zlib.crc32(self._model.uuid.encode()) / 2**32
        now = trio.current_time()
        return now + interval - (now - moment) % interval
