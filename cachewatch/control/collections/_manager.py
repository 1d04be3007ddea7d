"""All collections of a `Control`: what they may name, what wakes them, and their watches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

import attrs
import trio

from cachewatch._checks import check_name
from cachewatch.cache import Change, ConfigError, Key, Updated, some_of, suggest
from cachewatch.pipeline import Backoff, FailureLog, Reader, open_background
from cachewatch.store import AlreadyExists, Conflict, Record, Store, StoreError

from .._reconcile import Context, Reconciler, changed
from ._decision import stated_address
from ._index import Index, child_name
from ._pass import Pass, report
from ._source import RecordSource
from ._spec import COLLECTION, Spec
from ._watch import IndexWatch

DECLARED_LABEL = "cachewatch.dev/declared"


@attrs.define
class _Memory:
    uid: str
    spec: Spec
    watch: IndexWatch
    #: The names and addresses of its live entries. Whoever's child has one of them concerns it.
    claims: frozenset[str] = frozenset()


class Collections:
    def __init__(self, store_source: str) -> None:
        self.sources: dict[str, RecordSource] = {}
        self.declared: dict[str, Spec] = {}
        self.reconciler = Reconciler(
            COLLECTION,
            self._reconcile,
            name="collections",
            source=store_source,
            when=changed("generation"),
            workers=4,
            shutdown_grace=0,
        )
        self.reconciler.background(self._watch_only_while_leading)
        self._store_source = store_source
        self._allowed: set[tuple[str, str]] = set()  # a source, and a kind of child that may come of it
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

    def declare(self, name: str, spec: Spec) -> None:
        if check_name(name, "name") in self.declared:
            raise ConfigError("name", f'two collections are named "{name}"')
        self.declared[name] = spec
        self._allow(spec.source, spec.kind)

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
        self._declared_at[name] = (await _put_into_store(store, name, spec)).version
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

        def list_children(index: Index) -> list[Record]:
            memory.claims = frozenset([*map(child_name, index.live), *index.live, *map(spec.address, index.live)])
            return context.list(spec.kind, source=self._store_source)

        return await Pass(context, collection, spec, memory.watch).run(list_children)

    def _spec_of(self, collection: Record) -> Spec:
        spec = Spec.parse(collection.spec)
        if DECLARED_LABEL in collection.labels and collection.name not in self.declared:
            raise ConfigError("collection", "it is no longer declared, so its children are left as they are")
        if spec.source in self.sources and (spec.source, spec.kind) not in self._allowed:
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
            if memory.spec.kind == child.kind and (memory.uid in owners or not memory.claims.isdisjoint(marks))
        ]


def _may_matter(change: Change[Any]) -> bool:
    """Most writes to a child are to its status, which a collection reads only for the address."""

    def seen(child: Record) -> object:
        return child.uid, child.generation, child.owners, child.deleted_at, stated_address(child)

    return not isinstance(change, Updated) or seen(change.old) != seen(change.new)


async def _put_into_store(store: Store, name: str, spec: Spec) -> Record:
    pause, failures = Backoff(0.1, 30), FailureLog(f'putting the collection "{name}" into the store')
    while True:
        try:
            if (found := await store.get(COLLECTION, name)) is None:
                return await store.create(COLLECTION, name, spec=attrs.asdict(spec), labels={DECLARED_LABEL: "true"})
            if found.deleted_at is None:
                labels = {**found.labels, DECLARED_LABEL: "true"}
                return await store.update(found, spec=attrs.asdict(spec), labels=labels)
        except (AlreadyExists, Conflict):
            pass  # another replica is starting too
        except StoreError as error:
            failures.record(error)
        await trio.sleep(pause.next_delay())
