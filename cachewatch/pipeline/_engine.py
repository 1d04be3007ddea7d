"""Wires the actors of one cache together, and tells those who listen what the controller has done."""

from __future__ import annotations

import logging
import math
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import attrs
import trio

from cachewatch.base import BadQuery, Closed, ConfigError, NotReady, describe_error
from cachewatch.cache import (
    Change,
    FeedState,
    Key,
    Page,
    Query,
    Schema,
    Selection,
    State,
    Steps,
    Writer,
    is_reachable,
    read_page,
    schemas_are_coming,
)
from cachewatch.tasks import Portal, Turns, call_soon, wall_clock

from ._controller import Call, Controller, Envelope, Flush
from ._gate import Gate, Gatekeeper, ReadinessRule
from ._source import Feed, Source, check_feeds, check_sources
from ._supervisor import Supervisor

log = logging.getLogger("cachewatch")

T = TypeVar("T")

#: Each holds lists as long as what it scans, and none waits for a client.
_SCANS_AT_ONCE = 8
_SCHEMA_TIMEOUT = 5.0


@attrs.frozen
class AppliedBatch:
    """What `on_batch` is told: a whole batch or snapshot is in the cache.

    Attributes:
        source: The name of its source.
        feed: The name of its feed.
        revision: The cache's revision after it.
    """

    source: str
    feed: str
    revision: int


class _Recorder(Protocol):
    """A `history.Recorder`, as far as this layer can know it. `reading.past_of` gives its `past` a type."""

    @property
    def past(self) -> object: ...

    def trouble(self) -> str | None: ...


class Engine:
    def __init__(
        self,
        rule: ReadinessRule,
        gate: Gate | None = None,
        on_batch: Callable[[AppliedBatch], object] | None = None,
        state: State | None = None,
    ) -> None:
        self.state = state or State(trio.lowlevel.current_clock().current_time, wall_clock())
        self.writer = Writer(self.state)
        self.rule = rule
        self.gate = Gatekeeper(self.state, gate)
        self.run_id = secrets.token_hex(6)
        self.closed = False
        self._ended_by: BaseException | None = None
        #: What `listen` has registered. Dicts serve as ordered sets.
        self.listeners: dict[Callable[[FeedState | None], None], None] = {}
        self._quoted: dict[Callable[[], None], None] = {}
        self._unread: dict[Callable[[], int], None] = {}
        #: Each gives more Prometheus metric families to a scrape, on any thread.
        self.collectors: list[Callable[[], Iterable[Any]]] = []
        #: None unless history is kept.
        self.history: _Recorder | None = None
        #: A long read takes one before each slice, so that the feeds and probes never wait for many.
        self.turns = Turns()
        self._scans = trio.Semaphore(_SCANS_AT_ONCE)
        self._on_batch = on_batch
        self._send, self._receive = trio.open_memory_channel[Envelope](2)
        self._supervisor = Supervisor(self.writer, self._send)
        self._fetcher = SchemaFetcher(self)
        self._nursery: trio.Nursery | None = None
        #: The way to its loop from other threads, once it has started.
        self.portal: Portal | None = None

    @property
    def sources(self) -> list[Source]:
        return self._supervisor.sources

    @contextmanager
    def listen(
        self,
        settled: Callable[[FeedState | None], None] | None = None,
        *,
        changed: Callable[[list[Change[Any]]], None] | None = None,
        quoted: Callable[[], None] | None = None,
        unread: Callable[[], int] | None = None,
    ) -> Iterator[None]:
        """Be called, with the lock held, for the length of a block. No callback may block or raise.

        `settled`: a feed has ended a batch, or its health has changed; None stands for any feed, and for the close.
        `changed`: changes in order, a slice at a time. While no one takes them, none are made.
        `quoted`: another process is given a revision, from which it may later want to go on.
        `unread`: asks how far the listener's own reader is behind.
        """
        offered: list[tuple[dict[Any, None], object]] = [
            (self.listeners, settled),
            (self.state.observers, changed),
            (self._quoted, quoted),
            (self._unread, unread),
        ]
        given = [(callbacks, callback) for callbacks, callback in offered if callback is not None]
        with self.state.lock:
            for callbacks, callback in given:
                callbacks[callback] = None
        try:
            yield
        finally:
            with self.state.lock:
                for callbacks, callback in given:
                    del callbacks[callback]

    async def until(self, is_done: Callable[[], object]) -> None:
        """Wait until `is_done()`, which is asked now and whenever a feed settles, or until the cache closes."""
        done = trio.Event()

        def look(feed: FeedState | None) -> None:
            if not done.is_set() and (is_done() or self.closed):
                done.set()

        with self.listen(look):
            look(None)
            await done.wait()

    def unread(self) -> int:
        """How far the slowest watch in this process is behind."""
        with self.state.lock:
            return max((count() for count in self._unread), default=0)

    def plan(self, sources: Sequence[Source]) -> dict[Source, Sequence[Feed] | None]:
        """Validate sources, and ask those that don't run yet for their feeds."""
        check_sources(sources)
        types = {source.name: type(source) for source in sources}
        for staying in [source for source in self.sources if types.get(source.name) is type(source)]:
            for carried in self.state.sources[staying.name].carried():
                if carried.name in types:
                    raise ConfigError(f"source {carried.name}", f"{staying.name} already brings one of that name")
        plan = {source: None if source in self.sources else list(source.feeds()) for source in sources}
        for source, feeds in plan.items():
            check_feeds(source.name, feeds or ())
        return dict(plan)

    def start(self, nursery: trio.Nursery, plan: dict[Source, Sequence[Feed] | None]) -> None:
        self._nursery, self.portal = nursery, Portal(nursery, self.closed_error)
        self._fetcher.take_requests()
        controller = Controller(self.writer, settled=self.settle, applied=self._applied)
        with self.state.lock:
            for _ in self._supervisor.set_sources(nursery, plan):
                pass
        self.settle(None)
        nursery.start_soon(controller.run, self._receive, name="cachewatch controller")
        nursery.start_soon(self.gate.run, partial(self.settle, None), name="cachewatch gate")
        nursery.start_soon(self._fetcher.run, name="cachewatch schemas")

    def close(self, ended_by: BaseException | None) -> None:
        """The actors have ended: what is left can still be read, as stale."""
        with self.state.lock:
            self.closed, self._ended_by = True, ended_by
            reason = str(self.closed_error())
            for feed in self.state.feeds():
                feed.error, feed.in_batch = reason, False
                self.state.set_status(feed, "stale" if feed.readable else "starting")
            for listener in list(self.listeners):
                listener(None)
        if self.portal is not None:
            self.portal.close()

    def closed_error(self) -> Closed:
        cause = self._ended_by
        error = Closed("the cache is closed" if cause is None else f"the cache has ended: {describe_error(cause)}")
        error.__cause__ = cause
        return error

    async def set_sources(self, sources: Sequence[Source]) -> None:
        """Run exactly these sources. An object that runs already is untouched; a new one of the same name and type
        takes over its predecessor's data, as stale until it has synced. ConfigError leaves everything as it was.
        """
        assert self._nursery is not None
        await self.call(partial(self._supervisor.set_sources, self._nursery, self.plan(sources)))

    async def call(self, work: Callable[[], Steps | None]) -> None:
        """Have the controller do some work in its turn, and wait for it."""
        if self.closed:
            raise self.closed_error()
        flush = Flush()
        await self._send.send((None, Call(work)))
        await self._send.send((None, flush))
        await flush.done.wait()

    async def learn(self, query: Query) -> None:
        """Wait for the schemas that the query's paths are checked against. On another loop, it does nothing."""
        if query.tests and trio.lowlevel.in_trio_task() and trio.lowlevel.current_trio_token() is self._fetcher.token:
            with self.state.lock, suppress(BadQuery, NotReady):
                Selection(self.state, query)  # it asks for them
            if schemas_are_coming(self.state, query):
                await self.until(lambda: not schemas_are_coming(self.state, query))

    async def page(self, query: Query, *, after: Key | None = None, limit: int, fresh: bool = False) -> Page:
        """One page of a list, without holding up the event loop however much must be filtered."""
        await self.learn(query)
        read = partial(read_page, self.state, query, after, limit, fresh)
        if self._scans.value:
            self._scans.acquire_nowait()
        elif done := self.state.step(read()):  # a short one need not queue
            return done[0]
        else:
            await self._scans.acquire()
        try:
            return await self.in_slices(read())
        finally:
            self._scans.release()

    async def in_slices(self, steps: Generator[None, None, T]) -> T:
        self._expect_resume()  # from the revision at which the read began
        while (done := self.state.step(steps)) is None:
            await trio.lowlevel.checkpoint()
            await self.turns.take()
        return done[0]

    def revision_text(self, revision: int) -> str:
        """A revision as other processes get it. It names the run, since the count starts again with each."""
        return f"{self.run_id}-{revision}"

    def quote_revision(self, revision: int) -> str:
        """`revision_text`, for the answer to a read."""
        self._expect_resume()
        return self.revision_text(revision)

    def _expect_resume(self) -> None:
        with self.state.lock:
            for callback in self._quoted:
                callback()

    def is_ready(self) -> bool:
        with self.state.lock:
            return not self.closed and self.rule.is_ready(self.state, self.gate.opened.is_set())

    def settle(self, feed: FeedState | None) -> None:
        with self.state.lock:
            self.gate.check()
            for listener in list(self.listeners):
                listener(feed)

    def _applied(self, feed: FeedState) -> None:
        if self._on_batch is not None:
            try:
                self._on_batch(AppliedBatch(feed.source.name, feed.name, self.state.revision))
            except Exception:
                log.exception("on_batch failed")


