"""The feeds that report models, by Juju's watchers or by polling status, and what those of one source share."""

import contextlib
import math
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Protocol

import attrs
import msgspec
import trio

from cachewatch.base import FeedError
from cachewatch.cache import Shard
from cachewatch.juju._kinds import STATUS_KINDS, WATCHED_KINDS
from cachewatch.juju.api import Client, Connection, DeltaTranslator, Item, Login, RenewedLogin, RpcError, Wire, digest
from cachewatch.juju.model import ModelRef, ValuePool
from cachewatch.juju.status import StatusReader
from cachewatch.pipeline import Feed, Sink, attempt_of
from cachewatch.tasks import Signal, open_background

from ._budget import Budget
from ._departures import Departures
from ._details import ConfigReading, PolledDetails, Users

#: Attempts a second by all the failing feeds of single models together, unless routine polls make more.
_RETRY_RATE = 50


@attrs.frozen(kw_only=True)
class FeedSettings:
    source_name: str
    mode: str
    patterns: tuple[str, ...] | None
    poll_interval: float
    poll_concurrency: int
    poll_share: float
    config_interval: float
    watch_interval: float
    status_interval: float | None
    max_message_size: int
    idle_timeout: float
    shard: Shard | None = None

    @property
    def patience(self) -> float:
        """How long something that a feed can do without may hold it up."""
        return min(self.idle_timeout / 3, 30)


async def rest(sink: Sink) -> None:
    """Wait until cancelled, with nothing expected of the upstream."""
    with sink.resting():
        await trio.sleep_forever()


