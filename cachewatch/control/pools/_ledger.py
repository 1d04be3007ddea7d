"""The one record that holds the pool tree and every grant, so that a single write decides who may start."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import msgspec
import trio

from cachewatch.pipeline import Backoff
from cachewatch.store import AlreadyExists, Conflict, NotFound, Record, Store, StoreError

from ._entitlement import PerPool
from ._tree import Node, Tree, first_tree

LEDGER_KIND = "pool-tree"
_NAME = "root"


class Grant(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Room in a pool, and the right to claim one job once."""

    job: str  # its name
    pool: str
    needs: dict[str, float]
    #: The job's epoch once it is claimed. A job that gets there any other way has made the grant void.
    epoch: int
    token: str
    controller: bool = False


class _Spec(msgspec.Struct):
    pools: list[Node]


class _Status(msgspec.Struct):
    grants: dict[str, Grant] = {}
    served: list[str] = []


class Books(NamedTuple):
    """What the record holds."""

    tree: Tree
    #: By job id.
    grants: Mapping[str, Grant]
    #: The pools that have started a job, the latest last.
    served: tuple[str, ...] = ()


def allocation_of(grants: Iterable[Grant]) -> PerPool:
    allocation: PerPool = {}
    for grant in grants:
        held = allocation.setdefault(grant.pool, {})
        for kind, amount in grant.needs.items():
            held[kind] = held.get(kind, 0.0) + amount
    return allocation


class Ledger:
    """`books` only ever comes from the store, so memory can lag behind it but never disagree with it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._record: Record | None = None
        self._lock = trio.Lock()
        self.books = Books(first_tree(), {})

    def observe(self, record: Record) -> None:
        """Take in a state of the record, unless a later one is known. Raises `StoreError` if it is damaged."""
        known = self._record
        if record.name != _NAME or (known is not None and record.version <= known.version):
            return
        same_tree = known is not None and (known.uid, known.generation) == (record.uid, record.generation)
        try:
            tree = self.books.tree if same_tree else Tree(msgspec.convert(record.spec, _Spec).pools)
            status = msgspec.convert(record.status, _Status)
        except (msgspec.ValidationError, KeyError) as error:
            raise StoreError(f'the record {LEDGER_KIND} "{_NAME}" is damaged: {error}') from error
        self._record, self.books = record, Books(tree, status.grants, tuple(status.served))

    async def read(self) -> Books:
        """The books as they are now."""
        known = self._record
        if (record := await self._store.get(LEDGER_KIND, _NAME)) is not None:
            self.observe(record)
        elif self._record is known:
            self._record, self.books = None, Books(first_tree(), {})
        return self.books

    async def change(self, decide: Callable[[Books], Books | None]) -> Books:
        """Write what `decide` makes of the books, asking it again whenever another process was quicker."""
        pause = Backoff(0.002, 0.2)
        async with self._lock:
            while True:
                record, books = self._record, self.books
                if (wanted := decide(books)) is None:
                    return books
                try:
                    written = await self._write(record, books, wanted)
                except (AlreadyExists, Conflict, NotFound):
                    await trio.sleep(pause.next_delay())
                    await self.read()
                    continue
                if self._record is None or self._record.version < written.version:
                    self._record, self.books = written, wanted
                return wanted

    async def _write(self, record: Record | None, old: Books, new: Books) -> Record:
        unchanged = record is not None and new.tree is old.tree
        spec = None if unchanged else msgspec.to_builtins(_Spec(list(new.tree.walk())))
        status = msgspec.to_builtins({"grants": new.grants, "served": new.served})
        if record is None:
            return await self._store.create(LEDGER_KIND, _NAME, spec=spec, status=status)
        return await self._store.update(record, spec=spec, status=status)
