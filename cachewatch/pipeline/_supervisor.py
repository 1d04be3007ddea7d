"""Starts and stops sources and their feeds. Its methods run in the controller's turn."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial

import attrs
import trio

from cachewatch.cache import FeedState, SourceState, Steps, Writer, drop_kind, drop_source, hand_over, retire

from ._controller import Envelope, FeedRun, ToTranslator
from ._requests import ReadingRequests
from ._source import Feed, Source
from ._translator import Translator
from ._watcher import run_watcher

log = logging.getLogger("cachewatch")

_CLOSE_TIMEOUT = 5.0


@attrs.define(eq=False)
class _SourceRun:
    source: Source
    state: SourceState
    runs: dict[str, tuple[Feed, FeedRun]] = attrs.Factory(dict)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    nursery: trio.Nursery | None = None
    requests: ReadingRequests = attrs.Factory(ReadingRequests)


class Supervisor:
    def __init__(self, writer: Writer, controller: trio.MemorySendChannel[Envelope]) -> None:
        self._state = writer.state
        self._writer = writer
        self._controller = controller
        self._running: dict[str, _SourceRun] = {}

    @property
    def sources(self) -> list[Source]:
        return [running.source for running in self._running.values()]

    def set_sources(self, nursery: trio.Nursery, wanted: dict[Source, Sequence[Feed] | None]) -> Steps:
        """Run exactly these sources, each with its first feeds. Those that run already are left alone."""
        by_name = {source.name: source for source in wanted}
        for name, running in list(self._running.items()):
            if by_name.get(name) is not running.source:
                self._stop_source(self._running.pop(name))
                if type(by_name.get(name)) is not type(running.source):
                    yield from drop_source(self._writer, running.state)
        for source, feeds in wanted.items():
            if source.name not in self._running:
                running = self._running[source.name] = _SourceRun(source, self._state_for(source))
                running.state.on_request = running.requests.add
                yield from self._set_feeds(running, None, feeds or ())
                yield from self._drop_unwanted_kinds(running)
                nursery.start_soon(self._run_source, running, name=f"cachewatch source {source.name}")

    def _state_for(self, source: Source) -> SourceState:
        """The source's place in the cache, with whatever a predecessor or a warm start left in it."""
        state = self._state.sources.get(source.name)
        if state is None:
            self._state.add_source(state := SourceState(source.name))
        if state.identity != source.identity():
            state.reconfigure(source.identity())
        state.required, state.reveal = source.required, source.reveal
        self._state.layout += 1  # streams must learn of new `reveal` patterns
        for carried in state.carried():
            carried.required, carried.reveal = source.required, source.reveal
        for kind in source.kinds:
            self._state.declare(state, kind)
        return state

    def _drop_unwanted_kinds(self, running: _SourceRun) -> Steps:
        feeds = running.state.feeds.values()
        for table in list(running.state.tables.values()):
            if table.kind not in running.source.kinds and not any(feed.may_bring(table) for feed in feeds):
                yield from drop_kind(self._writer, table)

    def _stop_source(self, running: _SourceRun) -> None:
        running.scope.cancel()
        for _, run in running.runs.values():
            run.scope.cancel()
        for feed in running.state.feeds.values():
            self._writer.interrupt(feed)
            feed.confirmed = feed.attempted = False

    def _set_feeds(self, running: _SourceRun, parent: str | None, feeds: Sequence[Feed]) -> Steps:
        source = running.state
        wanted = {feed.name: feed for feed in feeds}
        layout = self._state.layout
        for state in [state for state in source.feeds.values() if state.parent == parent and state.runs_here]:
            if state.name not in wanted or _role(wanted[state.name]) != _role(state):
                self._retire(running, state)
        for feed in feeds:
            if feed.name not in running.runs:
                self._start_feed(running, parent, feed)
        if self._state.layout != layout:
            yield from hand_over(self._writer, source)

    def _retire(self, running: _SourceRun, state: FeedState) -> None:
        if state.name in running.runs:
            running.runs.pop(state.name)[1].scope.cancel()
        retire(self._writer, state)
        for child in [child for child in running.state.feeds.values() if child.parent == state.name]:
            self._retire(running, child)

    def _start_feed(self, running: _SourceRun, parent: str | None, feed: Feed) -> None:
        state = running.state.feeds.get(feed.name)
        if state is not None and state.parent != parent:
            self._retire(running, state)
            state = None
        if state is None:
            kinds, scope, polled, discovers = _role(feed)
            state = FeedState(
                source=running.state, name=feed.name, kinds=kinds, scope=scope, polled=polled, discovers=discovers
            )
            state.parent = parent
            self._state.add_feed(state)
        state.scope_name = feed.scope_name
        self._state.set_coverage(state, feed.coverage or running.source.coverage)
        running.state.feeds_changed()
        state.required = running.source.required and (parent is None if feed.required is None else feed.required)
        running.runs[feed.name] = feed, (run := FeedRun(state, running.requests))
        if running.nursery is not None:
            running.nursery.start_soon(self._run_feed, running, feed, run, name=f"cachewatch feed {state}")

    async def _run_source(self, running: _SourceRun) -> None:
        try:
            with running.scope:
                async with trio.open_nursery() as running.nursery:
                    for feed, run in running.runs.values():
                        running.nursery.start_soon(
                            self._run_feed, running, feed, run, name=f"cachewatch feed {run.state}"
                        )
                    await trio.sleep_forever()
        finally:
            with trio.move_on_after(_CLOSE_TIMEOUT, shield=True):
                try:
                    await running.source.aclose()
                except Exception:
                    log.exception("source %s failed to close", running.source.name)

    async def _run_feed(self, running: _SourceRun, feed: Feed, run: FeedRun) -> None:
        send, receive = trio.open_memory_channel[ToTranslator](1)
        with run.scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(Translator(feed, run, self._controller).run, receive)
                set_feeds = partial(self._set_feeds, running, feed.name)
                await run_watcher(running.source, feed, run, self._writer, send, set_feeds)


def _role(feed: Feed | FeedState) -> tuple[frozenset[str] | None, str | None, bool, bool]:
    """A feed of the same name for which any of this differs is another feed."""
    return None if feed.kinds is None else frozenset(feed.kinds), feed.scope, feed.polled, feed.discovers
