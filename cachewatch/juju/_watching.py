"""The feeds that follow Juju's watchers: one for all models, or one for each."""

import contextlib

import trio

from cachewatch.pipeline import Feed, FeedError, Sink

from ._client import Client, Session
from ._fleet import Fleet, ModelRef, rest
from ._kinds import WATCHED_KINDS
from ._rpc import Connection, RpcError
from ._splitter import Item
from ._translator import DeltaTranslator, digest
from ._wire import Wire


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