class SchemaFetcher:
    """Fetches the schemas that queries ask for, each from the source that brought the kind."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._state = engine, engine.state
        self._send, self._wanted = trio.open_memory_channel[tuple[str, str]](math.inf)  # one for each table at most
        self.token: trio.lowlevel.TrioToken | None = None

    def take_requests(self) -> None:
        token = self.token = trio.lowlevel.current_trio_token()
        self._state.schemas.fetch = lambda source, kind: call_soon(token, self._send.send_nowait, (source, kind))

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            async for source, kind in self._wanted:
                nursery.start_soon(self._renew, source, kind)

    async def _renew(self, source: str, kind: str) -> None:
        state = self._state
        learnt = state.schemas[source, kind]
        await self._engine.until(
            lambda: all(is_reachable(table) for table in state.tables(kind, None) if table.source.name == source)
        )
        schema = learnt.schema
        try:
            with trio.fail_after(_SCHEMA_TIMEOUT):
                schema = await self._fetch(source, kind)
        except Exception as error:  # the last one stays
            log.info("cannot fetch the schema of %s/%s: %s", source, kind, describe_error(error))
        with state.lock:
            learnt.schema, learnt.tried_at, learnt.fetching = schema, state.clock(), False
            state.layout += 1
            self._engine.settle(None)

    async def _fetch(self, name: str, kind: str) -> Schema | None:
        held = self._state.sources[name]
        owner = held.carrier.source.name if held.carrier else name
        [source] = [source for source in self._engine.sources if source.name == owner]
        return await source.fetch_schema(name, held.tables[kind].kind)
