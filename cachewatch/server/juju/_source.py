"""One Juju source as its clients share it: when it may be read, and the watchers that follow it.

Changes are set aside until their model is between batches, so a watcher's queue only ever holds whole ones.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

import trio

from cachewatch.base import BadQuery, CachewatchError, Stale, encode_json, some_of
from cachewatch.cache import (
    CHANGE_SIZE,
    Added,
    Change,
    FeedState,
    Forgotten,
    Query,
    Removed,
    Row,
    Selection,
    SourceState,
    assess,
    check_covered,
    selection_doubts,
    weigh,
)
from cachewatch.juju import STATUS_KINDS, Model, Relation, answers
from cachewatch.juju.protocol import STOPPED, AllWatcher, Refusal, unknown_model
from cachewatch.juju.views import ModelData, is_juju
from cachewatch.pipeline import Engine

T = TypeVar("T")


class CacheWatcher(AllWatcher[Any]):
    """Once interrupted it goes on taking notes, so that its client's next watcher can tell what was removed meanwhile.

    Clients keep their entities when they watch again, and would otherwise keep those for ever.
    """

    def __init__(self, source: "ServedSource", model: str | None) -> None:
        super().__init__(model)
        self._source = source
        self._removed_size = 0
        #: The removals that the snapshot begins with.
        self._owed: dict[tuple[str, str, str], tuple[bool, bytes, Any]] = {}
        #: Whether the client has been told that it stopped, or has stopped it.
        self.released = False

    @property
    def size(self) -> int:
        """Only removed entities count in full: the others are the cache's own."""
        return len(self._pending) * CHANGE_SIZE + self._removed_size if self._pending else 0

    def encode(self, kind: str, entity: Any) -> bytes:
        if self not in self._source.watchers:  # so a slow client lets go of its snapshot too
            raise trio.BrokenResourceError
        return encode_json(answers.delta_entity(self._source.redacted(entity)))

    def hear(self, changes: list[Change[Any]]) -> None:
        if not self._pending:
            self._removed_size = 0
        for change in changes:
            key, value, is_removed = change.key, change.value, isinstance(change, Removed)
            if isinstance(change, Forgotten):
                self._pending.pop((key.scope, answers.DELTA_KINDS[type(value)], _name(change)), None)
                self.interrupt(f"the cache can no longer see {key.kind} {key.name}")
                continue
            self._removed_size += weigh(value) if is_removed else 0
            verb, existed = b"remove" if is_removed else b"change", not isinstance(change, Added)
            self.note(key.scope, answers.DELTA_KINDS[type(value)], _name(change), verb, value, existed)

    def start_with(self, rows: list[Row]) -> None:
        self._owed = {key: note for key, note in self._pending.items() if note[1] == b"remove"}
        owed = [(key[1], verb, entity) for key, (_, verb, entity) in self._owed.items()]
        self.begin(chain(owed, ((answers.DELTA_KINDS[type(row.value)], b"change", row.value) for row in rows)))

    def take(self, extra: Iterable[bytes] = ()) -> Iterator[bytes]:
        self._owed = {}
        return super().take(extra)

    def interrupt(self, why: str) -> None:
        if self._first is not None:  # the client never got the snapshot, so it is owed them still
            self._pending = self._owed | {key: (True, *note[1:]) for key, note in self._pending.items()}
        self._first, self._owed = None, {}
        super().stop(Refusal(f"{STOPPED}: {why}"))

    def stop(self, error: Refusal | None = None) -> None:
        if self.error is None:
            self.drop()
        super().stop(error)
        self.released = True

    def drop(self) -> None:
        self._source.watchers.discard(self)
        self._first, self._pending, self._owed = None, {}, {}

    def resume(self) -> None:
        self.error, self.started, self.released = None, False, False

    def has_news(self) -> bool:
        return super().has_news() if self.started else self.error is not None


def _name(change: Change[Any]) -> str:
    """What clients know the entity by. A relation that is made again has its old key, but a new id."""
    value = change.value
    return "" if isinstance(value, Model) else f"{change.key.name} {value.id if isinstance(value, Relation) else ''}"


