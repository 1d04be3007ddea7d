"""This process's picture of the jobs, kept up to date from the store's feed. It may lag; writes never rely on it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import trio

from cachewatch.cache import Added, Change, FeedState, Updated
from cachewatch.pipeline import Engine, Signal
from cachewatch.store import Record, StoreError

from ..pools._ledger import LEDGER_KIND, Ledger
from ._entry import HISTORY_KIND, JOB_KIND, Entry, decode
from ._queue import Queue

log = logging.getLogger("cachewatch.control")


class View:
    def __init__(self, engine: Engine, source: str, ledger: Ledger) -> None:
        self._engine = engine
        self._ledger = ledger
        self.source = source
        #: Every job record, by name.
        self.entries: dict[str, Entry] = {}
        #: The name under which each job stands, by id.
        self.names: dict[str, str] = {}
        #: The pending jobs, less those that have a grant.
        self.queue = Queue()
        #: For each record that someone should be moving on: since when, on our clock, no one has.
        self.unchanged_since: dict[str, float] = {}
        #: By job id.
        self.history: dict[str, Record] = {}
        self.awaited: dict[str, list[trio.Event]] = {}
        #: Set after each batch from the store.
        self.news = Signal()
        #: Told of each new state of a job that is being worked on or has ceased to be, and of None when it is gone.
        self.on_claimed_change: Callable[[str, Entry | None], None] = lambda name, entry: None

    def feeds(self) -> list[FeedState]:
        source = self._engine.state.sources.get(self.source)
        return list(source.feeds.values()) if source else []

    @property
    def live(self) -> bool:
        return bool(feeds := self.feeds()) and all(feed.status == "live" for feed in feeds)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        engine = self._engine
        with engine.state.lock:
            for table in engine.state.tables(None, self.source):
                for partition in table.partitions.values():
                    self._observe([Added(row.key, row.value, 0) for row in partition.rows.values()])
            engine.state.observers.append(self._observe)
            engine.listeners[self._settled] = None
        try:
            yield
        finally:
            engine.state.observers.remove(self._observe)
            del engine.listeners[self._settled]

    def put_back(self, entry: Entry) -> None:
        """Return a job to the queue, unless there has been news of it since it was taken out."""
        if self.entries.get(entry.name) is entry:
            self.queue.add(entry)

    def _settled(self, feed: FeedState | None) -> None:
        if feed is None or feed.source.name == self.source:
            self.news.set()

    def _observe(self, changes: list[Change[Any]]) -> None:
        if not changes or changes[0].key.source != self.source:
            return
        for change in changes:
            kind, record, present = change.key.kind, change.value, isinstance(change, Added | Updated)
            try:
                if kind == JOB_KIND:
                    self._job_changed(record, present)
                elif kind == HISTORY_KIND:
                    self._history_changed(record, present)
                elif kind == LEDGER_KIND and present:
                    self._ledger.observe(record)
            except StoreError as error:
                log.error("%s", error)

    def _job_changed(self, record: Record, present: bool) -> None:
        name, since = record.name, self.unchanged_since.pop(record.name, None)
        if (old := self.entries.pop(name, None)) is not None:
            self.queue.discard(name)
            for request in (old.spec, *old.spec.following):
                self.names.pop(request.id, None)
        new = decode(record) if present else None
        if new is not None:
            self.entries[name] = new
            for request in (new.spec, *new.spec.following):
                self.names[request.id] = name
            if new.status.state == "pending":
                self.queue.add(new)
            if new.status.state != "pending" or new.status.in_question:
                same = since is not None and old is not None and _pulse(old) == _pulse(new)
                self.unchanged_since[name] = since if same and since is not None else trio.current_time()
        if any(entry is not None and entry.status.state == "working" for entry in (old, new)):
            self.on_claimed_change(name, new)

    def _history_changed(self, record: Record, present: bool) -> None:
        id = record.name.rpartition("-")[2]
        if not present:
            self.history.pop(id, None)
            return
        self.history[id] = record
        for event in self.awaited.get(id, ()):
            event.set()


def _pulse(entry: Entry) -> tuple[object, ...]:
    """What only the one in charge of a job changes: a cancel or a follow-up must not pass for a renewal."""
    return entry.spec.id, entry.status.state, entry.status.epoch, entry.status.renewals
