"""All collections of a `Control`: what wakes them, and their passes, which read, decide, write and report."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any

import attrs
import trio

from cachewatch.base import BadQuery, ConfigError, check_name, some_of, suggest
from cachewatch.cache import Change, Key, Updated
from cachewatch.control.reconcile import Condition, Context, Definition, Reconciler, brief, changed
from cachewatch.kubernetes import Object, ObjectKind, is_built_in
from cachewatch.reading import Reader, engine_of
from cachewatch.store import AlreadyExists, Conflict, InvalidRecord, NotFound, Record, Store, StoreError
from cachewatch.tasks import FailureLog, jittered, open_background, retry, wall_time

from ._children import COLLECTION_LABEL, Children, ObjectChildren, StoreChildren, label_of
from ._decision import (
    COLLECTION,
    Decision,
    Index,
    Situation,
    Spec,
    child_name,
    parse_index,
    row,
    stated_address,
)
from ._sources import ReadFailed, RecordSource
from ._watch import IndexWatch, ReadResult

log = logging.getLogger("cachewatch.control")

_REASONS = {
    "transient": "RecordReadRetrying",
    "invalid": "IndexInvalid",
    "denied": "RepoUnreadable",
    "gone": "RepoBackendGone",
}
_WRITES_AT_ONCE = 8
_PROBLEMS_SHOWN = 20
#: An expiry is by the wall clock, which may be set while a timer runs.
_LONGEST_TIMER = 600

DECLARED_LABEL = "cachewatch.dev/declared"


async def report(
    context: Context, collection: Record, indexed: bool, reason: str, message: str = "", **fields: Any
) -> None:
    """Fields that are not given stay as they are."""
    fields |= {"observed_generation": collection.generation, "message": message or None}
    await context.set_status(collection, fields, conditions=[Condition("Indexed", indexed, reason, message)])


class Pass:
    def __init__(self, context: Context, collection: Record, memory: _Memory, children: Children) -> None:
        self._context = context
        self._collection = collection
        self._memory = memory
        self._spec = memory.spec
        self._watch = memory.watch
        self._children = children
        self._limiter = trio.CapacityLimiter(_WRITES_AT_ONCE)
        self._undeleted: list[str] = []

    async def run(self, kinds: list[str]) -> None:
        """`kinds` are those of all that may share the index."""
        reading = await self._watch.index()
        if (index := await self._parse(reading, kinds)) is None:
            return
        spec, live = self._spec, index.live
        self._memory.claims = frozenset([*map(child_name, live), *live, *map(spec.address, live)])
        situation = Situation(self._collection, spec, index, self._children.list())
        paths = {spec.path(key): key for key in situation.keys_to_read()}
        records = {paths[path]: found for path, found in (await self._watch.records(paths, reading)).items()}
        decision = situation.decide(records, wall_time())
        for key in decision.to_read_again:
            self._watch.read_again(spec.path(key))
        await self._write(decision, prune_unlisted=bool(decision.unlisted) and await self._is_certain(reading, index))
        if decision.expires_at != math.inf:
            self._context.requeue(after=min(max(decision.expires_at - wall_time(), 0), _LONGEST_TIMER))
        await self._report(reading, index, records, decision)

    async def _parse(self, reading: ReadResult, kinds: list[str]) -> Index | None:
        """The index; else say why there is none, and leave the rows, the count and the children as they are."""
        if reading.failure is not None:
            reason, message = _REASONS.get(reading.failure, "IndexReadFailed"), reading.message
        elif reading.identity is None:
            reason, message = "RepoPending", f'the source "{self._spec.source}" is not there yet'
        elif reading.document is None:
            return Index()
        else:
            try:
                return parse_index(reading.document.data, self._spec.kind, wall_time(), self._spec.index_name, kinds)
            except ValueError as error:
                reason, message = "IndexInvalid", f"{self._spec.index}: {error}"
        self._watch.drop_records()
        await report(self._context, self._collection, False, reason, message)
        if reason == "IndexReadFailed":
            raise ReadFailed(message)
        return None

    async def _is_certain(self, reading: ReadResult, index: Index) -> bool:
        """A missing index may be a wrong address, and one that was read only once may have been half written.

        One that was read before an entry expired may have put that off since.
        """
        if reading.document is None:
            return False
        latest = await self._watch.index()
        if not latest.settled:
            self._watch.wake_when_settled()
        elif wall_time() - latest.age < index.last_expiry:
            self._watch.read_again(self._spec.index)
            return False
        return latest.settled and latest.same_as(reading)

    async def _write(self, decision: Decision, *, prune_unlisted: bool) -> None:
        async with trio.open_nursery() as nursery:
            for key, (name, spec) in decision.create.items():
                nursery.start_soon(self._create, decision, key, name, spec)
            for key, (child, spec) in decision.update.items():
                nursery.start_soon(self._update, decision, key, child, spec)
            for child in decision.ended + (decision.unlisted if prune_unlisted else []):
                nursery.start_soon(self._delete, child)

    async def _create(self, decision: Decision, key: str, name: str, spec: Mapping[str, Any]) -> None:
        error = await self._try(lambda: self._children.create(name, spec))
        if isinstance(error, AlreadyExists):
            decision.rows[key] = row(key, "NameConflict", name)
        elif error is not None:
            decision.rows[key] = row(key, "CreateFailed", "", brief(error))

    async def _update(self, decision: Decision, key: str, child: Record, spec: Mapping[str, Any]) -> None:
        if (error := await self._try(lambda: self._children.update(child, spec))) is not None:
            decision.rows[key] = row(key, "Bound", child.name, f"not updated: {brief(error)}")

    async def _delete(self, child: Record) -> None:
        if await self._try(lambda: self._children.delete(child)) is not None:
            self._undeleted.append(child.name)

    async def _try(self, write: Callable[[], Awaitable[object]]) -> StoreError | None:
        async with self._limiter:
            try:
                await write()
            except (Conflict, NotFound):  # the child has changed meanwhile, which is no fault to report
                self._context.requeue()
            except StoreError as error:
                if not isinstance(error, InvalidRecord):
                    self._context.requeue()
                return error
        return None

    async def _report(
        self, reading: ReadResult, index: Index, records: Mapping[str, ReadResult], decision: Decision
    ) -> None:
        retrying = sorted(key for key, found in records.items() if found.failure == "transient")
        reason = "RecordReadRetrying" if retrying else "Indexed" if index.live else "IndexEmpty"
        has_ending = self._spec.index.endswith((".json", ".yaml", ".yml"))
        notes = {
            "there is no index": reading.document is None,
            "try its name without the file ending": reading.document is None and has_ending,
            f"cannot read for now: {some_of(retrying, 3)}": retrying,
            "malformed entries are dropped": index.problems,
            some_of(decision.spared, 3): decision.spared,
            self._memory.warning: self._memory.warning,
            f"could not delete: {some_of(sorted(self._undeleted), 3)}": self._undeleted,
        }
        await report(
            self._context,
            self._collection,
            not retrying,
            reason,
            "; ".join(note for note, applies in notes.items() if applies),
            source_identity=reading.identity,
            index=self._spec.address(self._spec.index_name),
            live=len(index.live),
            entries=list(decision.rows.values()),
            dropped=index.problems[:_PROBLEMS_SHOWN] or None,
        )


@attrs.define
class _Memory:
    uid: str
    spec: Spec
    watch: IndexWatch
    #: The names and addresses of its live entries. Whoever's child has one of them concerns it.
    claims: frozenset[str] = frozenset()
    warning: str = ""


class Collections:
    def __init__(self, store_source: str) -> None:
        #: Whether its reconciler has been registered.
        self.in_use = False
        self.sources: dict[str, RecordSource] = {}
        self.declared: dict[str, Spec] = {}
        self.definition = Definition(
            COLLECTION,
            self._reconcile,
            name="collections",
            source=store_source,
            when=changed("generation"),
            workers=4,
            shutdown_grace=0,
        )
        self.reconciler = Reconciler(self.definition)
        self.reconciler.background(self._watch_only_while_leading)
        self._store_source = store_source
        self._allowed: set[tuple[str, str]] = set()  # a source, and a kind of child that may come of it
        self._watched: set[tuple[str, str]] = set()  # where children are, and their kind
        self._unplaced: set[str] = set()  # collections that were declared without a target
        self._memories: dict[str, _Memory] = {}
        #: The version from which each declared collection's record is as this run declares it.
        self._declared_at: dict[str, int] = {}
        self._nursery: trio.Nursery | None = None

    def add_source(self, name: str, source: RecordSource, kinds: Iterable[str]) -> None:
        if check_name(name, "name") in self.sources:
            raise ConfigError("name", f'two record sources are named "{name}"')
        if not isinstance(source, RecordSource):
            raise ConfigError("source", f"expected a RecordSource, got {source!r:.80}")
        self.sources[name] = source
        for kind in kinds:
            self._allow(name, kind)

    def declare(self, name: str, spec: Spec, *, is_placed: bool) -> None:
        if check_name(name, "name") in self.declared:
            raise ConfigError("name", f'two collections are named "{name}"')
        self.declared[name] = spec
        if not is_placed:
            self._unplaced.add(name)
        if spec.target is None:
            self._allow(spec.source, spec.kind)
        elif (spec.target, spec.kind) not in self._watched:
            self._watched.add((spec.target, spec.kind))
            self.reconciler.watches(spec.kind, source=spec.target)(self._concerned_by_object)

    def check_source(self, name: str) -> None:
        if name not in self.sources:
            hint = suggest(name, self.sources) or f"; there are: {some_of(sorted(self.sources)) or 'none'}"
            raise ConfigError("source", f'no record source is named "{name}"{hint}')

    def check_declared(self) -> None:
        for spec in self.declared.values():
            self.check_source(spec.source)

    @contextlib.asynccontextmanager
    async def running(self, store: Store) -> AsyncIterator[None]:
        self.check_declared()
        try:
            async with open_background() as self._nursery:
                for name, spec in self.declared.items():
                    self._nursery.start_soon(self._declare_in, store, name, spec)
                yield
        finally:
            self._nursery = None
            self._memories.clear()
            self._declared_at.clear()
            with trio.move_on_after(5, shield=True):
                for source in self.sources.values():
                    await source.aclose()

    async def _declare_in(self, store: Store, name: str, spec: Spec) -> None:
        failures = FailureLog(f'putting the collection "{name}" into the store')
        record = await retry(partial(_put_into_store, store, name, spec), StoreError, failures)
        self._declared_at[name] = record.version
        self.reconciler.wake(Key(self._store_source, COLLECTION, "", name))

    def _allow(self, source: str, kind: str) -> None:
        if all(kind != known for _, known in self._allowed):
            self.reconciler.watches(kind, source=self._store_source, when=_may_matter)(self._concerned)
        self._allowed.add((source, kind))

    async def _watch_only_while_leading(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            for name in list(self._memories):
                self._forget(name)

    async def _reconcile(self, key: Key, context: Context) -> None:
        collection: Record | None = context.get(key)
        if collection is None or collection.deleted_at is not None:
            return self._forget(key.name)
        if key.name in self.declared and collection.version < self._declared_at.get(key.name, math.inf):
            return context.requeue()  # it may be the last run's, and prune what this one is told to keep
        reason = "RepoRefInvalid"
        try:
            spec = self._spec_of(collection)
            reason = "RepoNotFound"
            self.check_source(spec.source)
        except ConfigError as error:
            self._forget(key.name)
            await report(context, collection, False, reason, str(error))
            return context.requeue()
        memory = self._memory(key, collection, spec)
        if key.name in self._unplaced and not memory.warning and (warning := _slip_in_target(context.cache, spec)):
            memory.warning = warning
            log.warning('collection "%s": %s', key.name, warning)
        children: Children = StoreChildren(context, collection, spec.kind, self._store_source)
        if spec.target is not None:
            children = await ObjectChildren.find(context, collection, spec)
        sharing = {*self._allowed, *((each.source, each.kind) for each in self.declared.values())}
        kinds = [kind for source, kind in sharing if source == spec.source]
        try:
            return await Pass(context, collection, memory, children).run(kinds)
        except BadQuery as error:  # the target does not watch the children's namespace
            await report(context, collection, False, "RepoRefInvalid", error.problem)
            return context.requeue()

    def _spec_of(self, collection: Record) -> Spec:
        spec = Spec.parse(collection.spec)
        if DECLARED_LABEL in collection.labels and collection.name not in self.declared:
            raise ConfigError("collection", "it is no longer declared, so its children are left as they are")
        if spec.target is not None:  # or whoever may write to the store could write to the cluster
            if spec != self.declared.get(collection.name):
                raise ConfigError("target", "only a collection as it is declared can have one")
        elif spec.source in self.sources and (spec.source, spec.kind) not in self._allowed:
            kinds = sorted(kind for source, kind in self._allowed if source == spec.source)
            raise ConfigError("kind", f"expected one of the source's allowed kinds: {some_of(kinds) or 'none'}")
        return spec

    def _memory(self, key: Key, collection: Record, spec: Spec) -> _Memory:
        memory = self._memories.get(key.name)
        if memory is None or (memory.uid, memory.spec) != (collection.uid, spec):
            self._forget(key.name)
            assert self._nursery is not None
            source, wake = self.sources[spec.source], partial(self.reconciler.wake, key)
            watch = IndexWatch(source, spec.index, self._nursery, wake)
            memory = self._memories[key.name] = _Memory(collection.uid, spec, watch)
        return memory

    def _forget(self, name: str) -> None:
        if (memory := self._memories.pop(name, None)) is not None:
            memory.watch.close()

    def _concerned(self, key: Key, child: Record, cache: Reader) -> Iterable[Key]:
        owners, marks = {owner.uid for owner in child.owners}, (child.name, stated_address(child))
        return [
            Key(self._store_source, COLLECTION, "", name)
            for name, memory in self._memories.items()
            if (memory.spec.target, memory.spec.kind) == (None, child.kind)
            and (memory.uid in owners or not memory.claims.isdisjoint(marks))
        ]

    def _concerned_by_object(self, key: Key, child: Object, cache: Reader) -> Iterable[Key]:
        label = child.labels.get(COLLECTION_LABEL)
        return [
            Key(self._store_source, COLLECTION, "", name)
            for name, memory in self._memories.items()
            if memory.spec.target == key.source and (label == label_of(name) or child.name in memory.claims)
        ]


def _slip_in_target(cache: Reader, spec: Spec) -> str | None:
    kinds = [table.kind for table in engine_of(cache).state.tables(None, None) if isinstance(table.kind, ObjectKind)]
    if not is_built_in(spec.kind) and not any(spec.kind in kind.names for kind in kinds):
        return None
    cure = 'set `target` to a Kubernetes source, or to "store" if that is meant'
    return f"its children are store records, not the {spec.kind} of Kubernetes; {cure}"


def _may_matter(change: Change[Any]) -> bool:
    """Most writes to a child are to its status, which a collection reads only for the address."""

    def seen(child: Record) -> object:
        return child.uid, child.generation, child.owners, child.deleted_at, stated_address(child)

    return not isinstance(change, Updated) or seen(change.old) != seen(change.new)


async def _put_into_store(store: Store, name: str, spec: Spec) -> Record:
    while True:
        with contextlib.suppress(AlreadyExists, Conflict):  # another replica is starting too
            if (found := await store.get(COLLECTION, name)) is None:
                return await store.create(COLLECTION, name, spec=spec.stored(), labels={DECLARED_LABEL: "true"})
            if found.deleted_at is None:
                labels = {**found.labels, DECLARED_LABEL: "true"}
                return await store.update(found, spec=spec.stored(), labels=labels)
            raise StoreError("its last record is still being deleted")
        await trio.sleep(jittered(0.1))