class ServedSource:
    """`name` is a Juju source's, or that of a replica's source that brings exactly one. A model of None means all.

    What its clients have yet to fetch takes at most `most_bytes`. Only the cache's own loop calls it.
    """

    def __init__(self, engine: Engine, name: str, most_bytes: int) -> None:
        self.engine, self.name, self.most_bytes = engine, name, most_bytes
        self.watchers: set[CacheWatcher] = set()
        self._state = engine.state
        self._unsettled: dict[str, list[Change[Any]]] = {}
        self._listening: contextlib.ExitStack | None = None
        self._last_found: SourceState | None = None

    def find(self) -> SourceState:
        """Anew each time, since a reload or a replica's upstream can replace it."""
        sources = self._state.sources_named(self.name)
        if is_juju(sources[0]):
            sources = sources[:1]
        elif len(found := [source for source in sources if is_juju(source)]) == 1:
            sources = found
        elif found:
            names = some_of(sorted(source.name for source in found))
            raise BadQuery("api_listen", f"{self.name} brings {names}; give each its own address")
        else:
            waiting = some_of(feed.describe() for feed in sources[0].feeds.values() if feed.status != "live")
            raise Stale(f"{self.name} holds no Juju models" + (f" yet: {waiting}" if waiting else ""))
        self._last_found = sources[0]
        return sources[0]

    def redacted(self, entity: T) -> T:
        source = self._last_found or self.find()
        shown: T = next(table for table in source.tables.values() if table.kind.cls is type(entity)).redacted(entity)
        return shown

    def model_uuids(self) -> list[str]:
        """With those that have yet to sync. Raises `Stale` unless it is known which there are."""
        source = self.find()
        feeds = Selection(self._state, Query(Model, source.name)).feeds()
        if lagging := [feed for feed in feeds if feed.scope is None and feed.status != "live"]:
            raise Stale(f"the list of models is stale: {some_of(feed.describe() for feed in lagging)}")
        return sorted(source.named_scopes())

    def models(self) -> list[Model]:
        """One that has yet to sync is there by its name alone."""
        source, models = self.find(), []
        for uuid in self.model_uuids():
            data = ModelData(source, uuid)
            owner, _, name = data.name.rpartition("/")
            models.append(data.model if data.row else Model(model_uuid=uuid, name=name, owner=owner or None))
        return models

    def is_gone(self, model: str) -> bool:
        return self.find().scope_name(model) is None

    def check_exists(self, model: str | None) -> None:
        source = self.find()
        if model is not None and not source.scope_name(model) and model not in self.model_uuids():
            check_covered(Selection(self._state, Query(Model, source.name, model)))
            raise unknown_model(model)

    def doubt(self, model: str | None, *, joining: bool = False) -> str | None:
        """Why no client may act on the model now. With `joining`, a new one that has yet to sync is no doubt."""
        try:
            source = self.find()
            if lacking := STATUS_KINDS - source.tables.keys():  # a replica may follow only some
                return f"{source.name} does not hold these kinds: {some_of(sorted(lacking))}"
            if model is not None:
                freshness = ModelData(source, model).freshness(self._state)
            elif self._state.not_live or source.has_bad_items():
                freshness = assess(self._state, Selection(self._state, Query(Model, source.name)))
                freshness = freshness.with_unknown(selection_doubts(Selection(self._state, Query(None, source.name))))
            else:
                return None
        except CachewatchError as error:
            return str(error)
        name = source.name if model is None else ModelData(source, model).name
        if freshness.stale:
            return f"{name} is stale: {some_of(feed.describe() for feed in freshness.lagging)}"
        unknown = [*freshness.unknown, *(feed.describe() for feed in freshness.missing if feed.error or not joining)]
        return f"{name} is partly unknown: {some_of(unknown, 3)}" if unknown else None

    def is_whole(self, model: str | None) -> bool:
        """Whether no batch is half applied."""
        if (source := self._last_found) is None:
            return True
        feeds = source.feeds.values() if model is None else source.feeds_near(model)
        links = (feed.link for feed in feeds if feed.link)
        return not any(feed and (feed.in_batch or feed.in_snapshot) for feed in (*feeds, *links, source.carrier))

    async def when(self, is_ready: Callable[[], object], work: Callable[[], T]) -> T:
        """Do the work at the very moment: by the time that a task has woken, the next batch may be half applied."""
        outcome: list[Any] = []

        def attempt() -> bool:
            try:
                with self._state.lock:
                    if is_ready():
                        outcome.append(work())
            except Exception as error:  # it is the client's to hear of, and must not reach the cache's writer
                outcome.append(error)
            return bool(outcome)

        await self.engine.until(attempt)
        if not outcome:
            raise self.engine.closed_error()
        if isinstance(outcome[0], Exception):
            raise outcome.pop()
        result: T = outcome[0]
        return result

    async def start(self, watcher: CacheWatcher) -> None:
        """Give the watcher its snapshot, as soon as there is a live one."""
        model = watcher.model

        def is_ready() -> bool:
            return watcher.has_news() or (self.is_whole(model) and not self.doubt(model))

        def take_snapshot() -> None:
            if not watcher.has_news():
                self._settle(None)  # what has been set aside is in the snapshot already
                self._listen()
                self.watchers.add(watcher)
                watcher.start_with(list(self._rows(model)))

        await self.when(is_ready, take_snapshot)

    def close(self) -> None:
        if self._listening is not None:
            self._listening.close()
        self._listening = None
        self._unsettled.clear()

    def _rows(self, model: str | None) -> Iterator[Row]:
        tables = {table.kind.cls: table for table in self.find().tables.values()}
        for table in (tables[cls] for cls in answers.DELTA_KINDS if cls in tables):
            for scope in table.partitions if model is None else table.partitions.keys() & {model}:
                yield from table.partitions[scope].rows.values()

    def _listen(self) -> None:
        """Only while there are watchers, since otherwise the cache need make no changes."""
        if self._listening is None:
            self._listening = contextlib.ExitStack()
            self._listening.enter_context(self.engine.listen(self._settle, changed=self._set_aside))

    def _set_aside(self, changes: list[Change[Any]]) -> None:
        name, watched = self._last_found and self._last_found.name, {watcher.model for watcher in self.watchers}
        kinds = answers.DELTA_KINDS
        for change in changes:
            key = change.key
            if key.source == name and (None in watched or key.scope in watched) and type(change.value) in kinds:
                self._unsettled.setdefault(key.scope, []).append(change)

    def _settle(self, feed: FeedState | None) -> None:
        by_model: dict[str | None, list[CacheWatcher]] = {}
        for watcher in self.watchers:
            by_model.setdefault(watcher.model, []).append(watcher)
        for model, watchers in by_model.items():
            running = [watcher for watcher in watchers if watcher.started and not watcher.error]
            if running and (doubt := self._reason_to_stop(model)):
                for watcher in running:
                    watcher.interrupt(doubt)
        for model in [model for model in self._unsettled if self.is_whole(model)]:
            changes = self._unsettled.pop(model)
            for watcher in (*by_model.get(model, ()), *by_model.get(None, ())):
                watcher.hear(changes)
        self._shed()

    def _reason_to_stop(self, model: str | None) -> str | None:
        """The watchers of a model that has gone must first deliver that."""
        doubt = self.doubt(model, joining=model is None)
        source = self._last_found
        is_gone = model and source and self._state.sources.get(source.name) is source and not source.scope_name(model)
        return None if is_gone else doubt

    def _shed(self) -> None:
        """Stop those that are furthest behind. One whose client is waiting is about to be emptied."""
        behind = [watcher for watcher in self.watchers if watcher.error or not watcher.waiting]
        excess = sum(watcher.size for watcher in behind) - self.most_bytes
        for watcher in sorted(behind, key=lambda watcher: -watcher.size) if excess > 0 else ():
            excess -= watcher.size
            watcher.interrupt("its client fell too far behind (change_log_size)")
            watcher.drop()
            if excess <= 0:
                return