class Fleet:
    def __init__(self, settings: FeedSettings, visible: list[str]) -> None:
        self.settings = settings
        self._visible = visible
        self.pool = ValuePool()
        self.budget = Budget(settings.poll_share)
        self.users = Users()
        self.models: dict[str, ModelRef] = {}
        self.changed = Signal()
        """Set when `models` changes or a watcher has synced."""
        self.refused: set[str] = set()
        """Watch calls that this release of the controller lists a facade for, but does not serve."""
        self.login_outdated = False
        """A feed was refused something that the discovery's login had promised."""
        self._synced: set[str | None] = set()
        self._turns = trio.Semaphore(settings.poll_concurrency)
        # Models that hang must not take every turn from those that answer.
        self._retry_turns = trio.Semaphore(max(1, settings.poll_concurrency // 2))

    def set_models(self, models: Sequence[ModelRef]) -> list[str]:
        """Keep those of the shard that the patterns ask for, and return the patterns that matched none."""
        self._visible[:] = [ref.full_name for ref in models]
        patterns, shard = self.settings.patterns, self.settings.shard
        wanted = [ref for ref in models if patterns is None or any(map(ref.matches, patterns))]
        chosen = {ref.uuid: ref for ref in wanted if shard is None or shard.takes(ref.name)}
        if chosen != self.models:
            self.models = chosen
            self._synced &= {None, *chosen}
            self.budget.keep_only(chosen)
            self.users.keep_only(chosen)
            self.changed.set()
        return [pattern for pattern in patterns or () if not any(ref.matches(pattern) for ref in wanted)]

    @property
    def details_interval(self) -> float:
        """Between a model's slow readings. They go in the audit log, so all together come once a second at most."""
        return max(self.settings.config_interval, len(self.models))

    def note_synced(self, model_uuid: str | None) -> None:
        """Say that the watcher of a model, or of all, has delivered its snapshot."""
        self._synced.add(model_uuid)
        self.changed.set()

    def watched_models(self) -> list[str]:
        return [uuid for uuid in self.models if None in self._synced or uuid in self._synced]

    @contextlib.asynccontextmanager
    async def turn(self, *, retry: bool, meanwhile: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
        """Hold one of the `poll_concurrency` turns. `meanwhile` runs for as long as there is none to be had."""
        with contextlib.ExitStack() as held:
            for turns in (self._retry_turns, self._turns) if retry else (self._turns,):
                try:
                    turns.acquire_nowait()
                    held.callback(turns.release)
                except trio.WouldBlock:
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(meanwhile)
                        await turns.acquire()
                        held.callback(turns.release)
                        nursery.cancel_scope.cancel()
            yield

    @contextlib.contextmanager
    def paced(self) -> Iterator[None]:
        """Space out a model's failed attempts by the size of the fleet: each feed's backoff knows only of itself."""
        try:
            yield
        except FeedError as error:
            pause = min(len(self.models) / _RETRY_RATE, self.settings.poll_interval, 30)
            error.retry_after = max(error.retry_after, pause)
            raise


class _WatcherId(Wire):
    watcher_id: str


class WatchFeed(Feed):
    kinds = WATCHED_KINDS

    def __init__(self, client: Client, fleet: Fleet, departures: Departures, model: ModelRef | None, name: str) -> None:
        self.name = name
        self.required = model is None
        self.scope, self.scope_name = (model.uuid, model.full_name) if model else (None, None)
        self.digest = digest
        self._client = client
        self._fleet = fleet
        self._departures = departures
        self._translator = DeltaTranslator(fleet.pool, self._resync, fleet.users.amend)
        self.translate = self._translator.translate  # type: ignore[method-assign, assignment]
        self._following = trio.CancelScope()
        self._returned = ""

    async def watch(self, sink: Sink) -> None:
        with await self._log_in(sink) as login, trio.CancelScope() as self._following:
            await self._follow(login.connection, sink)
        raise FeedError(f"the removed model {self._returned} is back, so the whole state is read again")

    async def _log_in(self, sink: Sink) -> Login:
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
        if self.scope is None:
            await self._departures.check_snapshot(sink)
        await sink.end_snapshot()
        self._translator.reading_state = False
        self._fleet.pool.trim()
        self._fleet.note_synced(self.scope)
        while True:
            # Counted from the call, not its answer, so after a quiet spell the next one goes out at once.
            ask_again_at = trio.current_time() + self._fleet.settings.watch_interval
            batch = await _next_batch(connection, facade, watcher)
            await self._departures.screen(sink, batch)
            await sink.send(batch)
            del batch
            with sink.resting():
                await trio.sleep_until(ask_again_at)

    async def _start(self, connection: Connection) -> str:
        facade, method = ("Client", "WatchAll") if self.scope else ("Controller", "WatchAllModels")
        try:
            return (await connection.ask(facade, method, _WatcherId)).watcher_id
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

    async def read_config(self, sink: Sink, reading: ConfigReading) -> None: ...

    async def idle(self, sink: Sink) -> None:
        """Wait until cancelled, without running into the idle deadline unless the upstream is gone."""

    def close(self) -> None: ...


class ApiStatus:
    """Keeps its connection between polls: a login costs the controller more than most statuses."""

    def __init__(self, client: Client, model: ModelRef, patience: float) -> None:
        self._client = client
        self._model = model
        self._login = RenewedLogin(client, model.uuid, patience)

    async def read(self, sink: Sink) -> msgspec.Raw:
        login = await self._login.get(sink.alive)
        return await login.connection.call("Client", "FullStatus", {"patterns": []})

    async def read_config(self, sink: Sink, reading: ConfigReading) -> None:
        if self._login.current is not None:
            await reading.read_unaudited(self._login.current.connection)
        with contextlib.suppress(FeedError), await self._client.log_in(lambda: None, self._model.uuid) as login:
            await reading.read_audited(login)

    async def idle(self, sink: Sink) -> None:
        await (rest(sink) if self._login.current is None else self._login.current.connection.idle())

    def close(self) -> None:
        self._login.close()


class PollFeed(Feed):
    kinds = STATUS_KINDS
    polled = True

    def __init__(self, fleet: Fleet, model: ModelRef, name: str, channel: StatusChannel) -> None:
        self.name, self.scope, self.scope_name = name, model.uuid, model.full_name
        self._fleet = fleet
        self._model = model
        self._channel = channel
        self._reader = StatusReader(fleet.pool, live=True)
        self._details = PolledDetails(fleet.pool, fleet.users.amend)
        self._details_read_at = -math.inf
        self._allowance = fleet.budget.allowance("poll", model.uuid, fleet.settings.poll_interval)
        self._failing = False

    async def watch(self, sink: Sink) -> None:
        interval = self._fleet.settings.poll_interval
        try:
            await self._poll(sink, first=True)
            while True:
                with trio.move_on_at(self._next_moment(interval, trio.current_time())):
                    await self._idle_until_asked(sink)
                await self._poll(sink, first=False)
        except RpcError as error:
            # The controller is there and says no; asking faster than usual would not change its mind.
            error.retry_after = max(error.retry_after, min(interval, 30))
            raise
        finally:
            self._failing = True
            self._channel.close()

    async def _idle_until_asked(self, sink: Sink) -> None:
        async with open_background() as nursery:
            nursery.start_soon(self._channel.idle, sink)
            await attempt_of(sink).until_asked(self._model.uuid)

    async def _poll(self, sink: Sink, *, first: bool) -> None:
        while not self._allowance.is_ready:
            with trio.move_on_at(self._allowance.look_again_at):
                await self._channel.idle(sink)
        async with self._fleet.turn(retry=self._failing, meanwhile=lambda: self._channel.idle(sink)):
            await sink.begin_snapshot()
            with self._fleet.paced(), self._allowance.spending():
                status = await self._channel.read(sink)
        self._model = self._fleet.models.get(self._model.uuid, self._model)
        try:
            changes = await self._reader.read(status, lambda _: self._model, everything=first)
        except ValueError as error:
            raise FeedError(f"the status is not as expected: {error}", retry_after=1) from None
        del status
        others = self._details.note(changes.ops, complete=changes.complete)
        await self._read_details_if_due(sink)
        await sink.send(self._details.changes() + others)
        await sink.end_snapshot(sweep=changes.complete)
        sink.warn(self._allowance.slowdown())
        self._failing = False

    async def _read_details_if_due(self, sink: Sink) -> None:
        fleet = self._fleet
        allowance = fleet.budget.allowance("config", self._model.uuid, fleet.settings.config_interval)
        is_due = trio.current_time() >= self._next_moment(fleet.details_interval, self._details_read_at)
        if not ((is_due or self._details.has_unread_charm) and allowance.is_ready):
            return
        self._details_read_at = -math.inf  # in case the connection fails
        async with fleet.turn(retry=False, meanwhile=lambda: self._channel.idle(sink)):
            with allowance.spending(), trio.move_on_after(fleet.settings.patience):
                await self._channel.read_config(sink, self._details.new_reading())
        self._details_read_at = trio.current_time()

    def _next_moment(self, interval: float, after: float) -> float:
        """Each model has its own moment in the interval, which spreads the load on the controller."""
        if math.isinf(after) or math.isinf(interval):
            return after if math.isinf(after) else interval
        moment = interval * zlib.crc32(self._model.uuid.encode()) / 2**32
        after += 1e-6  # or rounding could give the moment that has just been
        return after + interval - (after - moment) % interval
