"""Keeps a job with `recheck` from starting unless its entity still matches.

Any process may start it, on its own live data. Only the end of its occurrence ends it: a process that lags may not have
seen the failure yet, and must not take that for a recovery.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Mapping
from typing import Any

import msgspec
import trio

from cachewatch.base import BadQuery, NotReady, printable
from cachewatch.cache import MID_BATCH, SLICE, Key, Query, Selection, Unknown, feed_doubt, key_doubt
from cachewatch.reading import engine_of
from cachewatch.store import Conflict, NotFound, StoreError
from cachewatch.tasks import FailureLog, Signal

from ._matches import absence_doubt
from .jobs import Entry, Origin, View, update

_REST = 0.25
_REST_PER_JOB = 0.5e-3
_MOST_SELECTIONS = 1000
_GONE, _RECOVERED = "its entity is gone", "its entity no longer matches"
RECOVERIES = (_GONE, _RECOVERED)


class Rechecks:
    def __init__(self, view: View, triggers: Container[str], lease: float) -> None:
        self._view = view
        self._engine = engine_of(view.cache)
        self._state = self._engine.state
        self._triggers = triggers
        self._lease = lease
        self._failures = FailureLog("rechecking jobs")
        self._news = Signal()
        self._selections: dict[tuple[bytes, str, str, str], Selection] = {}
        #: The jobs that have been taken out of the queue, by name.
        self._held: dict[str, Entry] = {}
        #: By id, for the jobs of triggers that this process lacks.
        self._unmatched_since: dict[str, float] = {}
        view.queue.may_start = self._may_start

    async def run(self) -> None:
        with self._engine.listen(lambda feed: self._news.set()):
            while True:
                entries = self._view.entries.values()
                waiting = [each for each in entries if _rechecked(each) and each.status.state == "pending"]
                names, ids = {each.name for each in waiting}, {each.spec.id for each in waiting}
                self._held = {name: entry for name, entry in self._held.items() if name in names}
                self._unmatched_since = {id: at for id, at in self._unmatched_since.items() if id in ids}
                try:
                    for count, entry in enumerate(waiting if self._view.live else (), 1):
                        with contextlib.suppress(Conflict, NotFound):
                            await self._attend_to(entry)
                        if not count % (SLICE // 20):
                            await trio.lowlevel.checkpoint()
                except StoreError as error:
                    self._failures.record(error)
                await trio.sleep(_REST + len(waiting) * _REST_PER_JOB)
                if not waiting:
                    await self._news.wait()

    def _may_start(self, entry: Entry) -> bool:
        origin = _rechecked(entry)
        if origin is None or (
            self._is_open(origin) and self._objection(origin, entry.status.state == "working") is None
        ):
            return True
        self._held[entry.name] = entry
        self._news.set()
        return False

    async def _attend_to(self, entry: Entry) -> None:
        origin, records = _rechecked(entry), self._view.records
        assert origin is not None
        assert origin.occurrence is not None
        if not self._is_open(origin):
            if not origin.occurrence.stands(await records.store.get(origin.occurrence.kind, origin.occurrence.name)):
                why = _GONE if self._objection(origin) == _GONE else _RECOVERED
                await records.end(entry, "cancelled", f"not run: {why}")
            return
        if self._held.get(entry.name) is not entry:
            return
        objection, now = self._objection(origin), trio.current_time()
        if objection in RECOVERIES and origin.trigger not in self._triggers:
            # The trigger may have been removed, and then no one will end the occurrence.
            if now >= self._unmatched_since.setdefault(entry.spec.id, now) + 4 * self._lease:
                await records.end(entry, "cancelled", f"not run: {objection}")
            return
        self._unmatched_since.pop(entry.spec.id, None)
        if objection is None:
            del self._held[entry.name]
            self._view.put_back(entry)
            self._view.news.set()
        elif objection not in (*RECOVERIES, MID_BATCH) and not entry.status.message:
            await update(records.store, entry, message=f"waiting for a recheck: {printable(objection):.500}")

    def _is_open(self, origin: Origin) -> bool:
        """Whether the cache shows the occurrence, and not as ended."""
        assert origin.occurrence is not None
        row = self._view.rows(origin.occurrence.kind).get(origin.occurrence.name)
        return row is not None and origin.occurrence.stands(row.value)

    def _objection(self, origin: Origin, is_claimed: bool = False) -> str | None:
        return self.objection(origin.entity, origin.recheck or {}, is_claimed=is_claimed)

    def objection(
        self, key: Key, tests: Mapping[str, Any], *, scope_name: str = "", is_claimed: bool = False
    ) -> str | None:
        """Why the entity is not known to match now. A claimed job has just passed between two batches."""
        with self._state.lock:
            try:
                selection = self._selection(key, tests)
            except (BadQuery, NotReady) as error:
                return str(error)
            feeds = selection.feeds()
            if (table := selection.table_of(key)) is None or not feeds:
                return f"no feed reports {key}"
            for doubt in (*map(feed_doubt, feeds), key_doubt(table, key.scope, key.name, feeds)):
                if doubt and not (is_claimed and doubt == MID_BATCH):
                    return doubt
            if (row := table.source.rows(key.kind, key.scope).get(key.name)) is None:
                return absence_doubt(self._state, key._replace(scope=scope_name or key.scope)) or _GONE
            verdict = selection.verdict(table, row.value, key.scope)
        return verdict.reason if isinstance(verdict, Unknown) else None if verdict else _RECOVERED

    def _selection(self, key: Key, tests: Mapping[str, Any]) -> Selection:
        source, kind, scope, _ = key
        place = msgspec.json.encode(tests), source, kind, scope
        if (selection := self._selections.get(place)) is None or selection.layout != self._state.layout:
            if len(self._selections) >= _MOST_SELECTIONS:
                self._selections.clear()
            query = Query(kind, source=source, scope=scope, **tests)
            selection = self._selections[place] = Selection(self._state, query, patient=True)
        return selection


def _rechecked(entry: Entry) -> Origin | None:
    origin = entry.spec.origin
    return origin if origin is not None and origin.recheck is not None and origin.occurrence is not None else None
