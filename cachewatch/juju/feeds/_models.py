"""The feeds that report models: by Juju's watchers, for all models or for one, or by polling status."""

import contextlib
import math
import zlib
from typing import Protocol

import msgspec
import trio

from cachewatch.base import FeedError
from cachewatch.juju.api import Client, Connection, DeltaTranslator, Item, RpcError, Session, Wire, digest
from cachewatch.juju.model import STATUS_KINDS, WATCHED_KINDS, ModelRef
from cachewatch.juju.status import StatusReader
from cachewatch.pipeline import Feed, Sink

from ._fleet import Fleet, rest


class _Watcher(Wire):
    watcher_id: str


class WatchFeed(Feed):
    kinds = WATCHED_KINDS

    def __init__(self, client: Client, fleet: Fleet, model: ModelRef | None, name: str) -> None:
        self.name = name
        self.required = model is None
        self.scope, self.scope_name = (model.uuid, model.full_name) if model else (None, None)
        self.digest = digest
        self._client = client
        self._fleet = fleet
        self._translator = DeltaTranslator(fleet.pool, self._resync)
        self.translate = self._translator.translate  # type: ignore[method-assign, assignment]
        self._following = trio.CancelScope()
        self._returned = ""

    async def watch(self, sink: Sink) -> None:
        with await self._log_in(sink) as session, trio.CancelScope() as self._following:
            await self._follow(session.connection, sink)
        raise FeedError(f"the removed model {self._returned} is back, so the whole state is read again")

    async def _log_in(self, sink: Sink) -> Session:
        if self.scope is None:
            return await self._client.log_in(sink.alive)
        # After an outage, a thousand models must not all log in at once.
        async with self._fleet.turn(retry=False, meanwhile=lambda: rest(sink)):
            with self._fleet.paced():
                return await self._client.log_in(sink.alive, self.scope)

    async def _follow(self, connection: Connection, sink: Sink) -> None:
        facade = "AllWatcher" if self.scope else "AllModelWatcher"
        with self._fleet.paced() if self.scope else contextlib.nullcontext():
            watcher = await self._start(connection)
        self._translator.reading_state = True
        await sink.begin_snapshot()
        await connection.next_deltas(facade, watcher, sink.send)
        await sink.end_snapshot()
        self._translator.reading_state = False
        self._fleet.note_synced(self.scope)
        while True:
            await sink.send(await _next_batch(connection, facade, watcher))

    async def _start(self, connection: Connection) -> str:
        facade, method = ("Client", "WatchAll") if self.scope else ("Controller", "WatchAllModels")
        try:
            return (await connection.ask(facade, method, _Watcher)).watcher_id
        except RpcError as error:
            if error.is_unsupported:
                self._fleet.refused.add(method)
            self._fleet.login_outdated |= error.is_unsupported or error.is_denial
            raise

    def _resync(self, model_name: str) -> None:
        # Its children may have come first, and bounced off the tombstone.
        self._returned = model_name
        self._following.cancel()


async def _next_batch(connection: Connection, facade: str, watcher: str) -> list[Item]:
    """Unlike a snapshot, a batch of changes is sent whole, since waits look at the cache between batches."""
    batch: list[Item] = []

    async def gather(items: list[Item]) -> None:
        batch.extend(items)

    await connection.next_deltas(facade, watcher, gather)
    return batch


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
